"""A real `cortexlite lend` process."""

import tempfile
from pathlib import Path

from tests.kit import fork
from tests.kit.cards import NO_REAL_CARDS
from tests.kit.server import eventually


class Lending:
    def __init__(self, *flags, env=None, port=0):
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        with open("/dev/null") as nothing:  # noqa: PTH123
            streams = nothing, self._output, self._output
            arguments = ["lend", f"--port={port}", *flags]
            self.process = fork.start(arguments, NO_REAL_CARDS | (env or {}), streams)
        eventually(lambda: "Listening on " in self.printed and self.printed.endswith("\n"))
        self.address = self.printed.split()[-1]
        self.port = int(self.address.partition(":")[2])

    @property
    def printed(self):
        return Path(self._output.name).read_text()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        self._output.close()
