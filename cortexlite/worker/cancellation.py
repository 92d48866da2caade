"""Lets slow preparation notice that its job has been cancelled."""

from collections.abc import Callable
from contextvars import ContextVar

still_wanted: ContextVar[Callable[[], bool]] = ContextVar("still_wanted", default=lambda: True)


class Cancelled(BaseException):
    """Not an Exception, so that no handler of bad input takes it for that."""


def check_cancelled() -> None:
    if not still_wanted.get()():
        raise Cancelled
