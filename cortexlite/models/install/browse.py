"""Looks at the hub without fetching anything: its GGUF repos, and the quantisations of each."""

import re
from contextlib import suppress
from typing import NamedTuple

import huggingface_hub as hf
import msgspec
from huggingface_hub import utils

from cortexlite.ipc import limits
from cortexlite.ipc.errors import CortexliteError, HubFailure, InvalidInput
from cortexlite.models.install.hub import explained
from cortexlite.models.install.pull import projector_for
from cortexlite.models.reference import HubReference, Variant, choose, variants

_SECONDS = 30
_SIFTED = 1000  # repos that have one of several words


class _Listed(msgspec.Struct):
    id: str
    downloads: int = 0
    likes: int = 0
    gated: bool | str = False


class Repo(NamedTuple):
    id: str
    downloads: int  # in the last 30 days
    likes: int
    gated: bool


class Quantisation(NamedTuple):
    id: str  # what `pull` takes
    size: int  # of its parts and its projector
    default: bool  # a pull of the bare repo takes it


class Contents(NamedTuple):
    repo: str
    quantisations: list[Quantisation]  # smallest first
    checkpoint_size: int  # of its safetensors, if it has no GGUF file


def search(text: str, count: int) -> list[Repo]:
    """The most downloaded GGUF repos whose ids have every word. The hub takes only one."""
    if not (words := text.lower().split()) or len(text) > limits.SEARCH_CHARS:
        raise InvalidInput(
            f"Give words to search for, in up to {limits.SEARCH_CHARS} letters.", "q"
        )
    words = [part for word in words for part in word.split(":")]  # as in llama3.2:1b
    words = [spelled for word in words for spelled in _spellings(word)]
    query = {
        "filter": "gguf",
        "search": max(words, key=len),
        "sort": "downloads",
        "limit": str(count if len(words) == 1 else _SIFTED),
        "expand": ["downloads", "likes", "gated"],
    }
    # As huggingface-hub's list_models asks, which has no timeout.
    with explained(f"a search for {text!r}", pulling=False):
        address, headers = f"{hf.constants.ENDPOINT}/api/models", utils.build_hf_headers()  # type: ignore[attr-defined]
        reply = hf.get_session().get(address, params=query, headers=headers, timeout=_SECONDS)
        hf.hf_raise_for_status(reply)
    try:
        found = msgspec.json.decode(reply.content, type=list[_Listed])
    except msgspec.DecodeError:
        raise HubFailure(f"{address} answered with no list of repos.") from None
    matching = (one for one in found if all(word in one.id.lower() for word in words))
    return [Repo(one.id, one.downloads, one.likes, bool(one.gated)) for one in matching][:count]


def _spellings(word: str) -> list[str]:
    """Ollama's gemma3 is the hub's gemma-3, so a name and its version are matched apart."""
    found = re.fullmatch(r"([a-z]{3,})(\d[\d.]*)", word)
    return list(found.groups()) if found else [word]


def contents(repo: str) -> Contents:
    with explained(repo, pulling=False):
        info = hf.model_info(repo, files_metadata=True, timeout=_SECONDS)
    repo = info.id if info.id.lower() == repo.lower() else repo
    sizes = {sibling.rfilename: sibling.size or 0 for sibling in info.siblings or []}
    if sizes and not any(sizes.values()):
        raise HubFailure(f"The hub at {hf.constants.ENDPOINT} gives no sizes for {repo}'s files.")
    offered = variants(sizes)

    def chosen_by(tag: str | None) -> Variant | None:
        with suppress(CortexliteError):
            return choose(offered, HubReference(repo, tag))
        return None

    found = []
    for variant in [variant for variant in offered if not variant.is_companion] or offered:
        tag = variant.quant if chosen_by(variant.quant) == variant else None
        files = [*variant.parts, *projector_for(variant.parts[0], list(sizes))]
        size = sum(sizes[file] for file in files)
        found.append(
            Quantisation(f"{repo}:{tag or variant.parts[0]}", size, chosen_by(None) == variant)
        )
    weights = (size for file, size in sizes.items() if file.endswith(".safetensors"))
    return Contents(repo, sorted(found, key=lambda one: one.size), 0 if found else sum(weights))
