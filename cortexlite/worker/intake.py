"""Prepares jobs on threads of their own, so that the step loop never waits for one.

That covers all slow work which needs no llama.cpp context: templates, tokenizing, media, grammars.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from cortexlite.ipc import limits
from cortexlite.ipc.events import Accepted, Done, Event, Frame
from cortexlite.ipc.jobs import (
    Cancel,
    Chat,
    Detokenize,
    Generate,
    Job,
    ModelSettings,
    Order,
    Render,
    Tokenize,
)
from cortexlite.worker.background import lower_priority
from cortexlite.worker.cancellation import Cancelled, still_wanted
from cortexlite.worker.input.prompts import PromptBuilder
from cortexlite.worker.pipe import Pipe
from cortexlite.worker.tasks.runner import Inbox, Runner, Start, failure

# Each kind of job has its own lane, so that a quick one never waits behind a slow one.
_LANE_THREADS = {"small": 1, "grammar": 2, "slow": 2, "media": 2}
# A job's size does not tell its cost. One that takes longer than this in a quick lane, while other
# jobs are there, starts again in the slow lane.
_QUICK_LANES = ("small", "grammar")
_QUICK_SECONDS = 0.1
# The step loop gives up the GIL at each native call, and waits this long to get it back from a
# busy lane. Python's default is 5 ms. Windows waits whole milliseconds, and would spin for less.
_SWITCH_SECONDS = 0.001 if sys.platform == "win32" else 0.0002


class Intake:
    def __init__(
        self,
        pipe: Pipe,
        runner: Runner,
        prompt_builder: PromptBuilder,
        inbox: Inbox,
        live: set[int],
    ) -> None:
        """`live` has the ids of the jobs that have neither ended nor been cancelled."""
        self._pipe = pipe
        self._runner = runner
        self._prompt_builder = prompt_builder
        self._lanes = {
            lane: ThreadPoolExecutor(count, initializer=None if lane == "small" else lower_priority)
            for lane, count in _LANE_THREADS.items()
        }
        sys.setswitchinterval(_SWITCH_SECONDS)
        # A lane's queue holds only ids, so that a cancelled job's text is freed at once.
        self._queued: dict[int, tuple[Job, ModelSettings]] = {}
        self._inbox = inbox
        self._live = live

    def receive(self, order: Order, size: int) -> None:
        """Take an order of `size` bytes. This runs on the pipe's thread, and must not block."""
        if isinstance(order.job, Cancel):
            self._live.discard(order.id)
            self._queued.pop(order.id, None)
            self._inbox.put(partial(self._runner.cancel, order.id))
        else:
            self._live.add(order.id)
            self._enqueue(_lane(order.job, size), order.id, order.job, order.settings)

    def _enqueue(self, lane: str, job_id: int, job: Job, settings: ModelSettings) -> None:
        self._queued[job_id] = (job, settings)
        self._lanes[lane].submit(self._prepare_queued, lane, job_id)

    def _prepare_queued(self, lane: str, job_id: int) -> None:
        quick_until = time.thread_time() + _QUICK_SECONDS

        def holds_up_others() -> bool:
            return lane in _QUICK_LANES and len(self._live) > 1 and time.thread_time() > quick_until

        still_wanted.set(lambda: job_id in self._live and not holds_up_others())
        if not (queued := self._queued.pop(job_id, None)):
            return
        try:
            self._prepare(job_id, *queued)
        except Cancelled:
            if job_id in self._live:
                self._enqueue("slow", job_id, *queued)
        except Exception as error:
            self._end(job_id, failure(error))

    def _prepare(self, job_id: int, job: Job, settings: ModelSettings) -> None:
        if isinstance(job, Tokenize):
            self._end(job_id, Accepted(0), self._prompt_builder.tokenize(job, settings), Done())
        elif isinstance(job, Render):
            self._end(job_id, Accepted(0), self._prompt_builder.render(job, settings), Done())
        elif isinstance(job, Detokenize):
            self._end(job_id, Accepted(0), self._prompt_builder.text(job), Done())
        else:
            accepted, start = self._runner.prepare(job_id, job, settings)
            self._pipe.write(Frame([(job_id, accepted)]))
            self._inbox.put(partial(self._start_if_live, job_id, start))

    def _start_if_live(self, job_id: int, start: Start) -> None:
        """A cancellation may have reached the runner while the job was being prepared."""
        if job_id in self._live:
            start()

    def _end(self, job_id: int, *events: Event) -> None:
        self._pipe.write(Frame([(job_id, event) for event in events]))
        self._live.discard(job_id)


def _lane(job: Job, size: int) -> str:
    prompt = job.prompts[0] if isinstance(job, Generate) else getattr(job, "prompt", None)
    if isinstance(prompt, Chat) and prompt.media:
        return "media"
    if size > limits.SMALL_BYTES:
        return "slow"
    return "grammar" if isinstance(job, Generate) and job.has_grammar else "small"
