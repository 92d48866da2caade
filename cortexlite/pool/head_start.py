"""Starts the first worker before `serve` has read its arguments.

A worker's imports take as long as the command line's, and do not depend on the model. So the two
processes do theirs side by side. This module must stay quick to import.
"""

import asyncio
from contextlib import suppress

from cortexlite.ipc.errors import ModelFailure
from cortexlite.pool.event_loop import new_event_loop
from cortexlite.pool.worker import Worker


class HeadStart:
    def __init__(self) -> None:
        # The server must run on this, since it has the worker's pipes.
        self.runner = asyncio.Runner(loop_factory=new_event_loop)
        self.worker: Worker | None = None
        with suppress(OSError):  # the pool will try again, and say what is wrong
            self.worker = self.runner.run(Worker.spawn("the first model"))

    def end_worker(self) -> None:
        if worker := self.worker:
            self.worker = None
            worker.kill(ModelFailure("No model needs it."))
            self.runner.run(worker.exited())

    def close(self) -> None:
        self.end_worker()
        self.runner.close()
