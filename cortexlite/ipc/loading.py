"""The messages that load a model, which pass before any job."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from cortexlite.ipc.devices import CardUse, Device, Neighbours, Placement
from cortexlite.ipc.events import Failed

Task = Literal["generation", "embedding", "rerank"]
MediaKind = Literal["image", "audio"]
KVType = Literal["f16", "q8_0", "q4_0"]
Kernels = Literal["auto", "llama", "avx2", "avxvnni", "avx512bw", "avx512", "dotprod", "i8mm"]

_CLEARLY = 1.1  # a near tie goes to our kernels, which keep a seed's result under load


class Layer(Struct):
    """Bytes of one layer's weights, with the tensors that may stay in host memory, by name."""

    size: int = 0
    experts: dict[str, int] = {}
    feed_forward: dict[str, int] = {}


class HeadSizes(Struct):
    """Bytes of a multi-token-prediction head. Its blocks count as the model's last layers."""

    blocks: list[Layer]
    tables: int = 0  # of the first block: its own token embeddings and output, if it has those


class Sizes(Struct):
    """Bytes of weights."""

    total: int = 0
    layers: list[Layer] = []
    output: int = 0
    tied: bool = False  # the output is the token embeddings, of which a card gets a copy
    head: HeadSizes | None = None  # `layers` leaves its blocks empty, since they may not be loaded

    @property
    def experts(self) -> int:
        return sum(sum(layer.experts.values()) for layer in self.layers)


class Companion(Struct, frozen=True):
    """A projector, a draft model or an adapter."""

    path: str
    size: int
    identity: str  # changes whenever its files do


class LongRope(Struct):
    """A LongRoPE model rotates its keys in one way for short contexts, and another for long."""

    short_context: int  # the longest that counts as short
    key: str  # of that number in the model's metadata


class Speeds(Struct):
    """Multiply-adds in a second."""

    prefill: Annotated[float, Meta(gt=0)]
    decode: Annotated[float, Meta(gt=0)]

    def seconds(self, task: Task) -> float:
        """For one weight, in a request that generates a token for each four of its prompt."""
        return 4 / self.prefill + (1 / self.decode if task == "generation" else 0)


class Race(Struct):
    """Our CPU products against llama.cpp's, on one machine and for one type of weights."""

    machine: str
    kind: str
    threads: int
    layout: str | None  # that llama.cpp repacks such weights into, if it does
    ours: Speeds
    theirs: Speeds

    @property
    def key(self) -> tuple[str, str, int]:
        """What the result holds for."""
        return self.machine, self.kind, self.threads

    def lost(self, task: Task) -> bool:
        return self.theirs.seconds(task) * _CLEARLY < self.ours.seconds(task)


class CachePolicy(Struct):
    """What a model's kind of memory (attention, sliding window or recurrent) allows its cache."""

    slots: int  # sequences that it can hold
    recurrent: bool = False  # a slot's state sums up all its tokens, so none can be removed
    window: int = 0  # how many tokens a sliding window spans
    own_windows: bool = False  # a fork copies its window, since llama.cpp never frees shared ones
    state_bytes: int = 0  # of one slot's state or window
    undo_on_card: bool = False  # the cards have room for a copy of each slot's recurrent state
    checkpoint_rows: int = 1  # a checkpoint that only might be needed falls on a multiple of these

    @property
    def needs_checkpoints(self) -> bool:
        """Whether going back to an earlier token may need the state that was saved there."""
        return self.recurrent or self.window > 0


class Profile(CachePolicy, tag=True, kw_only=True):
    """What a model costs and where it goes. The pool, `show` and the scheduler all go by it."""

    max_length: int  # of one sequence
    cells: int  # in the KV cache, which all sequences share
    placement: Placement
    cards: list[CardUse]
    micro_batch: int  # rows
    outputs: int  # rows of logits in one batch
    force_flash_attention: bool
    streams_weights: bool  # some are in host memory, and each large batch uploads them
    memory: int  # bytes on all devices
    charged: int  # the part of those that counts against the budget
    usable: list[str]  # the cards that it may take
    whole_bytes: int  # bytes of cards that would hold all of it, with the shortest context
    where: str
    reason: str
    surprising: bool  # it lies where a user would not expect, or its context shrank
    seed_caveat: str | None = None  # why a seed needs an otherwise idle server, if it does
    race: Race | None = None  # that decided whose products run
    llama_products: bool = False  # llama.cpp's were faster, so it gets those of the race's type
    head: bool = False  # it drafts with its own multi-token-prediction head
    why_no_head: str | None = None  # if its file has one that it might have used

    @property
    def why(self) -> str | None:
        """The reason, if a user would wonder."""
        return self.reason if self.surprising else None

    @property
    def lost_race(self) -> Race | None:
        return self.race if self.llama_products else None

    @property
    def gpu_memory(self) -> int:
        return sum(card.memory for card in self.cards)


