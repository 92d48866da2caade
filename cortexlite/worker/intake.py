"""Templates, tokenizing, images and grammars: all that is slow and needs no context."""

from concurrent.futures import ThreadPoolExecutor

from cortexlite.ipc import limits
from cortexlite.ipc.events import Accepted, Done, Event
from cortexlite.ipc.jobs import Chat, Detokenize, Generate, Order, Tokenize
from cortexlite.worker.cancellation import Cancelled, still_wanted
from cortexlite.worker.input.prompts import PromptBuilder
from cortexlite.worker.pipe import Pipe
from cortexlite.worker.tasks.runner import Inbox, Runner, failure


class Intake:
    """Each kind of order has its own lane, so that a quick one never waits for a slow one."""

    def __init__(
        self, pipe: Pipe, runner: Runner, prompt_builder: PromptBuilder, inbox: Inbox
    ) -> None:
        self._pipe = pipe
        self._runner = runner
        self._prompt_builder = prompt_builder
        self._inbox = inbox
        threads = {"small": 1, "large": 1, "grammar": 2, "images": 2}
        self._lanes = {lane: ThreadPoolExecutor(count) for lane, count in threads.items()}

    def run(self) -> None:
        while True:
            job_id, size = self._pipe.arrivals.get()
            if lane := self._lane(job_id, size):
                self._lanes[lane].submit(self._attempt, job_id)

    def _lane(self, job_id: int, size: int) -> str | None:
        if (order := self._pipe.orders.get(job_id)) is None:
            return None
        job = order.job
        chat = job.prompts[0] if isinstance(job, Generate) else getattr(job, "prompt", None)
        if isinstance(chat, Chat) and chat.images:
            return "images"
        if size > limits.SMALL_BYTES:
            return "large"
        return "grammar" if isinstance(job, Generate) and job.has_grammar else "small"

    def _attempt(self, job_id: int) -> None:
        pipe = self._pipe
        still_wanted.set(lambda: job_id in pipe.live)
        try:
            if order := pipe.orders.pop(job_id, None):
                self._take(order)
        except Cancelled:
            pass
        except Exception as error:
            pipe.send([(job_id, failure(error))])
            pipe.live.discard(job_id)

    def _take(self, order: Order) -> None:
        job, pipe, prompt_builder = order.job, self._pipe, self._prompt_builder
        if isinstance(job, Tokenize | Detokenize):
            answer: Event
            if isinstance(job, Tokenize):
                answer = prompt_builder.tokenize(job, order.settings)
            else:
                answer = prompt_builder.text(job)
            pipe.send([(order.id, event) for event in (Accepted(0), answer, Done())])
            pipe.live.discard(order.id)
        else:
            accepted, start = self._runner.prepare(order.id, job, order.settings)  # type: ignore[arg-type]
            pipe.send([(order.id, accepted)])
            self._inbox.put((order.id, start))
