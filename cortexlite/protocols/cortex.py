"""Listing and managing models: OpenAI's model object, and cortex.cpp's routes."""

from typing import Annotated

from msgspec import Meta, Struct

from cortexlite.ipc.devices import CardUse
from cortexlite.models.catalog import Purpose
from cortexlite.models.progress import Progress
from cortexlite.protocols.decoding import Unsupported, refuse_unsupported


class Loaded(Struct):
    device: str
    memory: int  # estimated, in bytes
    requests: int
    pid: int
    unloads_in: float | None  # seconds, if the model stays idle. None means never.
    model: str  # the model that owns the worker. For an adapter, that is its base model.
    cards: list[CardUse]
    why: str | None  # it is not all on a GPU, or its context shrank


class ModelCard(Struct):
    id: str
    created: int
    context_length: int
    capabilities: list[str]
    size: int
    loaded: bool
    worker: Loaded | None
    dimensions: int | None  # of an embedder's vectors
    files_digest: str
    digest: str  # of its files and its settings
    truncate: bool = False  # the catalog lets it drop the oldest turns of a long chat
    object: str = "model"
    owned_by: str = "cortexlite"


class ModelList(Struct):
    data: list[ModelCard]
    object: str = "list"


class ModelRequest(Struct):
    model: str


class PullRequest(ModelRequest):
    stream: bool | None = None
    background: bool | None = None


class PullableModel(Struct):
    id: str
    description: str
    download_size: int | None  # roughly, in bytes


class PullState(Struct):
    id: str  # the name that the client asked for
    progress: Progress | None = None
    planned: Progress | None = None
    model: str | None = None  # the model's name, once it is installed
    error: str | None = None
    bytes_per_second: int | None = None  # of the download, once it has been measured


class ModelProblem(Struct):
    name: str  # of a catalog entry, a model or a file
    problem: str  # the cause and the fix


class LibraryState(Struct):
    home: str  # a digest of the home path, so the CLI can tell if it shares the server's library
    catalog: list[PullableModel]  # only the models that are not served yet
    catalog_problem: str | None
    pulls: list[PullState]
    problems: list[ModelProblem]


class HubRepo(Struct):
    id: str
    downloads: int  # in the last 30 days
    likes: int
    gated: bool


class HubRepos(Struct):
    data: list[HubRepo]


class HubQuantisation(Struct):
    id: str  # what a pull takes
    size: int  # in bytes, with its projector
    default: bool
    fits: str  # GPU, GPU and CPU, CPU or no


class HubContents(Struct):
    repo: str
    quantisations: list[HubQuantisation]
    checkpoint_size: int  # of its safetensors, if it has no GGUF file


class Advice(Struct):
    fits: dict[str, str]  # by catalog name
    suggested: dict[Purpose, str]


class StartRequest(ModelRequest):
    ctx_len: Annotated[int, Meta(ge=2)] | None = None
    ngl: Annotated[int, Meta(ge=-1)] | None = None
    model_path: Unsupported = None
    llama_model_path: Unsupported = None
    mmproj: Unsupported = None
    prompt_template: Unsupported = None

    def check(self) -> None:
        refuse_unsupported(
            self, {"model_path": [], "llama_model_path": [], "mmproj": [], "prompt_template": []}
        )


class Outcome(Struct):
    status: str
    model: str
    message: str


class StopOutcome(Outcome):
    was_loaded: bool


class DeletedModel(Struct):
    id: str
    object: str = "model"
    deleted: bool = True
    message: str = "Deleted"
