"""Listing, describing and pulling models, in Ollama's shapes."""

import hashlib
import json
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec import Struct

from cortexlite.ipc.errors import InvalidInput
from cortexlite.models.model import Model
from cortexlite.models.progress import Progress
from cortexlite.protocols.ollama.failures import line

VERSION = "0.24.0"
"""The Ollama release whose API this server follows. Clients choose features by version."""

_MAX_EXPIRY_SECONDS = 200 * 365 * 86400  # reported for a model that never unloads


class NamedModel(Struct):
    model: str | None = None
    name: str | None = None  # the older spelling of `model`

    @property
    def wanted(self) -> str:
        if not (name := self.model or self.name):
            raise InvalidInput("'model' is missing.", "model")
        return name


class OllamaPullRequest(NamedModel):
    stream: bool | None = None


class Details(Struct):
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str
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


class ShowResponse(Struct):
    details: Details
    model_info: dict[str, Any]
    capabilities: list[str]
    modified_at: datetime
    parameters: str
    template: str
    system: str
    license: str
    modelfile: str = ""


def installed(model: Model) -> InstalledTag:
    return InstalledTag(*_tag(model, model.size), _modified(model), _capabilities(model))


def running(model: Model, memory: int, on_gpu: int, context: int, seconds: float) -> RunningTag:
    expires = datetime.now(UTC) + timedelta(seconds=min(seconds, _MAX_EXPIRY_SECONDS))
    return RunningTag(*_tag(model, memory), expires, on_gpu, context)


def show_response(model: Model, context: int) -> ShowResponse:
    metadata = {
        key: value for key, value in model.header.metadata.items() if "chat_template" not in key
    }
    settings = [("num_ctx", context), *model.sampling.given.items()]
    settings += [("stop", stop) for stop in model.entry.stops]
    return ShowResponse(
        _details(model),
        metadata | {"general.parameter_count": model.parameters},
        _capabilities(model),
        _modified(model),
        "\n".join(f"{name:<30} {json.dumps(value)}" for name, value in settings),
        model.template,
        model.entry.system or "",
        str(metadata.get("general.license", "")),
    )


def progress_line(progress: Progress) -> bytes:
    if progress.status == "planned":
        return line({"status": "pulling manifest"})
    step = f"{progress.status.replace('downloading', 'pulling')} {progress.file}"
    digest = "sha256:" + _digest(step, progress.total)  # clients draw one bar per digest
    return line(
        {"status": step, "digest": digest, "total": progress.total, "completed": progress.completed}
    )


def _tag(model: Model, size: int) -> tuple[str, str, int, str, Details]:
    name = model.name if ":" in model.name else f"{model.name}:latest"
    # The digest must change with the weights, but hashing their contents would take minutes.
    digest = _digest(model.files, model.size, _modified(model))
    return name, name, size, digest, _details(model)


def _details(model: Model) -> Details:
    family = model.header.architecture
    count = model.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
    return Details(family, [family], size, model.header.quantisation)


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
