"""The requests of /api/chat, /api/generate, /api/embed and /api/embeddings."""

import math
import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import (
    UNLIMITED,
    Chat,
    Embed,
    Generate,
    Media,
    Message,
    Sampling,
    Stop,
    StopList,
    Tool,
)
from cortexlite.protocols.chat_checks import (
    Schema,
    ToolUse,
    build_message,
    continue_last_reply,
    history_call,
    make_chat,
    schema_constraint,
)
from cortexlite.protocols.decoding import Unsupported, refuse_unsupported
from cortexlite.protocols.ollama.tools import OllamaTool, ToolNames, offered_tools
from cortexlite.protocols.spelling import AnyCase

_DEFAULTS = Sampling(temperature=0.8, top_k=40, top_p=0.9)
_UNIT_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "µs": 1e-6,
    "μs": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "m": 60,
    "h": 3600,
}
_DURATION_PART = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNIT_SECONDS)}|$)"
_ROLES = {
    "system": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "developer": "system",
}
_EFFORTS = {True: "medium", False: "none"}
_NUM_KEEP = 4  # Ollama's default
_IMAGE_MARK = "[img]"


class Options(Sampling, kw_only=True):
    """Ollama takes any number for an integer, and moves one that is out of range into it."""

    temperature: Annotated[float, Meta(le=1000)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    top_k: int | float | None = None  # type: ignore[assignment]
    repeat_last_n: int | float | None = None  # type: ignore[assignment]
    repeat_penalty: Annotated[float, Meta(le=100)] | None = None
    seed: int | float | None = None
    num_predict: int | float | None = None
    num_ctx: int | float | None = None
    num_keep: int | float | None = None
    stop: Stop | StopList | None = None

    def to_sampling(self) -> Sampling:
        given = self.given
        for name in given.keys() & {"top_p", "min_p", "typical_p"}:
            given[name] = min(max(given[name], 0), 1)
        for name in given.keys() & {"top_k", "repeat_last_n"}:
            given[name] = max(int(given[name]), -1)
        if self.temperature is not None:
            given["temperature"] = max(self.temperature, 0)
        if self.repeat_penalty is not None:  # some clients send 0 to turn it off
            given["repeat_penalty"] = (
                max(self.repeat_penalty, 0.01) if self.repeat_penalty > 0 else 1
            )
        return Sampling(**given)

    @property
    def kept_tokens(self) -> int:
        """How many tokens stay at the start of a prompt that is cut."""
        if self.num_keep is None:
            return _NUM_KEEP
        return UNLIMITED if self.num_keep < 0 else int(self.num_keep)


class ModelUse(AnyCase, kw_only=True):
    model: str
    keep_alive: float | Annotated[str, Meta(max_length=64)] | None = None

    @property
    def idle_seconds(self) -> float | None:
        """`keep_alive` is seconds, or a duration such as "1h30m". A negative one is for ever."""
        if not isinstance(seconds := self.keep_alive, str):
            return seconds if seconds is None or seconds >= 0 else math.inf
        if not re.fullmatch(f"[+-]?(?:{_DURATION_PART})+", seconds):
            raise InvalidInput(
                f"'keep_alive' is {seconds!r}. Give a time such as '10m'.", "keep_alive"
            )
        total = sum(
            float(n) * _UNIT_SECONDS[unit or "s"] for n, unit in re.findall(_DURATION_PART, seconds)
        )
        return math.inf if total and seconds.startswith("-") else total


class Generation(ModelUse, kw_only=True):
    stream: bool | None = None
    options: Options | None = None
    format: Literal["json", ""] | Schema | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)] | None = None
    truncate: bool | None = None
    _debug_render_only: Unsupported = None

    @property
    def num_ctx(self) -> int:
        return int((self.options or Options()).num_ctx or 0)

    def _chat(
        self, messages: list[Message], tools: list[Tool], truncate: bool | None = None
    ) -> Chat:
        effort = _EFFORTS[self.think] if isinstance(self.think, bool) else self.think
        return make_chat(
            messages, tools, ToolUse(), effort=effort, truncate=truncate, keep_systems=True
        )

    def _job(self, prompt: str | Chat, **fields: Any) -> Generate:
        refuse_unsupported(self, {"_debug_render_only": [False]})
        options = self.options or Options()
        schema = {"type": "object"} if self.format == "json" else self.format
        limit = int(options.num_predict or 0)
        return Generate(
            prompts=[prompt],
            sampling=options.to_sampling(),
            defaults=_DEFAULTS,
            seed=None if options.seed is None or options.seed == -1 else int(options.seed),
            max_tokens=UNLIMITED if limit < 0 else (limit or None),
            stops=[options.stop] if isinstance(options.stop, str) else options.stop or [],
            constraint=schema_constraint(schema, "format") if isinstance(schema, dict) else None,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            cut_after=options.kept_tokens if self.truncate else None,
            **fields,
        )


