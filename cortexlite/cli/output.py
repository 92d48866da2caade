"""What the commands print: safe text, tables, JSON and progress bars."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from cortexlite.ipc.errors import format_size
from cortexlite.models.progress import Progress, Report

Rows = Sequence[Sequence[object]]
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Replace control characters, so that a model's or a file's text cannot drive the terminal."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def say(text: str) -> None:
    """Print a status message to stderr, keeping stdout for the command's result."""
    print(printable(text), file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def print_result(facts: object, shown: str | Rows, *, as_json: bool) -> None:
    """A command's result: `facts` for a program, or else a sentence or a table for a person."""
    if as_json:
        print(json.dumps(facts, indent=2))
    elif isinstance(shown, str):
        print(printable(shown))
    else:
        print_table(shown)


def print_table(rows: Rows) -> None:
    cells = [[printable(str(cell)).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("   ".join(map(str.ljust, row, widths)).rstrip())


@contextmanager
def progress_bars() -> Iterator[Report]:
    """Yield a callback for a pull's progress: bars on a terminal, or else a line for each step."""
    tasks: dict[object, Any] = {}  # by step: the id of its bar, or None if it was only logged
    bars = None  # made on first use, so that nothing is printed if there is no work

    def log_once(step: object, text: str) -> None:
        if step not in tasks:
            tasks[step] = None
            say(text)

    def report(progress: Progress) -> None:
        nonlocal bars
        step = progress.status, progress.file, progress.total  # two repos may use one file name
        label = printable(f"{progress.status.capitalize()} {progress.file}")
        if progress.status == "planned":
            say(
                f"{progress.file} is a download of {format_size(progress.total)}. It needs about "
                f"{format_size(progress.memory)} of memory, and more for a long context."
            )
        elif progress.status == "waiting":
            log_once(step, f"Waiting for another pull of {progress.file}")
        elif (
            progress.total < 2**20 and progress.status != "quantising"
        ):  # small files are done at once
            return
        elif not sys.stderr.isatty():
            size = f" ({format_size(progress.total)})" if progress.status == "downloading" else ""
            log_once(step, label + size)
        else:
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
    """Yield a callback for each finished request, which takes the tokens that it used.

    A terminal shows a bar, and a log gets a line now and then. `before` counts the requests that
    an earlier run finished.
    """
    began = last_logged = time.monotonic()
    done = tokens = 0

    def advance(used: int) -> None:
        nonlocal done, tokens, last_logged
        done += 1
        tokens += used
        now = time.monotonic()
        seconds = max(now - began, 1e-3)
        rates = f"{done / seconds:.1f} requests/s, {tokens / seconds:.0f} tokens/s"
        detail = f"{before + done} of {total}, {rates}"
        if bars is not None:
            bars.update(bars.task_ids[0], advance=1, detail=detail)
        elif now - last_logged > 10 or before + done == total:
            last_logged = now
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
