"""Runs `cortexlite serve --sidecar` as a child of a Python program."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Self, TextIO

# Creation flags for a child. On Windows it gets a hidden console: no window opens for a parent that
# has none, and a Ctrl-C in the parent's console does not reach it.
if sys.platform == "win32":
    OWN_CONSOLE = subprocess.CREATE_NO_WINDOW
else:
    OWN_CONSOLE = 0
_IN_UTF_8 = {"PYTHONUTF8": "1", "PYTHONIOENCODING": "utf-8"}


class ServerError(RuntimeError):
    """The server did not start, or did not add a file. The message is the server's own reason."""


def own_command() -> list[str]:
    """The command that starts cortexlite again. In a frozen bundle, that is the bundle."""
    frozen = getattr(sys, "frozen", False)
    return [sys.executable] if frozen else [sys.executable, "-P", "-m", "cortexlite"]


def _await_line(stream: IO[str]) -> str:
    """Read a line on a thread, since on Windows Ctrl-C ends neither a read nor an endless wait."""
    lines: list[str] = []
    reader = threading.Thread(target=lambda: lines.append(stream.readline()), daemon=True)
    reader.start()
    while reader.is_alive():
        reader.join(0.1)
    return "".join(lines)


class Server:
    """A cortexlite server on a free loopback port. It ends with this process, however that ends.

    `models` and `options` are the arguments of `cortexlite serve`. With no models it serves all
    that are installed. Its log is copied to `log`, an open text file, if that is given.
    """

    def __init__(
        self,
        *models: str | os.PathLike[str],
        api_key: str | None = None,
        options: Sequence[str] = (),
        log: TextIO | None = None,
    ) -> None:
        self.api_key = api_key
        self._arguments = [*map(str, options), "--", *(os.fspath(model) for model in models)]
        self._log = log
        self._process: subprocess.Popen[str] | None = None
        self._url: str | None = None
        self._last_log_line = ""  # the reason, if the server fails to start
        self._adding = threading.Lock()  # so that each `add` reads its own answer
        self._unanswered = 0  # lines sent. Ctrl-C may have cut an earlier `add` short.

    @property
    def url(self) -> str:
        """The address, ready for use as an OpenAI client's `base_url`."""
        if self._url is None:
            raise ServerError("The server is not running.")
        return self._url

    def start(self) -> Self:
        """Fetch and load the models, and return when requests can be sent."""
        if self._process:
            return self
        process = self._process = subprocess.Popen(
            [
                *own_command(),
                "serve",
                "--sidecar",
                "--host=127.0.0.1",
                "--port=0",
                *self._arguments,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"CORTEXLITE_API_KEY": self.api_key or "", **_IN_UTF_8},
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Ctrl-C is for this program to handle
            creationflags=OWN_CONSOLE,
        )
        assert process.stdout and process.stderr
        self._unanswered = 0
        copier = threading.Thread(target=self._copy_log, args=(process.stderr,), daemon=True)
        copier.start()
        try:
            if not (line := _await_line(process.stdout)):
                copier.join()
                raise ServerError(
                    self._last_log_line.removeprefix("Error: ") or "The server exited."
                )
        except BaseException:
            self.stop()
            raise
        self._url = json.loads(line)["url"]
        return self

    def add(self, path: str | os.PathLike[str], name: str | None = None) -> str:
        """Add a GGUF file or a checkpoint to the library, where it lies. Returns its name."""
        process = self._process
        if not (process and process.stdin and process.stdout):
            raise ServerError("The server is not running.")
        with self._adding, suppress(OSError):
            request = {"add": str(Path(path).expanduser().absolute()), "name": name}
            print(json.dumps(request), file=process.stdin, flush=True)
            self._unanswered += 1
            while line := process.stdout.readline():
                self._unanswered -= 1
                if self._unanswered:
                    continue
                outcome = json.loads(line)
                if "error" in outcome:
                    raise ServerError(outcome["error"])
                return str(outcome["model"])
        raise ServerError("The server has exited.")

    def stop(self) -> None:
        """Let running requests finish, and return when the server has exited."""
        process, self._process, self._url = self._process, None, None
        if process and process.stdin and process.stdout:
            with suppress(OSError):
                process.stdin.close()
            if os.name == "posix":  # a forked child of this program may still hold stdin open
                process.terminate()
            process.wait()
            process.stdout.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _copy_log(self, lines: IO[str]) -> None:
        with lines:
            for line in lines:
                self._last_log_line = line.strip() or self._last_log_line
                if self._log and not self._log.closed:
                    self._log.write(line)
