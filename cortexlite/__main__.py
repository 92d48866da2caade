"""The `cortexlite` command. A server also starts its workers through it."""

import sys
from contextlib import ExitStack, closing

from cortexlite.ipc.imports import importing


def main() -> None:
    if sys.argv[1:] == ["--worker"]:
        _run_worker()
    else:
        _run_command()


def _run_worker() -> None:
    with importing():
        from cortexlite.worker import main as worker
    worker.main()


def _run_command() -> None:
    with ExitStack() as stack:
        head_start = None
        with importing():
            if sys.argv[1:2] == ["serve"]:
                from cortexlite.pool.head_start import HeadStart

                head_start = stack.enter_context(closing(HeadStart()))
            from cortexlite.cli import app
        app.main(head_start)


if __name__ == "__main__":
    main()
