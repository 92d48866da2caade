"""An installed model: its name, its files and its settings."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from cortexlite.ipc.errors import Unservable
from cortexlite.ipc.jobs import ModelSettings, Sampling
from cortexlite.ipc.loading import HeadSizes, Layer, MediaKind, Sizes
from cortexlite.models.catalog import CatalogEntry
from cortexlite.models.gguf.companions import (
    check_adapter,
    check_projector,
    companion,
    find_projector,
    identity,
    media_of,
)
from cortexlite.models.gguf.header import Header, read_header

OLLAMA_ONLY = (
    "Ollama writes some models in a form that only its own engine can load. "
    "Pull a standard GGUF of this one from Hugging Face, with 'cortexlite pull owner/repo'."
)
_DIFFUSION = ("dream", "llada", "llada-moe", "rnd1")
_NOT_UTF_8 = re.compile(r"[\ud800-\udfff]")  # how Python holds such bytes of a file's name
_THINKING = re.compile(
    r"[<:\[]think[>\]]|enable_thinking|<\|channel\|?>|START_THINKING", re.IGNORECASE
)


@dataclass(frozen=True)
class Preview:
    """What is known of a checkpoint's conversion before it is made."""

    header: Header
    shards: tuple[Path, ...]
    target: Path  # the GGUF file to be
    size: int  # of that file, roughly
    sees: bool


