"""A real `cortexlite lend` process."""

import os

from tests.kit import fork
from tests.kit.cards import NO_REAL_CARDS
from tests.kit.server import Log, eventually


class Lending:
    def __init__(self, *flags, env=None, port=0):
        self._output = Log()
        with open(os.devnull) as nothing:  # noqa: PTH123
            streams = nothing, self._output.file, self._output.file
            arguments = ["lend", f"--port={port}", *flags]
            self.process = fork.start(arguments, NO_REAL_CARDS | (env or {}), streams)
        eventually(lambda: "Listening on " in self.printed and self.printed.endswith("\n"))
        self.address = self.printed.split()[-1]
        self.port = int(self.address.partition(":")[2])

    @property
    def printed(self):
        return self._output.read()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        self._output.close()
