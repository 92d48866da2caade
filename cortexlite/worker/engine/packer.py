"""Packs the inputs of embedding and reranking jobs into shared batches."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from cortexlite.ipc.events import Stats
from cortexlite.worker.llama.context import Floats

SLOTS = 64
CPU_PACK, CARD_PACK = 256, 2048  # tokens in one batch


class Input(NamedTuple):
    job: int
    tokens: list[int]
    deliver: Callable[[Floats], None]
    second_part: int = 0  # where a pair's document starts


class Packer:
    def __init__(self, pool: Callable[[list[Input]], Floats], budget: int) -> None:
        """`pool` runs a batch and returns one vector for each input. `budget` is in tokens."""
        self._pool = pool
        self._budget = budget
        self._queues: dict[int, deque[Input]] = {}  # by job, in turn order; shortest input first

    def add(self, inputs: list[Input]) -> None:
        self._queues[inputs[0].job] = deque(sorted(inputs, key=lambda item: len(item.tokens)))

    def cancel(self, job: int) -> None:
        self._queues.pop(job, None)

    def close(self) -> None:
        """There is no cache to write."""

    def stats(self) -> Stats:
        return Stats(waiting=sum(map(len, self._queues.values())))

    def step(self) -> None:
        if self._queues:
            pack = self._next_pack()
            for item, vector in zip(pack, self._pool(pack), strict=True):
                item.deliver(vector)

    def _next_pack(self) -> list[Input]:
        """The longest input of the job whose turn it is, and any short ones that fit beside it."""
        turn = next(iter(self._queues))
        pack = [self._queues[turn].pop()]
        room = self._budget - len(pack[0].tokens)
        self._queues[turn] = self._queues.pop(turn)  # to the back of the line
        for job, queue in list(self._queues.items()):
            while queue and len(queue[0].tokens) <= room and len(pack) < SLOTS:
                pack.append(queue.popleft())
                room -= len(pack[-1].tokens)
            if not queue:
                del self._queues[job]
        return pack
