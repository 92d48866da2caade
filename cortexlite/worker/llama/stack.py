"""The worker's thread stacks.

Some pre-tokenizers recurse once for each character of a word, and llguidance once for each link in
a chain of `$ref`s, which takes less for each character of the schema.
"""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cortexlite.ipc import limits

_Result = TypeVar("_Result")

_MOST_BYTES = 240 * 2**20
_BYTES_EACH_CHAR = _MOST_BYTES // limits.UNBROKEN_CHARS
_SPARE_BYTES = 4 * 2**20  # for the calls that lead to the recursion

STACK_BYTES = 16 * 2**20 if sys.platform == "win32" else _MOST_BYTES
"""Of each thread. Windows commits all of it at once, and other systems only the pages in use."""

_resizing = threading.Lock()


def with_stack_for(chars: int, read: Callable[[], _Result]) -> _Result:
    """Read a text of this length. If that may overflow this thread's stack, it gets its own."""
    needed = min(chars * _BYTES_EACH_CHAR + _SPARE_BYTES, _MOST_BYTES)
    if needed <= STACK_BYTES:
        return read()
    with ThreadPoolExecutor(1) as thread:
        with _resizing:  # the size is a setting of the whole process
            usual = threading.stack_size(needed)
            try:
                future = thread.submit(read)
            finally:
                threading.stack_size(usual)
        return future.result()
