"""Starts `cortexlite` as a real process, without paying for its imports each time.

The process is forked from one that has already imported the command line and the web framework.
It has its own environment, streams and signals. Its workers start in the usual way.
Windows cannot fork, so there each is a new Python.
"""

import multiprocessing
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Connection

from cortexlite.__main__ import main
from cortexlite.ipc import limits
from tests.kit.console import ConsoleProcess

COMMAND = [sys.executable, "-m", "cortexlite"]
WINDOWS = sys.platform == "win32"

# Not huggingface-hub, which reads the environment as it is imported.
_PRELOADED = [
    "tests.kit.fork",
    "cortexlite.cli.app",
    "cortexlite.cli.chat.commands",
    "cortexlite.server.app",
    "cortexlite.server.lifecycle",
    "cortexlite.server.http.connections",
    "filelock",
]
if not WINDOWS:
    _FORKS = multiprocessing.get_context("forkserver")
    _FORKS.set_forkserver_preload(_PRELOADED)


def start(arguments, env, streams, command=COMMAND, **options):
    """`streams` are the open files for stdin, stdout and stderr. `options` are Popen's."""
    arguments = list(map(str, arguments))
    needs_new_python = command != COMMAND or any(name.startswith("PYTHON") for name in env)
    if not (WINDOWS or needs_new_python):
        return _Fork(arguments, os.environ | env, streams, **options)
    if WINDOWS and (prepare := options.pop("preexec_fn", None)):
        command = [sys.executable, "-m", "tests.kit.fork", pickle.dumps(prepare).hex()]
    named = dict(zip(("stdin", "stdout", "stderr"), streams, strict=True))
    return spawn([*command, *arguments], env, **named, **options)


def spawn(command, env=None, **options):
    """A Popen that can be sent SIGINT and SIGTERM, on Windows too."""
    kind = ConsoleProcess if WINDOWS else subprocess.Popen
    return kind(command, env=os.environ | (env or {}), **options)


class _Fork:
    """As much of Popen as the tests use."""

    def __init__(self, arguments, env, streams, preexec_fn=None):
        # A Connection is multiprocessing's way to hand a descriptor to a child.
        descriptors = [Connection(os.dup(stream.fileno())) for stream in streams]
        self._process = _FORKS.Process(
            target=_run, args=(arguments, env, descriptors, preexec_fn), daemon=True
        )
        self._process.start()
        for descriptor in descriptors:
            descriptor.close()
        self.pid = self._process.pid

    def send_signal(self, number):
        if self._process.is_alive():
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self._process.is_alive():
            raise subprocess.TimeoutExpired(COMMAND, timeout)
        return self._process.exitcode


def set_limits(values):
    for name, value in values.items():
        assert hasattr(limits, name)
        setattr(limits, name, value)


def set_machine_memory(size):
    from cortexlite.pool import sizing

    sizing.total_memory = lambda: size


def fix_prices(fixed, names):
    from cortexlite.pool import prices

    recall = prices.recall
    prices.recall = lambda load, plan: fixed if load.name in names else recall(load, plan)


def break_function(function):
    owner, _, name = function.rpartition(".")
    setattr(pkgutil.resolve_name(owner), name, lambda *arguments: 1 / 0)


def hold_in(function, gate):
    owner, _, name = function.rpartition(".")
    original = pkgutil.resolve_name(function)

    def held(*arguments):
        gate.touch()
        while gate.exists():
            time.sleep(0.01)
        return original(*arguments)

    setattr(pkgutil.resolve_name(owner), name, held)


def _run(arguments, env, descriptors, preexec_fn):
    os.environ.clear()
    os.environ.update(env)
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor.fileno(), number)
        descriptor.close()
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    if preexec_fn:
        preexec_fn()
    sys.argv = ["cortexlite", *arguments]
    main()


if __name__ == "__main__":  # in place of `preexec_fn`, which Windows lacks
    pickle.loads(bytes.fromhex(sys.argv.pop(1)))()
    main()
