"""llama-server's `samplers`: which of them run. Their order is always llama.cpp's default."""

from typing import Any

from cortexlite.ipc.jobs import Sampling
from cortexlite.protocols.decoding import unsupported

DEFAULTS = Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)

# In the order in which they run: the settings with which each does nothing.
_OFF: dict[str, dict[str, Any]] = {
    "penalties": {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "dry": {"dry_multiplier": 0},
    "top_n_sigma": {"top_n_sigma": 0},
    "top_k": {"top_k": 0},
    "typ_p": {"typical_p": 1},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "xtc": {"xtc_probability": 0},
    "temperature": {"temperature": 1},
}
_SPELLINGS = {name.replace("_", ""): name for name in _OFF}
_SPELLINGS |= {"typicalp": "typ_p", "typical": "typ_p", "typ": "typ_p"}
_SPELLINGS |= {"nucleus": "top_p", "temp": "temperature"}


def only_samplers(given: list[str], sampling: Sampling) -> Sampling:
    """The settings with every other sampler off. As in llama.cpp, unknown names are passed over."""
    if "infill" in given:
        raise unsupported("samplers", "Leave out 'infill'.")
    spelled = (name.lower().replace("_", "").replace("-", "") for name in given)
    names = [_SPELLINGS[name] for name in spelled if name in _SPELLINGS]
    settings = sampling.over(DEFAULTS).given
    active = [
        name
        for name in names
        if any(max(settings.get(key, off), 0) != off for key, off in _OFF[name].items())
    ]
    if active != [name for name in _OFF if name in active]:
        raise unsupported("samplers", f"Give each once, in this order: {', '.join(_OFF)}.")
    unused = {key: off for name in _OFF.keys() - names for key, off in _OFF[name].items()}
    return Sampling(**unused).over(sampling)
