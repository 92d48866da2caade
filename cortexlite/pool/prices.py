"""prices.json: what each model's steps cost on its cards, timed at its first load there.

Drafts go by the prices, and move the logits' last bits. So a seed holds across loads only if the
prices do. The file is a cache: if it cannot be read or written, the model is timed again.
"""

import hashlib
from contextlib import suppress
from importlib.metadata import version

import msgspec

from cortexlite.home import commit, home, read_json, writing
from cortexlite.ipc.errors import CortexliteError
from cortexlite.ipc.loading import Load, Prices, Profile

VERSION = 1
_MOST_ENTRIES = 500


class _File(msgspec.Struct):
    version: int = VERSION
    prices: dict[str, Prices] = {}  # oldest first


def recall(load: Load, plan: Profile) -> Prices | None:
    return _read().prices.get(_key(load, plan)) if plan.cards else None


def remember(load: Load, plan: Profile, prices: Prices) -> None:
    path = home() / "prices.json"
    with suppress(CortexliteError), writing(path):
        entries = [*_read().prices.items(), (_key(load, plan), prices)][-_MOST_ENTRIES:]
        draft = path.with_suffix(".part")
        draft.write_bytes(msgspec.json.encode(_File(prices=dict(entries))))
        commit(draft, path)


def _read() -> _File:
    with suppress(CortexliteError, msgspec.DecodeError):
        if (found := read_json(home() / "prices.json", _File)).version == VERSION:
            return found
    return _File()


def _key(load: Load, plan: Profile) -> str:
    model: tuple[object, ...] = load.identity, load.draft, load.kv_type, load.threads, load.kernels
    place = plan.placement, [card.description for card in plan.cards], plan.undo_on_card
    if plan.head:
        model = (*model, "head")
    return hashlib.sha256(repr((version("llama-cpp-python"), model, place)).encode()).hexdigest()[
        :32
    ]
