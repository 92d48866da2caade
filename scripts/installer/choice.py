"""Which of llama.cpp's backends to build."""

import os
import re
from typing import NamedTuple, get_args

from cortexlite import graphics
from cortexlite.graphics import CMAKE_OPTIONS, Backend, Card
from scripts.installer.basics import Failure

VARIABLE = "CORTEXLITE_BACKEND"
_BEST_FIRST = get_args(Backend)


class Choice(NamedTuple):
    backend: Backend
    advice: str = ""  # on a card that this backend leaves unused


def choose(wanted: str, cards: list[Card]) -> Choice:
    """`wanted` is a backend or "auto". A backend that CMAKE_ARGS turns on counts as wanted."""
    if wanted in _BEST_FIRST:
        return Choice(wanted)
    if wanted != "auto":
        raise Failure(f"{VARIABLE} is '{wanted}'. Give auto, or one of {', '.join(_BEST_FIRST)}.")
    for backend, option in CMAKE_OPTIONS.items():
        if re.search(
            rf"(?i)-D{option}(:BOOL)?=(on|1|true|yes)\b", os.environ.get("CMAKE_ARGS", "")
        ):
            return Choice(backend)
    if not cards:
        return Choice("cpu")
    card = min(cards, key=lambda card: _BEST_FIRST.index(graphics.backend_for(card)))
    backend = graphics.backend_for(card)
    if backend == "vulkan" and not graphics.toolchain("vulkan"):
        return Choice("cpu", graphics.how_to_use(card))
    return Choice(backend)
