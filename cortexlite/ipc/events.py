"""The events that a worker sends back for a job. Nothing here belongs to an API dialect."""

from typing import Literal

from msgspec import Struct

from cortexlite.ipc.errors import KINDS, CortexliteError, PromptTooLong

WARNING = "cortexlite warns: "  # starts a line of the worker's stderr that the server should log

Part = Literal["content", "reasoning", "call", "arguments"]
FinishReason = Literal["stop", "length", "tool_calls"]


class Candidate(Struct, array_like=True, gc=False):
    piece: bytes
    logprob: float
    token: int


class TokenLogprob(Struct, array_like=True, gc=False):
    piece: bytes
    logprob: float | None  # None for a prompt's first token, or if only ids were asked for
    top: list[Candidate]
    offset: int  # in characters, from the start of the prompt
    token: int


class Accepted(Struct, tag=True):
    prompt_tokens: int
    warnings: list[str] = []  # for the log


class Failed(Struct, tag=True):
    kind: str
    message: str
    param: str | None = None
    code: str | None = None
    needed_context: int = 0

    @classmethod
    def of(cls, error: CortexliteError) -> "Failed":
        needed = error.needed_context if isinstance(error, PromptTooLong) else 0
        return cls(type(error).__name__, error.message, error.param, error.code, needed)

    def error(self) -> CortexliteError:
        error = KINDS[self.kind](self.message, self.param, self.code)
        if isinstance(error, PromptTooLong):
            error.needed_context = self.needed_context
        return error


class Echo(Struct, tag=True):
    """A prompt's own text. It comes before any delta of that prompt's choices."""

    prompt: int
    text: str
    logprobs: list[TokenLogprob] = []


class RankedToken(Struct, array_like=True, gc=False):
    token: int
    piece: bytes
    logprob: float
    rank: int


class PromptScores(Struct, tag=True):
    """For each token of a prompt after the first: that token, and then the likeliest ones."""

    prompt: int
    positions: list[list[RankedToken]]


class Started(Struct, tag=True):
    """The first choice's prompt is decoded."""

    cached_tokens: int


class Delta(Struct, tag=True):
    """A piece of one choice. A `call` part opens a tool call, and its text is the tool's name."""

    choice: int
    part: Part
    text: str
    logprobs: list[TokenLogprob] = []


class Finished(Struct, tag=True):
    choice: int
    reason: FinishReason
    tokens: int
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    logprob: float = 0.0  # of all its tokens together, if the job asked for log-probabilities
    stop: str | None = None  # the stop string that ended it
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    ids: list[int] | None = None
    prompt_tokens: int = 0


class Vector(Struct, tag=True):
    index: int
    data: bytes  # little-endian float32


class Score(Struct, tag=True):
    index: int
    logit: float


class Tokens(Struct, tag=True):
    ids: list[int]
    pieces: list[bytes] | None = None


class Text(Struct, tag=True):
    text: str


class Done(Struct, tag=True):
    """The last event of a job that succeeded."""


# A job's first event is Accepted or Failed, and its last is Done or Failed.
_Generated = Echo | PromptScores | Started | Delta | Finished
Event = Accepted | Failed | _Generated | Vector | Score | Tokens | Text | Done


class Stats(Struct, array_like=True):
    running: int = 0
    waiting: int = 0
    cells_used: int = 0
    drafted: int = 0
    drafts_accepted: int = 0


class Frame(Struct, array_like=True):
    """The events of one step or a few, each beside its job's id."""

    events: list[tuple[int, Event]]
    stats: Stats | None = None
