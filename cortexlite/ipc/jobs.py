"""The jobs that the server sends to a worker. Nothing here belongs to an API dialect."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, ValidationError, convert, field, structs

from cortexlite.ipc import limits
from cortexlite.ipc.loading import Companion, MediaKind

UNLIMITED = 2**31  # a `max_tokens` with no limit. None would let the catalog set one.

Penalty = Annotated[float, Meta(ge=-100, le=100)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Window = Annotated[int, Meta(ge=-1)]  # of the latest tokens. -1 is all of them.
Stop = Annotated[str, Meta(max_length=limits.STOP_CHARS)]
StopList = Annotated[list[Stop], Meta(max_length=limits.STOPS)]


class Sampling(Struct, kw_only=True):
    """Settings that a request, a catalog entry or a GGUF file may each leave unset.

    The ranges are what the sampler takes. A dialect may have narrower ones.
    """

    temperature: Annotated[float, Meta(ge=0, le=1000)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Fraction | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repeat_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    repeat_last_n: Window | None = None
    typical_p: Fraction | None = None
    top_n_sigma: float | None = None
    mirostat: Literal[0, 1, 2] | bool | None = None
    mirostat_tau: Annotated[float, Meta(ge=0, le=100)] | None = None
    mirostat_eta: Annotated[float, Meta(ge=0, le=100)] | None = None
    xtc_probability: Fraction | None = None
    xtc_threshold: Fraction | None = None
    dry_multiplier: Annotated[float, Meta(ge=0, le=1000)] | None = None
    dry_base: Annotated[float, Meta(ge=0, le=100)] | None = None
    dry_allowed_length: Annotated[int, Meta(ge=0)] | None = None
    dry_penalty_last_n: Window | None = None
    dry_sequence_breakers: StopList | Stop | None = None  # some clients send the list as JSON text

    @staticmethod
    def valid_part(settings: dict[str, Any]) -> "Sampling":
        """Another program's settings, without any value that a request could not set."""
        found = Sampling()
        for name, value in settings.items():
            with suppress(ValidationError):
                found = convert({name: value}, Sampling).over(found)
        return found

    @property
    def given(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        return {name: value for name, value in own.items() if value is not None}

    def over(self, defaults: "Sampling") -> "Sampling":
        """These settings, with the unset ones taken from `defaults`."""
        return structs.replace(defaults, **self.given)


class ToolCall(Struct):
    id: str
    name: str
    arguments: str


class Media(Struct):
    """An image or an audio clip."""

    source: str  # as the client sent it, which may be neither
    where: str  # the request's name for it, for errors
    at: int = 0  # characters of its message's content that come before it
    kind: MediaKind = "image"

    @property
    def noun(self) -> str:
        return "an image" if self.kind == "image" else "audio"


class Message(Struct):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = []
    call_id: str = ""
    name: str = ""
    media: list[Media] = []


class Constraint(Struct):
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str  # the request's name for it, for errors


class Tool(Struct):
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool = False  # refuse the request if a keyword of its schema cannot be enforced
    grammar: Constraint | None = None  # for the text of its one parameter, `input`


class Chat(Struct):
    messages: list[Message]
    tools: list[Tool] = []
    callable: list[str] = []  # the tools that this reply may call
    must_call: bool = False
    parallel_calls: bool = True
    ending: Literal["new_turn", "continue", "none"] = "new_turn"
    effort: str | None = None
    variables: dict[str, Any] = {}
    truncate: bool | None = None  # drop the oldest turns if the prompt is too long
    keep_systems: bool = False  # truncation keeps every system message, not just the opening ones

    @property
    def media(self) -> list[Media]:
        return [one for message in self.messages for one in message.media]


class ModelSettings(Struct, kw_only=True):
    """The catalog's settings for one model name. Several names can share a worker."""

    template: str | None = None
    system: str | None = None
    stops: list[str] = []
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    truncate: bool = False
    variables: dict[str, Any] = {}
    adapter: Companion | None = None
    scale: float = 1.0
    # The pool sets this if it could load the model with more context, up to so many tokens. A
    # prompt that needs more is then refused, never truncated, and the pool sends it again.
    longest_context: int | None = None


class Generate(Struct, tag=True, kw_only=True):
    prompts: list[str | list[int] | Chat]
    sampling: Sampling
    defaults: Sampling = field(default_factory=Sampling)  # the dialect's; the model's override them
    choices: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    seed: int | None = None
    stops: list[str] = []
    stop_tokens: list[int] = []
    keep_stop: bool = False
    min_indent: int = 0  # stop at a line that is indented less
    line_seconds: float | None = None  # stop at the first line's end after this long
    logit_bias: dict[int, float] = {}
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to list
    prompt_logprobs: int | None = None  # the same, for `PromptScores`
    token_ids: bool = False  # deltas list their tokens, even without `logprobs`
    temperature_last: bool = False  # top-p and min-p cut before it, as in llama.cpp
    echo: bool = False
    suffix: str | None = None
    files: list[tuple[str, str]] | None = None  # names and texts, around a middle to fill in
    prediction: str = ""
    earlier: list[int] | None = None  # Ollama's `context`. If given, `Finished.ids` is filled.
    cut_after: int | None = None  # cut an overlong prompt after this many tokens. None refuses it.
    constraint: Constraint | None = None
    param: str = "prompt"  # the request's name for the prompts, for errors

    def may_be_cut(self, settings: ModelSettings) -> bool:
        """Whether a prompt that is too long would lose a part, and not be refused."""
        first = self.prompts[0]
        if self.cut_after is not None or not isinstance(first, Chat):
            return self.cut_after is not None
        return settings.truncate if first.truncate is None else first.truncate

    @property
    def has_grammar(self) -> bool:
        first = self.prompts[0]
        return bool(self.constraint or (isinstance(first, Chat) and first.callable))


class Embed(Struct, tag=True):
    inputs: list[str | list[int]]
    dimensions: int | None = None
    truncate: bool = False
    norm: int = 2  # llama.cpp's numbering: -1 is none, 0 fills 16 bits, and any other is a p-norm


class Rerank(Struct, tag=True):
    query: str
    documents: list[str]
    truncate: bool = False
    document_tokens: int | None = None


class Tokenize(Struct, tag=True):
    prompt: str | Chat
    add_special: bool = True
    pieces: bool = False
    parse_special: bool = True


class Render(Struct, tag=True):
    prompt: Chat


class Detokenize(Struct, tag=True):
    tokens: list[int]


class Cancel(Struct, tag=True):
    """Ends the job that has this order's id."""


Job = Generate | Embed | Rerank | Tokenize | Render | Detokenize


class Order(Struct, array_like=True):
    id: int
    job: Job | Cancel
    settings: ModelSettings = field(default_factory=ModelSettings)
