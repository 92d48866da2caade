"""Large imports, without the garbage collector's work on them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Collect no garbage inside the block, and never look again at what is alive at its end.

    Modules last as long as the process. Searching them takes a tenth of their import's time, and
    each later search would pause every request.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
