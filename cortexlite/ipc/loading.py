"""The messages that load a model, which pass before any job."""

from typing import Literal

from msgspec import Struct, field

from cortexlite.ipc.events import Failed

Task = Literal["generation", "embedding", "rerank"]
KVType = Literal["f16", "q8_0", "q4_0"]
Kernels = Literal["auto", "llama", "avx2", "avxvnni", "avx512bw", "avx512"]


class Sizes(Struct):
    """Bytes of weights."""

    total: int = 0
    layers: list[int] = []
    experts: list[int] = []  # the part of each layer that is a mixture's experts
    output: int = 0


class Companion(Struct, frozen=True):
    """A projector, a draft model or an adapter."""

    path: str
    size: int
    identity: str  # changes whenever its files do


class Profile(Struct, tag=True, kw_only=True):
    """What a model costs and where it goes. The pool, `show` and the scheduler all go by it."""

    max_length: int  # of one sequence
    cells: int  # in the KV cache, which all sequences share
    slots: int  # sequences that the cache can hold
    recurrent: bool  # a slot has a state from which no token can be removed
    window: int
    own_windows: bool  # the cache has room for each slot's sliding window, and no more
    state_bytes: int  # of one slot's state or window
    gpu_layers: int
    cpu_experts: list[int]  # offloaded layers whose experts stay in host memory
    memory: int  # bytes on all devices
    gpu_memory: int
    budget: int  # for all models
    reason: str


class Load(Struct, tag=True, kw_only=True):
    """Sent twice. Without a `profile` the worker measures the model, and with one it loads it."""

    path: str
    task: Task
    context: int
    threads: int
    name: str = ""
    profile: Profile | None = None
    fixed_context: bool = False  # the user set the context, so it may not shrink to fit
    cells: int = 0  # if more than the context
    gpu_layers: int | None = None  # None: as many as fit
    budget: int = 0
    budget_adds_gpus: bool = False
    kv_type: KVType = "f16"
    speculate: bool = True
    kernels: Kernels = "auto"
    weights: dict[int, int] = {}  # how many have each ggml type
    sizes: Sizes = field(default_factory=Sizes)
    cache_memory: int = 0  # bytes for checkpoints, and for prefixes that have lost their cells
    cache_dir: str | None = None
    cache_dir_size: int = 0
    identity: str = ""  # changes whenever the model's files do
    projector: Companion | None = None
    needs_projector: bool = False  # the catalog names one, so a bad one fails the load
    why_no_vision: str = ""  # why there is no projector
    draft: Companion | None = None


class Probe(Struct, tag=True):
    """In place of `Load`: report the build and its devices, and exit."""

    kernels: Kernels = "auto"


class Device(Struct):
    name: str
    description: str
    free: int
    total: int
    own_memory: bool
    integrated: bool = False


class Build(Struct, tag=True):
    features: str
    gpus: list[Device]
    kernels: str
    fallback: str | None  # why our kernels do not run, when nobody turned them off


class Ready(Struct, tag=True):
    device: str
    context: int
    tokenizer: dict[str, str | None]
    kernels: str
    fallback: str | None
    slots: int


Greeting = Profile | Ready | Build | Failed
