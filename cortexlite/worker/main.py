"""Loads the model, then runs the intake thread and the step loop."""

import os
import signal
import threading
import time
import traceback
from functools import partial
from queue import SimpleQueue

from cortexlite.ipc import limits
from cortexlite.ipc.errors import CortexliteError
from cortexlite.ipc.events import Done, Event, Failed, Started
from cortexlite.ipc.loading import Probe
from cortexlite.worker.pipe import Pipe
from cortexlite.worker.tasks.runner import Inbox, Runner

# Each frame wakes the server and its client, which then take a core from llama.cpp's threads.
_FRAME_SECONDS = 0.025


def main() -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):  # the server decides when this ends
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.excepthook = lambda failure: _die(failure.exc_value)
    pipe = Pipe()
    inbox: Inbox = SimpleQueue()
    try:
        # Imported only now, so that nothing native can write to the pipe.
        from cortexlite.worker.intake import Intake
        from cortexlite.worker.llama.vocabulary import STACK_BYTES
        from cortexlite.worker.load.measure import profile
        from cortexlite.worker.load.open import describe_build, load_runner

        events: list[tuple[int, Event]] = []
        try:
            while isinstance(first := pipe.read_opening(), Probe) or not first.profile:
                pipe.write(describe_build(first) if isinstance(first, Probe) else profile(first))
            pipe.listen(lambda order: inbox.put((order.id, None)))
            runner, prompt_builder, ready = load_runner(
                first, lambda job, event: events.append((job, event))
            )
        except CortexliteError as error:
            pipe.write(Failed.of(error))
            os._exit(1)
        if first.cache_dir:
            pipe.on_close = partial(_flush, pipe, runner, inbox)
        pipe.write(ready)
        threading.stack_size(STACK_BYTES)  # for the step loop too, where grammars tokenize
        threading.Thread(
            target=Intake(pipe, runner, prompt_builder, inbox).run, daemon=True
        ).start()
        steps = threading.Thread(target=_run, args=(pipe, runner, inbox, events), daemon=True)
        steps.start()
        steps.join()
    except BaseException as error:
        _die(error)


def _run(pipe: Pipe, runner: Runner, inbox: Inbox, events: list[tuple[int, Event]]) -> None:
    busy, due = False, 0.0
    while True:
        while not (busy and inbox.empty()):
            job_id, start = inbox.get()
            busy = True
            if start is None:
                runner.cancel(job_id)
            elif job_id in pipe.live:
                start()
        runner.step()
        stats = runner.stats()
        busy = bool(stats.running or stats.waiting)
        ended = [job for job, event in events if isinstance(event, Done | Failed)]
        if ended or not busy or time.monotonic() >= due:
            # The first token never waits for the frame that announced it.
            has_text = any(not isinstance(event, Started) for _, event in events)
            due = time.monotonic() + (_FRAME_SECONDS if has_text else 0)
            pipe.send(events, stats)
            pipe.live.difference_update(ended)
            events.clear()


def _flush(pipe: Pipe, runner: Runner, inbox: Inbox) -> None:
    """Have the step loop save the cache and exit, and wait a while for that."""

    def close() -> None:
        runner.close()
        os._exit(0)

    pipe.live.add(-1)
    inbox.put((-1, close))
    time.sleep(limits.FLUSH_SECONDS)


def _die(error: BaseException | None) -> None:
    """Exit at once. The server shows the last line of stderr as the reason."""
    if isinstance(error, CortexliteError):
        os.write(2, f"{error.message}\n".encode())
    else:
        traceback.print_exception(error)
    os._exit(1)
