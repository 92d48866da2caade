"""Prepares jobs on threads of their own, so that the step loop never waits for one.

That covers all slow work which needs no llama.cpp context: templates, tokenizing, images, grammars.
"""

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
    Tokenize,
)
from cortexlite.worker.cancellation import Cancelled, still_wanted
from cortexlite.worker.input.prompts import PromptBuilder
from cortexlite.worker.pipe import Pipe
from cortexlite.worker.tasks.runner import Inbox, Runner, Start, failure

# Each kind of job has its own lane, so that a quick one never waits behind a slow one.
_LANE_THREADS = {"small": 1, "large": 1, "grammar": 2, "images": 2}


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
        self._lanes = {lane: ThreadPoolExecutor(count) for lane, count in _LANE_THREADS.items()}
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
            self._queued[order.id] = (order.job, order.settings)
            self._lanes[_lane(order.job, size)].submit(self._prepare_queued, order.id)

    def _prepare_queued(self, job_id: int) -> None:
        still_wanted.set(lambda: job_id in self._live)
        try:
            if queued := self._queued.pop(job_id, None):
                self._prepare(job_id, *queued)
        except Cancelled:
            pass
        except Exception as error:
            self._end(job_id, failure(error))

    def _prepare(self, job_id: int, job: Job, settings: ModelSettings) -> None:
        if isinstance(job, Tokenize):
            self._end(job_id, Accepted(0), self._prompt_builder.tokenize(job, settings), Done())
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
    if isinstance(prompt, Chat) and prompt.images:
        return "images"
    if size > limits.SMALL_BYTES:
        return "large"
    return "grammar" if isinstance(job, Generate) and job.has_grammar else "small"