@dataclass(frozen=True)
class Model:
    name: str
    files: tuple[Path, ...]
    entry: CatalogEntry = field(default_factory=CatalogEntry)
    aliases: tuple[str, ...] = ()
    repo: str | None = None
    app: str | None = None  # the other program that owns its files
    problem: str | None = None  # why it can never be served
    checkpoint: Path | None = None  # the local folder of safetensors that it comes from
    preview: Preview | None = None  # until that is converted. Its files are then the safetensors.
    adapter: Path | None = None
    named_projector: Path | None = None
    missing_projector: str | None = None  # why the one that its entry names was not found
    draft: "Model | None" = None
    missing_draft: str | None = None  # likewise
    base: "Model | None" = None  # the entry's source, if that is a model with a name of its own

    @property
    def host(self) -> "Model":
        """The model whose worker serves this one."""
        if self.base and self.base.entry.loading == self.entry.loading:
            return self.base.host
        return self

    @cached_property
    def real_files(self) -> tuple[Path, ...]:
        files = (self.preview.target,) if self.preview else self.files
        return tuple(Path(os.path.realpath(file)) for file in files)  # resolve() raises on a loop

    @property
    def header(self) -> Header:
        if self.problem:
            raise Unservable(f"{self.name} cannot be served. {self.problem}")
        if self.preview:
            return self.preview.header
        header = read_header(self.files[0])
        if header.architecture == "clip":
            raise Unservable(f"{self.files[0]} is a projector. Serve the model that it is for.")
        if header.metadata.get("general.type") == "adapter":
            raise Unservable(f"{self.files[0]} is a LoRA adapter. Serve its base, with --adapter.")
        if header.architecture in _DIFFUSION:
            raise Unservable(
                f"{self.name} cannot be served. It is a diffusion model, which does not write one "
                "token after another."
            )
        # llama.cpp spells it "gpt-oss", and wants a vision tower in a file of its own.
        if self.app == "Ollama" and (
            header.architecture == "gptoss" or any(t.startswith("v.blk.") for t in header.tensors)
        ):
            raise Unservable(f"{self.name} cannot be served. {OLLAMA_ONLY}")
        return header

    @property
    def headers(self) -> list[Header]:
        """One for each part."""
        return [self.header] if self.preview else [self.header, *map(read_header, self.files[1:])]

    def check(self) -> None:
        """Raise if a fault in its files, or in its adapter's, keeps it from being served."""
        self.check_name()
        _ = self.headers, self.settings

    def check_name(self) -> None:
        """JSON carries names to clients and paths to the worker, and holds only Unicode."""
        for text in (self.name, *map(str, self.files), str(self.checkpoint), str(self.adapter)):
            if _NOT_UTF_8.search(text):
                raise Unservable(f"{text!a} has bytes that are not UTF-8. Rename it.")

    @property
    def refusal(self) -> str | None:
        """Why it cannot be served."""
        try:
            self.check()
        except Unservable as error:
            return error.message
        return None

    @property
    def servable(self) -> bool:
        return self.refusal is None

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files if os.path.exists(file))  # noqa: PTH110

    @property
    def sizes(self) -> Sizes:
        tensors = {name: size for part in self.headers for name, size in part.tensors.items()}
        count = min(self.header.layers - 1, len(tensors))
        # llama.cpp counts the layers that predict further tokens, and loads them only if asked.
        trunk = max(count - (self.header.number("nextn_predict_layers") or 0), 0)
        tied = "output.weight" not in tensors and "token_types.weight" not in tensors
        output = tensors.get("token_embd.weight" if tied else "output.weight", 0)
        sizes = Sizes(self.size, [Layer() for _ in range(count)], output, tied)
        for name, size in tensors.items():
            found = re.match(r"blk\.(\d{1,5})\.(\w*)", name)
            if found and int(found[1]) < count:
                layer, tensor, part = sizes.layers[int(found[1])], found[0], found[2]
                layer.size += size
                if re.fullmatch(r"ffn_(up|down|gate|gate_up)_(ch)?exps", part):
                    layer.experts[tensor] = layer.experts.get(tensor, 0) + size
                elif re.fullmatch(r"ffn_(up|down|gate)", part):
                    layer.feed_forward[tensor] = layer.feed_forward.get(tensor, 0) + size
        blocks, first = sizes.layers[trunk:], f"blk.{trunk}.nextn"
        sizes.layers[trunk:] = [Layer() for _ in blocks]
        if blocks and f"{first}.eh_proj.weight" in tensors:
            tables = (f"{first}.{name}.weight" for name in ("embed_tokens", "shared_head_head"))
            sizes.head = HeadSizes(blocks, sum(tensors.get(name, 0) for name in tables))
        return sizes

    @property
    def identity(self) -> str:
        """It changes whenever one of the files does."""
        return identity(*self.files)

    @property
    def companions(self) -> list[Path]:
        """The other files that its worker opens."""
        projector = self.projector if self.media else None
        draft = self.usable_draft
        return [*filter(None, [projector]), *(draft.files if draft else ())]

    @property
    def why_no_draft(self) -> str | None:
        """Why the draft model that it was given is not used. It is served all the same."""
        if self.missing_draft or not self.draft:
            return self.missing_draft
        if refusal := self.draft.refusal:
            return refusal
        if self.draft.preview:
            return f"{self.draft.checkpoint} has not been converted."
        if (self.header.task, self.draft.header.task) != ("generation", "generation"):
            return f"{self.draft.name} cannot draft for {self.name}: both must generate text."
        return None

    @property
    def usable_draft(self) -> "Model | None":
        return None if self.why_no_draft else self.draft

    @property
    def projector(self) -> Path | None:
        """Raises if a projector is named or lies beside the model, but does not fit it."""
        if self.header.task != "generation" or self.entry.projector == "":
            return None
        if self.missing_projector:
            raise Unservable(self.missing_projector)
        if self.named_projector:
            return check_projector(self.named_projector, self.files[0], self.header)
        return find_projector(self.files[0], self.header)

    @property
    def media(self) -> list[MediaKind]:
        """What it takes besides text."""
        try:
            if self.preview and self.preview.sees and self.entry.projector is None:
                return ["image"]
            return media_of(projector) if (projector := self.projector) else []
        except Unservable:
            return []

    @property
    def sees(self) -> bool:
        return "image" in self.media

    @property
    def settings(self) -> ModelSettings:
        entry, adapter = self.entry, companion(self.adapter) if self.adapter else None
        if adapter:
            if self.header.task != "generation":
                raise Unservable(f"{self.name} has an adapter, and its base generates no text.")
            if not self.preview:
                check_adapter(adapter, self.files, self.identity)
        return ModelSettings(
            template=entry.template,
            system=entry.system,
            stops=entry.stops,
            sampling=self.sampling,
            max_tokens=entry.max_tokens,
            truncate=bool(entry.truncate),
            variables=entry.chat_template_kwargs or {},
            adapter=adapter,
            scale=1 if entry.scale is None else entry.scale,
        )

    @property
    def digests(self) -> tuple[str, str]:
        """Hashes of its files, and of its files and settings, to match it across processes."""
        files = ascii(self.real_files)
        whole = files + ascii((self.adapter, self.entry.settings))
        first, second = (hashlib.sha256(text.encode()).hexdigest()[:16] for text in (files, whole))
        return first, second

    @property
    def dimensions(self) -> int | None:
        """The length of an embedding model's vectors."""
        if self.header.task != "embedding":
            return None
        return self.header.number("embedding_length_out") or self.header.width

    @property
    def parameters(self) -> int:
        return sum(sum(part.weights.values()) for part in self.headers)

    @property
    def template(self) -> str:
        return self.entry.template or str(self.header.metadata.get("tokenizer.chat_template", ""))

    @property
    def thinks(self) -> bool:
        return bool(_THINKING.search(self.template))

    @property
    def sampling(self) -> Sampling:
        return self.entry.sampling.over(self.header.sampling)

    @property
    def capabilities(self) -> list[str]:
        if self.header.task != "generation":
            return [self.header.task]
        if not self.template:
            return ["completion"]
        senses = ["vision" if kind == "image" else kind for kind in self.media]
        return ["completion", "chat", "tools", *senses]
