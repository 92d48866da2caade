"""Standard input, for a process that reads it on a thread."""

import os


def private_stdin() -> int:
    """Move stdin to a descriptor of its own.

    On Windows, loading a library such as numpy's asks about the standard input, and that waits for
    any read of it to return.
    """
    own, nothing = os.dup(0), os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    return own
