"""How models are named: `owner/repo[:QUANT]`, and the GGUF files that such a name means."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from cortexlite.ipc.errors import InvalidInput, NotFound

PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors")

_WORD = r"\w(?:[\w.-]{0,94}\w)?"
_REFERENCE = re.compile(
    rf"(?:https://)?(?:(?:hf|huggingface)\.co/)?({_WORD}/{_WORD})/?(?::([\w./+-]{{1,255}}))?",
    re.ASCII,
)
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})", re.DOTALL)
_QUANT = re.compile(
    r"(?<![a-z0-9])((?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3}(?![a-z0-9]))*|B?FP?(?:16|32)|MXFP4))(?![a-z0-9])",
    re.IGNORECASE,
)
_NOT_A_MODEL = re.compile(r"mmproj|(?:^|[-_.])(?:projector|imatrix)$", re.IGNORECASE)
_COMPANION = re.compile(r"(?<![a-z0-9])(mtp|eagle3|dflash|draft|lora)(?![a-z0-9])", re.IGNORECASE)
_PREFERENCE = (
    *("Q4_K_M", "MXFP4", "Q4_K_S", "Q4_K", "Q4_0", "IQ4_XS", "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0"),
    *("F16", "FP16", "BF16", "F32"),
)
_PROJECTOR_PREFERENCE = ("F16", "FP16", "BF16", "Q8_0", None, "F32")


@dataclass(frozen=True)
class HubReference:
    repo: str
    quant: str | None = None  # or a file's name

    def __str__(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo

    @classmethod
    def parse(cls, text: str) -> "HubReference | None":
        found = _REFERENCE.fullmatch(text)
        if not found or ".." in text or "--" in found[1]:
            return None
        return None if found[1].lower().endswith((".gguf", ".git")) else cls(found[1], found[2])


@dataclass(frozen=True)
class Variant:
    """One model among a repo's or a folder's files: a single file, or the parts of a split one."""

    stem: str
    parts: tuple[str, ...]

    @property
    def name(self) -> str:
        return PurePosixPath(self.stem).name

    @property
    def quant(self) -> str | None:
        found = _QUANT.findall(self.stem)
        return found[-1].upper() if found else None

    @property
    def is_companion(self) -> bool:
        """Whether its name says that it is a draft model or an adapter."""
        return bool(_COMPANION.search(self.stem))

    def answers_to(self, wanted: str) -> bool:
        names = (self.quant or "", self.stem, self.name, f"{self.name}.gguf", *self.parts)
        return wanted.lower() in map(str.lower, names)


def untagged(name: str) -> str:
    """A name as Ollama's users type it, in our spelling: llama3.2:3b is llama3.2-3b."""
    name = name.removesuffix(":latest").removeprefix("hf.co/")
    return name if "/" in name else name.replace(":", "-")


def unsplit(stem: str) -> str:
    return part[1] if (part := _PART.fullmatch(stem)) else stem


def variants(files: Iterable[str]) -> list[Variant]:
    """The whole models among these paths. Projectors and incomplete splits are left out."""
    groups: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)
    for file in files:
        stem, _, suffix = file.rpartition(".")
        name = PurePosixPath(stem).name
        if suffix.lower() == "gguf" and not name.startswith(".") and not _NOT_A_MODEL.search(name):
            part = _PART.fullmatch(stem)
            number, count = (int(part[2]), int(part[3])) if part else (1, 1)
            groups[unsplit(stem), count][number] = file
    whole = {
        stem: Variant(stem, tuple(parts[number] for number in sorted(parts)))
        for (stem, count), parts in sorted(groups.items(), reverse=True)  # fewest parts win
        if len(parts) == count and min(parts) == 1 and max(parts) == count
    }
    return [whole[stem] for stem in sorted(whole)]


def projectors(files: Iterable[str]) -> list[str]:
    """The projectors among these paths, best first."""

    def rank(file: str) -> tuple[int, str]:
        quant = Variant(file[:-5], ()).quant
        return (*_PROJECTOR_PREFERENCE, quant).index(quant), file  # any other type comes last

    names = {file: PurePosixPath(file).name.lower() for file in files}
    return sorted(
        (f for f, n in names.items() if re.fullmatch(r"(?!\.).*mmproj.*\.gguf", n)), key=rank
    )


def named_file(reference: HubReference, files: list[str]) -> str | None:
    """The projector that a reference names, or the best one if it names none."""
    wanted = reference.quant
    found = (f for f in projectors(files) if not wanted or Variant(f[:-5], (f,)).answers_to(wanted))
    return wanted if wanted in files else next(found, None)


def family(stem: str) -> str:
    """A file's name without its type and punctuation, by which a projector finds its model."""
    return re.sub(r"mmproj|model|[\W_]", "", _QUANT.sub("", unsplit(stem)).lower())


def choose(offered: list[Variant], reference: HubReference) -> Variant:
    """The variant that a reference asks for, or a sensible one if it names none."""
    wanted = reference.quant
    found = [variant for variant in offered if not wanted or variant.answers_to(wanted)]
    found = [variant for variant in found if not variant.is_companion] or found
    if not found:
        names = ", ".join(sorted({variant.quant or variant.name for variant in offered}))
        raise NotFound(
            f"{reference.repo} has no '{wanted}'. It has: {names}.", "model", "model_not_found"
        )
    for quant in _PREFERENCE:
        if preferred := [variant for variant in found if variant.quant == quant]:
            found = preferred
            break
    if len(found) > 1:
        raise InvalidInput(
            f"{reference.repo} has several files that could be meant. Name one after a colon: "
            + ", ".join(variant.parts[0] for variant in found),
            "model",
        )
    return found[0]
