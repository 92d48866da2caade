"""Starts the servers that a benchmark compares."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from statistics import median

import httpx2
import workloads


@contextmanager
def serving(command, file, env=None):
    """Yields the URL of a server for this file. The command has {model} and {port} in it."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    command = [str(word).replace("{model}", str(file)).replace("{port}", port) for word in command]
    env = os.environ | (env or {}) | {"CORTEXLITE_HOME": str(file.with_name("home"))}
    log, url = file.with_name(f"{port}.log"), f"http://127.0.0.1:{port}"
    with (
        log.open("wb") as output,
        subprocess.Popen(command, env=env, stdout=output, stderr=output) as run,
    ):
        try:
            while not healthy(url):
                if run.poll() is not None:
                    sys.exit(f"{command[0]} did not start:\n{log.read_text(errors='replace')}")
                time.sleep(0.1)
            yield url
        finally:
            run.kill()


def healthy(url):
    with suppress(httpx2.HTTPError):
        return workloads.CLIENT.get(f"{url}/health").is_success
    return False


def spread(values, form):
    """The median, with half the range."""
    middle = median(values)
    return f"{form.format(middle)} ±{(max(values) - min(values)) / 2 / middle:.0%}"
