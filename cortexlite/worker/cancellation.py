"""Lets slow preparation notice that its job has been cancelled, or must move to another lane."""

from collections.abc import Callable
from contextvars import ContextVar

# An intake thread sets this for the job that it is preparing.
still_wanted: ContextVar[Callable[[], bool]] = ContextVar("still_wanted", default=lambda: True)


class Cancelled(BaseException):
    """The job was cancelled, or starts again in the slow lane.

    It is not an Exception, so that no `except Exception` reports it as bad input.
    """


def check_cancelled() -> None:
    if not still_wanted.get()():
        raise Cancelled
