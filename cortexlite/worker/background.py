"""Runs slow calls beside the step loop, so that they hold up only the job that needs them."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

_Result = TypeVar("_Result")
_NICENESS = 5  # about a quarter of a core that the step loop also wants


def lower_priority() -> None:
    """Of this thread, and of those that it starts. Only Linux gives each thread a niceness.

    A lower priority on Windows is no smaller share: the thread would not run while the cores are
    busy, even if it held the GIL.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            main_thread = os.getpriority(os.PRIO_PROCESS, os.getpid())
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), main_thread + _NICENESS)


class Background:
    """One call at a time."""

    def __init__(self) -> None:
        self._free = threading.Event()
        self._free.set()

    def start(self, call: Callable[[], _Result]) -> Future[_Result] | None:
        """None while an earlier call is running."""
        if not self._free.is_set():
            return None
        self._free.clear()
        # The thread ends with its call, and takes its OpenMP team with it. While there are more of
        # those threads than cores, libgomp's barriers sleep, which slows every step.
        thread = ThreadPoolExecutor(1, initializer=lower_priority)
        future = thread.submit(call)
        future.add_done_callback(lambda _: self._free.set())
        thread.shutdown(wait=False)
        return future

    @property
    def running(self) -> bool:
        return not self._free.is_set()
