"""Makes room for a model that is about to load: in the memory budget, and on each card."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import AsyncExitStack, asynccontextmanager

from msgspec.structs import replace

from cortexlite.ipc.devices import Neighbours
from cortexlite.ipc.errors import NoSpace, Unavailable
from cortexlite.ipc.loading import Load, Profile
from cortexlite.pool.eviction import Occupant, choose_victims
from cortexlite.pool.race import race
from cortexlite.pool.resident import DrainReason, Resident, ResidentStatus
from cortexlite.pool.worker import Worker


class Room:
    def __init__(self, residents: Collection[Resident], pinned: frozenset[str]) -> None:
        """`residents` is the pool's own collection, which changes. `pinned` models keep a card."""
        self._residents = residents
        self._pinned = pinned
        self._turn = asyncio.Lock()

    @property
    def committed(self) -> int:
        """The bytes of the budget that are taken."""
        return sum(resident.charged for resident in self._residents)

    def alone(self, load: Load) -> Load:
        """The load, to be planned as if no other model held a card."""
        return replace(load, neighbours=Neighbours(leaving=_held(self._residents)))

    @asynccontextmanager
    async def claim(self, resident: Resident, worker: Worker, load: Load) -> AsyncIterator[Profile]:
        """Yield a plan that has its room. Load it inside the block.

        Models go onto cards one at a time, since a plan goes by the memory that is really free.
        """
        resident.task = load.task
        resident.wish = wish = await worker.ask(self.alone(load), Profile)
        resident.status = ResidentStatus.WAITING_FOR_ROOM
        resident.measured.set()
        if wish.usable and resident.model.name in self._pinned:
            # A model's second resident may not start measuring until its first has gone.
            counts = Counter(r.model.name for r in self._residents if r.model.name in self._pinned)
            for other in [r for r in self._residents if counts[r.model.name] == 1]:
                await other.measured.wait()
        async with AsyncExitStack() as turn:
            if wish.usable or self._over_budget(load, wish) or not self._loading_onto_cards():
                await turn.enter_async_context(self._turn)
            while True:
                plan, victim = await self._plan(resident, worker, load, wish)
                if victim is None:
                    break
                if resident.requests:  # no model is evicted for one whose requests have all left
                    await race(self._evict(victim), resident.wait_until_unused())
                if not resident.requests:
                    raise Unavailable(
                        f"The requests for {load.name} left while it waited for memory."
                    )
            resident.profile = plan
            if not plan.cards:
                await turn.aclose()
            yield plan

    def _loading_onto_cards(self) -> bool:
        return any(r.status is ResidentStatus.LOADING and _held([r]) for r in self._residents)

    async def _plan(
        self, resident: Resident, worker: Worker, load: Load, wish: Profile
    ) -> tuple[Profile, Resident | None]:
        """The plan as things are, and the next model to evict, if one should go."""
        if not wish.usable:
            return wish, self._over_budget(load, wish)
        resident.crowded_by = []
        rivals = [r for r in self._residents if _held([r]).keys() & set(wish.usable)]
        yielding = [rival for rival in rivals if self._gives_way(rival, resident)]
        sharers = self._sharers(resident)

        async def plan_without(leaving: list[Resident]) -> Profile:
            needs = sum(other.wish.whole_bytes for other in sharers if other.wish)
            neighbours = Neighbours(
                staying=_held(rival for rival in rivals if rival not in leaving),
                leaving=_held(leaving),
                share=wish.whole_bytes / (wish.whole_bytes + needs) if needs else 1,
            )
            return await worker.ask(replace(load, neighbours=neighbours), Profile)

        try:
            plan = await plan_without([])
        except NoSpace:  # it is too large for host memory alone, so even a busy model must go
            if not rivals:
                raise
            return wish, choose_victims(_occupants(rivals), 0)[0]
        if yielding and _weights_and_context(plan) < _weights_and_context(
            await plan_without(yielding)
        ):
            return plan, choose_victims(_occupants(yielding), 0)[0]
        if _weights_and_context(plan) < _weights_and_context(wish) and (rivals or sharers):
            names = ", ".join(sorted({other.model.name for other in rivals + sharers}))
            plan.reason += f" It shares the GPU with {names}."
            resident.crowded_by = rivals + sharers
        return plan, self._over_budget(load, plan)

    def _gives_way(self, rival: Resident, newcomer: Resident) -> bool:
        """An embedder evicts no chat model, since retrieval would then reload both each time."""
        if not rival.takes_requests:
            return True
        if rival.requests or rival.model.name in self._pinned:
            return False
        return newcomer.task == "generation" or rival.task != "generation"

    def _sharers(self, resident: Resident) -> list[Resident]:
        """The other named models that wait for the same cards."""
        if resident.model.name not in self._pinned or not resident.wish:
            return []
        return [
            other
            for other in self._residents
            if other is not resident
            and other.model.name in self._pinned
            and other.status is ResidentStatus.WAITING_FOR_ROOM
            and other.wish
            and set(other.wish.usable) & set(resident.wish.usable)
        ]

    def _over_budget(self, load: Load, plan: Profile) -> Resident | None:
        placed = _occupants(resident for resident in self._residents if resident.profile)
        return next(iter(choose_victims(placed, load.budget - plan.charged)), None)

    async def _evict(self, victim: Resident) -> None:
        try:
            await victim.unload(DrainReason.EVICTED)
        except asyncio.CancelledError:
            same = (r for r in self._residents if r.model.name == victim.model.name)
            if victim.requests and not any(other.takes_requests for other in same):
                victim.drain_reasons.discard(DrainReason.EVICTED)
            raise


def _weights_and_context(plan: Profile) -> tuple[int, int]:
    return sum(card.weights for card in plan.cards), plan.max_length


def _held(residents: Iterable[Resident]) -> dict[str, int]:
    held: Counter[str] = Counter()
    for resident in residents:
        if resident.profile:
            held.update({card.device: card.memory for card in resident.profile.cards})
    return dict(held)


def _occupants(residents: Iterable[Resident]) -> dict[Resident, Occupant]:
    return {
        r: Occupant(r.charged, not r.takes_requests, r.requests > 0, r.last_used) for r in residents
    }
