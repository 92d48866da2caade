"""Quantises a GGUF file in a worker process, since llama.cpp aborts on some bad files."""

import subprocess
import tempfile
from pathlib import Path

import msgspec

from cortexlite.ipc.errors import InvalidInput, ModelFailure, did_you_mean
from cortexlite.ipc.events import Failed
from cortexlite.ipc.loading import Quantise, Quantising
from cortexlite.models.progress import Progress, Report
from cortexlite.models.weight_types import QUANTISED_TYPES
from cortexlite.sidecar import OWN_CONSOLE, own_command

_TYPES = (*QUANTISED_TYPES, "Q8_0")


def checked_type(given: str) -> str:
    if given.upper() not in _TYPES:
        raise InvalidInput(
            f"{given[:50]!r} is not a type to quantise to.{did_you_mean(given, _TYPES)} "
            f"The types are: {', '.join(_TYPES)}.",
            "quantize",
        )
    return given.upper()


def quantise(source: Path, kind: str, name: str, target: Path, report: Report) -> None:
    """The worker exits when its stdin closes, so it never outlives this process."""
    pipe, command = subprocess.PIPE, [*own_command(), "--worker"]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, creationflags=OWN_CONSOLE
        ) as worker,
    ):
        assert worker.stdin and worker.stdout
        worker.stdin.write(msgspec.json.encode(Quantise(str(source), str(target), kind)) + b"\n")
        worker.stdin.flush()
        last = None
        for line in worker.stdout:
            message = msgspec.json.decode(line, type=Quantising | Failed)
            if isinstance(message, Failed):
                raise message.error()
            report(last := Progress("quantising", name, message.tensors_done, message.tensors))
        if status := worker.wait():
            log.seek(0)
            said = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ModelFailure(
                f"Quantising {name} ended with status {status}. {said[:300]}".strip()
            )
        if last:
            report(msgspec.structs.replace(last, completed=last.total))
