"""The worker's entry point: it loads the model, and then runs the step loop.

A job passes three threads. `pipe.py` reads it, a lane of `intake.py` prepares it, and the step
loop here runs it and sends its events. Only the step loop touches the llama.cpp context.
"""

import io
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import ExitStack, closing
from functools import partial

from cortexlite.ipc import limits
from cortexlite.ipc.errors import CortexliteError, NoSpace
from cortexlite.ipc.events import Done, Event, Failed, Frame, Started
from cortexlite.ipc.imports import importing
from cortexlite.ipc.loading import Lend, Load, Probe, Quantise, Quantising
from cortexlite.worker.pipe import Pipe
from cortexlite.worker.tasks.runner import Inbox, Runner

# Events are gathered for this long. Each frame wakes the server and its client, which then take a
# core from llama.cpp's threads.
_FRAME_SECONDS = 0.025


def main() -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):  # only the server ends a worker
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    assert isinstance(sys.stderr, io.TextIOWrapper)
    sys.stderr.reconfigure(encoding="utf-8", errors="backslashreplace")  # as the server reads it
    sys.excepthook = lambda kind, error, trace: _die(error)
    threading.excepthook = lambda failure: _die(failure.exc_value)
    pipe = Pipe()

    events: list[tuple[int, Event]] = []  # for the next frame
    try:
        # Imported only once the pipe has taken stdout, since native code may print as it loads.
        with importing():
            from cortexlite.worker.intake import Intake
            from cortexlite.worker.llama.stack import STACK_BYTES
            from cortexlite.worker.load.open import load_runner

        load = _answer_until_load(pipe)
        pipe.listen()  # already, so that a slow load ends if the server does
        runner, prompt_builder, ready = load_runner(
            load, emit=lambda job_id, event: events.append((job_id, event))
        )
    except CortexliteError as error:
        pipe.write(Failed.of(error))
        os._exit(1)
    # Intake threads tokenize, and so do grammars in the step loop, which is why it has a thread.
    threading.stack_size(STACK_BYTES)
    inbox = Inbox()
    live: set[int] = set()
    pipe.on_order = Intake(pipe, runner, prompt_builder, inbox, live).receive
    if load.cache_dir:
        pipe.before_exit = partial(_save_cache, runner, inbox)
    pipe.write(ready)
    steps = threading.Thread(
        target=_step_loop, args=(pipe, runner, inbox, live, events), daemon=True
    )
    steps.start()
    steps.join()


def _answer_until_load(pipe: Pipe) -> Load:
    """Answer probes and dry runs, until a `Load` comes with its profile."""
    from cortexlite.worker.llama.quantiser import quantise
    from cortexlite.worker.load.lend import lend
    from cortexlite.worker.load.measure import Measurer
    from cortexlite.worker.load.open import describe_build

    with ExitStack() as dry_runs:
        measurer = None
        while True:
            match pipe.read_opening():
                case Probe() as probe:
                    pipe.write(describe_build(probe))
                case Lend() as order:
                    pipe.listen()
                    lend(order, pipe.write)
                case Quantise() as wanted:
                    pipe.listen()
                    quantise(wanted, lambda done, total: pipe.write(Quantising(done, total)))
                    os._exit(0)
                case Load(profile=None) as load:
                    measurer = measurer or dry_runs.enter_context(closing(Measurer(load)))
                    try:
                        pipe.write(measurer.profile(load))
                    except NoSpace as error:  # the server may make room, and ask again
                        pipe.write(Failed.of(error))
                case load:
                    return load


def _step_loop(
    pipe: Pipe, runner: Runner, inbox: Inbox, live: set[int], events: list[tuple[int, Event]]
) -> None:
    busy = False
    reported = runner.stats()
    next_frame = time.monotonic()
    while True:
        earlier = len(events)  # none of these ends a job, or they would have been sent
        while not busy or not inbox.empty():  # an idle worker blocks here
            call = inbox.get()
            call()
            busy = True
        runner.step()
        stats = runner.stats()
        busy = bool(stats.running or stats.waiting)
        ended = [job_id for job_id, event in events[earlier:] if isinstance(event, (Done, Failed))]
        # The server takes a frame for progress, so a step that only waited sends none.
        progressed = bool(events) or stats != reported
        if ended or not busy or (progressed and time.monotonic() >= next_frame):
            # A frame with no text starts no wait, so that a reply's first token is not delayed.
            has_text = any(not isinstance(event, Started) for _, event in events)
            next_frame = time.monotonic() + (_FRAME_SECONDS if has_text else 0)
            pipe.write(Frame(events, stats))
            reported = stats
            live.difference_update(ended)
            events.clear()


def _save_cache(runner: Runner, inbox: Inbox) -> None:
    """Have the step loop save the prefix cache and exit. It returns only if that is too slow."""

    def save_and_exit() -> None:
        runner.close()
        os._exit(0)

    inbox.put(save_and_exit)
    time.sleep(limits.FLUSH_SECONDS)


def _die(error: BaseException | None) -> None:
    """Exit at once. The server shows the last line of stderr as the reason."""
    if isinstance(error, CortexliteError):
        os.write(2, f"{error.message}\n".encode())
    else:
        traceback.print_exception(error)
    os._exit(1)
