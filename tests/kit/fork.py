"""Starts `cortexlite` as a real process, without paying for its imports each time.

The process is forked from one that has already imported the command line and the web framework.
It has its own environment, streams and signals. Its workers start in the usual way.
"""

import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
from multiprocessing.connection import Connection

from cortexlite.__main__ import main
from cortexlite.ipc import limits

COMMAND = [sys.executable, "-m", "cortexlite"]

_FORKS = multiprocessing.get_context("forkserver")
# Not huggingface-hub, which reads the environment as it is imported.
_FORKS.set_forkserver_preload(
    [
        "tests.kit.fork",
        "cortexlite.cli.app",
        "cortexlite.cli.chat.commands",
        "cortexlite.server.app",
        "cortexlite.server.lifecycle",
        "cortexlite.server.http.connections",
        "filelock",
    ]
)


def start(arguments, env, streams, command=COMMAND, **options):
    """`streams` are the open files for stdin, stdout and stderr. `options` are Popen's."""
    arguments = list(map(str, arguments))
    if command != COMMAND or any(name.startswith("PYTHON") for name in env):  # needs a new Python
        named = dict(zip(("stdin", "stdout", "stderr"), streams, strict=True))
        return subprocess.Popen([*command, *arguments], env=os.environ | env, **named, **options)
    return _Fork(arguments, os.environ | env, streams, **options)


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


def hold_in(function, fifo):
    owner, _, name = function.rpartition(".")
    original = pkgutil.resolve_name(function)

    def held(*arguments):
        fifo.read_bytes()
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