class Prices(Struct):
    """Seconds that a model's steps took on its cards."""

    one_row: Annotated[float, Meta(gt=0)]
    two_rows: float
    eight_rows: float
    prefill_token: Annotated[float, Meta(gt=0)]
    checkpoint: float  # to copy a recurrent state to host memory
    undo: float  # to copy it for a draft, which may be on the card
    draft: float  # one row of the draft model or the head


class LoadOptions(Struct):
    """What the flags say of every load. None leaves a setting to the catalog, or to the fit."""

    threads: int
    context: int | None = None
    gpu_layers: int | None = None
    devices: list[str] | None = None  # empty for the CPU alone
    tensor_split: list[float] | None = None
    cpu_experts: int | Literal["all"] | None = None  # of how many layers
    slots: int | None = None
    lenders: list[str] = []
    kv_type: KVType | None = None
    speculate: bool = True
    kernels: Kernels = "auto"
    cells: int = 0  # at least this many in the KV cache
    cache_memory: int | None = None  # bytes for the checkpoint store
    cache_dir: str | None = None
    cache_dir_size: int = 0


class Load(LoadOptions, tag=True, kw_only=True):
    """The options, settled for one model.

    Without a `profile` the worker measures the model, as often as asked. With one it loads it.
    """

    path: str
    task: Task
    context: int
    kv_type: KVType = "f16"
    cache_memory: int = 0
    name: str = ""
    profile: Profile | None = None
    fixed_context: bool = False  # the user set the context, so it may not shrink to fit
    least_context: int = 0  # a request needed this much, so it shrinks no further
    budget: int = 0
    budget_adds_gpus: bool = False  # if so, a card's own memory does not count against it
    neighbours: Neighbours = field(default_factory=Neighbours)
    most_on_cards: int | None = None  # bytes, after a load that ran out of memory
    prices: Prices | None = None  # from an earlier load in the same place
    races: list[Race] = []  # from earlier loads
    race_lock: str | None = None  # a file, by which models that load together race in turn
    weights: dict[int, int] = {}  # how many have each ggml type
    sizes: Sizes = field(default_factory=Sizes)
    identity: str = ""  # changes whenever the model's files do
    long_rope: LongRope | None = None
    projector: Companion | None = None
    media: list[MediaKind] = []  # that the projector takes
    needs_projector: bool = False  # the catalog names one, so a bad one fails the load
    why_no_projector: str = ""
    draft: Companion | None = None


class Probe(Struct, tag=True):
    """In place of `Load`: report the build and its devices, and exit."""

    kernels: Kernels = "auto"
    lenders: list[str] = []
    races: list[Race] = []


class Lend(Struct, tag=True):
    """In place of `Load`: answer with a `Build`, and serve these devices on a loopback port."""

    port: int
    devices: list[str] | None
    threads: int


class Quantise(Struct, tag=True):
    """In place of `Load`: write a file's weights in another type, report, and exit."""

    source: str
    target: str
    kind: str


class Quantising(Struct, tag=True):
    tensors_done: int
    tensors: int


class Build(Struct, tag=True):
    features: str
    gpus: list[Device]
    unused_cards: list[str]  # for each that the build cannot use, a sentence on how it could
    kernels: str
    fallback: str | None  # why our kernels do not run, when nobody turned them off
    races: list[Race] = []  # those of the probe's that hold for this machine
    usable: list[str] = []  # the GPUs that a model takes, unless it is told which


class Ready(Struct, tag=True):
    device: str
    why: str | None
    context: int
    tokenizer: dict[str, str | None]
    kernels: str
    fallback: str | None
    slots: int
    prices: Prices | None
    why_no_head: str | None = None


Opening = Load | Probe | Lend | Quantise
Greeting = Profile | Ready | Build | Quantising | Failed
