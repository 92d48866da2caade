"""`cortexlite run` at a real terminal: a pty, or on Windows a console."""

import os
import subprocess
from contextlib import closing, contextmanager

from tests.kit.console import Console, ConsoleProcess
from tests.kit.fork import COMMAND, WINDOWS
from tests.kit.server import eventually

PROMPT = ">>> "
BACKSPACE = "\b" if WINDOWS else "\x7f"


class _Pty:
    def __init__(self, command, env):
        self._ours, theirs = os.openpty()
        self.process = subprocess.Popen(
            command, stdin=theirs, stdout=theirs, stderr=theirs, env=env
        )
        os.close(theirs)

    def until(self, text):
        seen = b""
        while text.encode() not in seen:
            seen += os.read(self._ours, 4096)
        return seen.decode(errors="replace")

    def type(self, line, until=PROMPT):
        os.write(self._ours, line.encode() + b"\n")
        return self.until(until)

    def press_ctrl_d(self):
        os.write(self._ours, b"\x04")

    def close(self):
        os.close(self._ours)


class _WindowsConsole:
    def __init__(self, command, env):
        self.process = ConsoleProcess(command, env)
        self._console = Console(self.process.pid)
        self._console.call("enlarge")

    def until(self, text):
        return eventually(lambda: self._console.call("read_if", text), 60)

    def type(self, line, until=PROMPT):
        self._console.call("type", line + "\r")
        return self.until(until)

    def press_ctrl_d(self):
        self._console.call("type", "\x04\r")

    def close(self):
        self._console.communicate()


@contextmanager
def chat(*arguments, env=None):
    command = [*COMMAND, "run", *map(str, arguments)]
    env = os.environ | {"TERM": "xterm"} | (env or {})
    with closing((_WindowsConsole if WINDOWS else _Pty)(command, env)) as terminal:
        try:
            terminal.until(PROMPT)
            yield terminal
            terminal.press_ctrl_d()
            assert terminal.process.wait(30) == 0
        finally:
            terminal.process.kill()
            terminal.process.wait()
