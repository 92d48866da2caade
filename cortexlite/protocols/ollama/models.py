"""Listing, describing and pulling models, in Ollama's shapes."""

import hashlib
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from cortexlite.ipc.errors import InvalidInput
from cortexlite.models.gguf.header import Header, read_header, whole_metadata
from cortexlite.models.model import Model
from cortexlite.models.progress import Progress
from cortexlite.protocols.ollama.failures import line
from cortexlite.protocols.spelling import AnyCase

VERSION = "0.24.0"
"""The Ollama release whose API this server follows. Clients choose features by version."""

_MAX_EXPIRY_SECONDS = 200 * 365 * 86400  # reported for a model that never unloads


class NamedModel(AnyCase):
    model: str | None = None
    name: str | None = None  # the older spelling of `model`

    @property
    def wanted(self) -> str:
        if not (name := self.model or self.name):
            raise InvalidInput("'model' is missing.", "model")
        return name


class OllamaPullRequest(NamedModel):
    stream: bool | None = None


class ShowRequest(NamedModel):
    verbose: bool | None = None
    system: str | None = None


class Details(Struct):
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str
    context_length: int  # that it was trained for
    embedding_length: int
    format: str = "gguf"
    parent_model: str = ""


class Tag(Struct):
    name: str
    model: str
    size: int
    digest: str
    details: Details


class InstalledTag(Tag):
    modified_at: datetime
    capabilities: list[str]


class RunningTag(Tag):
    expires_at: datetime
    size_vram: int
    context_length: int


class Tags(Struct):
    models: list[InstalledTag]


class RunningTags(Struct):
    models: list[RunningTag]


class Tensor(Struct):
    name: str
    type: str
    shape: tuple[int, ...]


class ShowResponse(Struct):
    details: Details
    model_info: dict[str, Any]
    capabilities: list[str]
    modified_at: datetime
    parameters: str
    template: str
    system: str
    license: str
    tensors: list[Tensor]
    projector_info: dict[str, Any] | UnsetType = UNSET
    modelfile: str = ""


def installed(model: Model) -> InstalledTag:
    return InstalledTag(*_tag(model, model.size), _modified(model), _capabilities(model))


def running(model: Model, memory: int, on_gpu: int, context: int, seconds: float) -> RunningTag:
    expires = datetime.now(UTC) + timedelta(seconds=min(seconds, _MAX_EXPIRY_SECONDS))
    return RunningTag(*_tag(model, memory), expires, on_gpu, context)


def show_response(request: ShowRequest, model: Model, context: int) -> ShowResponse:
    metadata = _metadata(model.files[0], model.header, request.verbose and not model.preview)
    projector = model.projector if model.media else None
    settings = [("num_ctx", context), *model.sampling.given.items()]
    settings += [("stop", stop) for stop in model.entry.stops]
    return ShowResponse(
        _details(model),
        metadata | {"general.parameter_count": model.parameters},
        _capabilities(model),
        _modified(model),
        "\n".join(f"{name:<30} {json.dumps(value)}" for name, value in settings),
        model.template,
        request.system or model.entry.system or "",
        str(metadata.get("general.license", "")),
        _tensors(model),
        _metadata(projector, read_header(projector), request.verbose) if projector else UNSET,
    )


def progress_line(progress: Progress) -> bytes:
    if progress.status == "planned":
        return line({"status": "pulling manifest"})
    step = f"{progress.status.replace('downloading', 'pulling')} {progress.file}"
    digest = "sha256:" + _digest(step, progress.total)  # clients draw one bar per digest
    return line(
        {"status": step, "digest": digest, "total": progress.total, "completed": progress.completed}
    )


def _metadata(path: Path, header: Header, verbose: bool | None) -> dict[str, Any]:
    found = whole_metadata(path) if verbose else header.metadata
    return {key: value for key, value in found.items() if "chat_template" not in key}


def _tensors(model: Model) -> list[Tensor]:
    from gguf import GGMLQuantizationType  # gguf is slow to import

    type_names = {kind.value: kind.name for kind in GGMLQuantizationType}
    return [
        Tensor(name, type_names.get(header.types[name], "unknown"), shape)
        for header in model.headers
        for name, shape in header.shapes.items()
    ]


def _tag(model: Model, size: int) -> tuple[str, str, int, str, Details]:
    name = model.name if ":" in model.name else f"{model.name}:latest"
    # The digest must change with the weights, but hashing their contents would take minutes.
    digest = _digest(model.files, model.size, _modified(model))
    return name, name, size, digest, _details(model)


def _details(model: Model) -> Details:
    header = model.header
    family = header.architecture
    count = model.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
    return Details(
        family, [family], size, header.quantisation, header.number("context_length"), header.width
    )


def _capabilities(model: Model) -> list[str]:
    names = [name for name in model.capabilities if name != "chat"]
    if "completion" in names and model.header.fills_middle:
        names.append("insert")
    if "completion" in names and model.thinks:
        names.append("thinking")
    return names


def _modified(model: Model) -> datetime:
    return datetime.fromtimestamp(model.files[0].stat().st_mtime, UTC)


def _digest(*identity: object) -> str:
    return hashlib.sha256(ascii(identity).encode()).hexdigest()
