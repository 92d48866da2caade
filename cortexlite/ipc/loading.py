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


class CachePolicy(Struct):
    """What a model's kind of memory (attention, sliding window or recurrent) allows its cache."""

    slots: int  # sequences that it can hold
    recurrent: bool = False  # a slot's state sums up all its tokens, so none can be removed
    window: int = 0  # how many tokens a sliding window spans
    own_windows: bool = False  # a fork copies its window, since llama.cpp never frees shared ones
    state_bytes: int = 0  # of one slot's state or window

    @property
    def needs_checkpoints(self) -> bool:
        """Whether going back to an earlier token may need the state that was saved there."""
        return self.recurrent or self.window > 0


class Profile(CachePolicy, tag=True, kw_only=True):
    """What a model costs and where it goes. The pool, `show` and the scheduler all go by it."""

    max_length: int  # of one sequence
    cells: int  # in the KV cache, which all sequences share
    gpu_layers: int
    cpu_experts: list[int]  # offloaded layers whose experts stay in host memory
    memory: int  # bytes on all devices
    gpu_memory: int
    budget: int  # for all models
    reason: str


class LoadOptions(Struct):
    """What the flags say of every load. None leaves a setting to the catalog, or to the fit."""

    threads: int
    context: int | None = None
    gpu_layers: int | None = None
    kv_type: KVType | None = None
    speculate: bool = True
    kernels: Kernels = "auto"
    cells: int = 0  # at least this many in the KV cache
    cache_memory: int | None = None  # bytes for the checkpoint store
    cache_dir: str | None = None
    cache_dir_size: int = 0


class Load(LoadOptions, tag=True, kw_only=True):
    """The options, settled for one model.

    It is sent twice. Without a `profile` the worker measures the model, and with one it loads it.
    """

    path: str
    task: Task
    context: int
    kv_type: KVType = "f16"
    cache_memory: int = 0
    name: str = ""
    profile: Profile | None = None
    fixed_context: bool = False  # the user set the context, so it may not shrink to fit
    budget: int = 0
    budget_adds_gpus: bool = False
    weights: dict[int, int] = {}  # how many have each ggml type
    sizes: Sizes = field(default_factory=Sizes)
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
