"""prices.json: what each model's steps cost on its cards, timed at its first load there.

Drafts go by the prices, and move the logits' last bits. So a seed holds across loads only if the
prices do.
"""

import hashlib
from importlib.metadata import version

import msgspec

from cortexlite.ipc.loading import Load, Prices, Profile
from cortexlite.pool.timings_file import TimingsFile

_MOST_ENTRIES = 500


class _Prices(msgspec.Struct):
    version: int = 1
    prices: dict[str, Prices] = {}  # oldest first


_FILE = TimingsFile("prices.json", _Prices)


def recall(load: Load, plan: Profile) -> Prices | None:
    return _FILE.read().prices.get(_key(load, plan)) if plan.cards else None


def remember(load: Load, plan: Profile, prices: Prices) -> None:
    def with_prices(stored: _Prices) -> _Prices:
        entries = [*stored.prices.items(), (_key(load, plan), prices)]
        return _Prices(prices=dict(entries[-_MOST_ENTRIES:]))

    _FILE.update(with_prices)


def _key(load: Load, plan: Profile) -> str:
    model: tuple[object, ...] = load.identity, load.draft, load.kv_type, load.threads, load.kernels
    place = plan.placement, [card.description for card in plan.cards], plan.undo_on_card
    if plan.head:
        model = (*model, "head")
    return hashlib.sha256(repr((version("llama-cpp-python"), model, place)).encode()).hexdigest()[
        :32
    ]