class OllamaTurn(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[OllamaTool] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def to_message(self, names: ToolNames, where: str) -> Message:
        if (role := _ROLES.get(self.role.lower())) is None:
            raise InvalidInput(
                f"'{where}.role' is not one of {', '.join(_ROLES)}.", f"{where}.role"
            )
        calls = [
            history_call(call.id, names.shown(call.function.name), call.function.arguments)
            for call in self.tool_calls or []
            if call.function and role == "assistant"
        ]
        return structs.replace(
            _with_images(role, self.content, self.images, f"{where}.images"),
            calls=calls,
            reasoning=self.thinking or "",
            call_id=self.tool_call_id or "",
            name=names.shown(self.tool_name),
        )


class OllamaChatRequest(Generation, kw_only=True):
    messages: Annotated[list[OllamaTurn], Meta(max_length=limits.MESSAGES)] | None = None
    tools: Annotated[list[OllamaTool], Meta(max_length=limits.TOOLS)] | None = None

    def to_job(self, names: ToolNames, context: int, catalog_truncate: bool | None) -> Generate:
        turns = enumerate(self.messages or [])
        messages = [turn.to_message(names, f"messages[{index}]") for index, turn in turns]
        tools = offered_tools(self.tools or [], names)
        truncate = self.truncate
        if truncate is None:
            # A client whose `num_ctx` exceeds the real context gets an error, not a silent loss.
            truncate = catalog_truncate is not False and self.num_ctx <= context
        return self._job(
            continue_last_reply(self._chat(messages, tools, truncate)), param="messages"
        )


class GenerateRequest(Generation, kw_only=True):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    raw: bool | None = None
    context: list[int] | None = None
    template: Unsupported = None
    images: list[str] | None = None

    def to_job(self, *, has_template: bool) -> Generate:
        bare = self.template in ("{{ .Prompt }}", "{{.Prompt}}")  # no chat formatting
        refuse_unsupported(self, {"template": [self.template if bare else ""]})
        prompt = self.prompt or ""
        if self.raw and (self.system or self.context):
            raise InvalidInput("'raw' cannot be used with 'system' or 'context'.", "raw")
        if self.images and (self.suffix or self.raw or self.context or bare or not has_template):
            raise InvalidInput(
                "'images' needs the model's chat template, so it cannot be used with 'raw', "
                "'suffix' or 'context'.",
                "images",
            )
        if self.suffix or self.raw:
            return self._job(prompt, suffix=self.suffix or None, earlier=self.context or None)
        if bare or not has_template:
            return self._job(prompt, earlier=self.context or [])
        opening = [Message("system", self.system)] if self.system else []
        chat = self._chat([*opening, _with_images("user", prompt, self.images, "images")], [])
        # Token ids cannot stand for an image, so such a reply has no `context`.
        return self._job(chat, earlier=None if self.images else (self.context or []))


class EmbedRequest(ModelUse, kw_only=True):
    input: str | Annotated[list[str], Meta(max_length=limits.INPUTS)] | None = None
    truncate: bool | None = None
    dimensions: int | None = None

    def to_job(self, width: int | None) -> Embed:
        """`dimensions` can only shorten the model's vectors, whose length is `width`."""
        texts = [self.input] if isinstance(self.input, str) else self.input or []
        dimensions = self.dimensions if 0 < (self.dimensions or 0) < (width or UNLIMITED) else None
        return Embed(list(texts), dimensions, self.truncate is not False)


class OldEmbedRequest(ModelUse, kw_only=True):
    prompt: str | None = None


def _with_images(role: str, text: str | None, images: list[str] | None, where: str) -> Message:
    """Each `[img]` in the text stands for the next image. The other images come before the text."""
    pictures = [Media(data, f"{where}[{n}]") for n, data in enumerate(images or [])]
    first, *rest = (text or "").split(_IMAGE_MARK, len(pictures))
    parts: list[str | Media] = [*pictures[len(rest) :], first]
    for picture, after in zip(pictures, rest, strict=False):
        parts += [picture, after]
    return build_message(role, parts)
