"""Tables, JSON and progress bars."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from cortexlite.ipc.errors import format_size

if TYPE_CHECKING:
    from cortexlite.models.progress import Progress, Report

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Text that cannot drive the terminal, whichever model or file it came from."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def say(text: str) -> None:
    """A remark, apart from a command's result."""
    print(printable(text), file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(str(cell)).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("   ".join(map(str.ljust, row, widths)).rstrip())


@contextmanager
def progress_bars() -> Iterator["Report"]:
    """Bars on a terminal. In a log, one line as each step starts. Nothing if there is no work."""
    tasks: dict[object, Any] = {}
    bars = None

    def report(progress: "Progress") -> None:
        nonlocal bars
        step = progress.status, progress.file, progress.total  # two repos may use one name
        label = printable(f"{progress.status.capitalize()} {progress.file}")
        if progress.status == "planned":
            size, memory = format_size(progress.total), format_size(progress.memory)
            return say(
                f"{progress.file} is a download of {size}. "
                f"It needs about {memory} of memory, and more for a long context."
            )
        if progress.status == "waiting":
            if step not in tasks:
                tasks[step] = None
                say(f"Waiting for another pull of {progress.file}")
            return
        if progress.total < 2**20:  # small files are done at once
            return
        if not sys.stderr.isatty():
            if step not in tasks:
                size = f" ({format_size(progress.total)})" * (progress.status == "downloading")
                tasks[step] = None
                say(label + size)
            return
        bars = bars or stack.enter_context(_bars())
        if step not in tasks:
            tasks[step] = bars.add_task(
                label, total=progress.total, completed=progress.completed, detail=""
            )
        detail = ""
        if progress.status == "downloading":
            speed = next(task.speed for task in bars.tasks if task.id == tasks[step]) or 0
            detail = (
                f"{format_size(progress.completed)} of {format_size(progress.total)}, "
                f"{speed / 1e6:.1f} MB/s"
            )
        bars.update(tasks[step], completed=progress.completed, detail=detail)

    with ExitStack() as stack:
        yield report


@contextmanager
def batch_progress(total: int, before: int) -> Iterator[Callable[[int], None]]:
    """It takes each request's tokens. A bar on a terminal, and else a line now and then."""
    began = last = time.monotonic()
    done = tokens = 0

    def advance(used: int) -> None:
        nonlocal done, tokens, last
        done, tokens, now = done + 1, tokens + used, time.monotonic()
        seconds = max(now - began, 1e-3)
        rates = f"{done / seconds:.1f} requests/s, {tokens / seconds:.0f} tokens/s"
        detail = f"{before + done} of {total}, {rates}"
        if bars is not None:
            bars.update(bars.task_ids[0], advance=1, detail=detail)
        elif now - last > 10 or before + done == total:
            last = now
            say(f"{detail}, {duration((total - before - done) * seconds / done)} left")

    with _bars() if sys.stderr.isatty() else nullcontext() as bars:
        if bars is not None:
            bars.add_task("Requests", total=total, completed=before, detail="")
        yield advance


def _bars() -> Any:
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console.Console(stderr=True),
        redirect_stdout=False,
    )
