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
    Image,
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
    function_tool,
    history_call,
    make_chat,
    schema_constraint,
)
from cortexlite.protocols.decoding import Unsupported, refuse_unsupported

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


class Options(Sampling, kw_only=True):
    seed: int | None = None
    num_predict: int | None = None
    num_ctx: int | None = None
    stop: Stop | StopList | None = None


class ModelUse(Struct, kw_only=True):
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

    def _chat(
        self, messages: list[Message], tools: list[Tool], truncate: bool | None = None
    ) -> Chat:
        effort = _EFFORTS[self.think] if isinstance(self.think, bool) else self.think
        return make_chat(messages, tools, ToolUse(), effort=effort, truncate=truncate)

    def _job(self, prompt: str | Chat, **fields: Any) -> Generate:
        options = self.options or Options()
        schema = {"type": "object"} if self.format == "json" else self.format
        limit = options.num_predict
        return Generate(
            prompts=[prompt],
            sampling=options.over(Sampling()),
            defaults=_DEFAULTS,
            seed=None if options.seed == -1 else options.seed,
            max_tokens=UNLIMITED if limit and limit < 0 else (limit or None),
            stops=[options.stop] if isinstance(options.stop, str) else options.stop or [],
            constraint=schema_constraint(schema, "format") if isinstance(schema, dict) else None,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            **fields,
        )


class OllamaFunction(Struct):
    name: str | None = None
    description: str | None = None
    parameters: Any = None
    arguments: Any = None


class OllamaTool(Struct):
    """A tool's definition or a call to it: Ollama gives both the same shape."""

    function: OllamaFunction | None = None
    id: str | None = None


class OllamaTurn(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[OllamaTool] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def to_message(self, where: str) -> Message:
        if (role := _ROLES.get(self.role.lower())) is None:
            raise InvalidInput(
                f"'{where}.role' is not one of {', '.join(_ROLES)}.", f"{where}.role"
            )
        calls = [
            history_call(call.id, call.function.name or "", call.function.arguments)
            for call in self.tool_calls or []
            if call.function and role == "assistant"
        ]
        return structs.replace(
            _with_images(role, self.content, self.images, f"{where}.images"),
            calls=calls,
            reasoning=self.thinking or "",
            call_id=self.tool_call_id or "",
            name=self.tool_name or "",
        )


class OllamaChatRequest(Generation, kw_only=True):
    messages: Annotated[list[OllamaTurn], Meta(max_length=limits.MESSAGES)] | None = None
    tools: Annotated[list[OllamaTool], Meta(max_length=limits.TOOLS)] | None = None
    truncate: bool | None = None

    def to_job(self, context: int, catalog_truncate: bool | None) -> Generate:
        messages = [turn.to_message(f"messages[{n}]") for n, turn in enumerate(self.messages or [])]
        tools = [
            function_tool(spec.name, spec.description, spec.parameters, f"tools[{index}]")
            for index, tool in enumerate(self.tools or [])
            if (spec := tool.function)
        ]
        # A client whose `num_ctx` exceeds the real context gets an error, not a silent truncation.
        wanted = catalog_truncate if self.truncate is None else self.truncate
        truncate = wanted is not False and ((self.options or Options()).num_ctx or 0) <= context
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
            return self._job(prompt, suffix=self.suffix or None)
        if bare or not has_template:
            return self._job(prompt, earlier=self.context or [])
        opening = [Message("system", self.system)] if self.system and not self.context else []
        chat = self._chat([*opening, _with_images("user", prompt, self.images, "images")], [])
        # Token ids cannot stand for an image, so such a reply has no `context`.
        return self._job(chat, earlier=None if self.images else (self.context or []))


class EmbedRequest(ModelUse, kw_only=True):
    input: str | Annotated[list[str], Meta(max_length=limits.INPUTS)] | None = None
    truncate: bool | None = None
    dimensions: Annotated[int, Meta(ge=0)] | None = None

    def to_job(self) -> Embed:
        texts = [self.input] if isinstance(self.input, str) else self.input or []
        return Embed(list(texts), self.dimensions or None, self.truncate is not False)


class OldEmbedRequest(ModelUse, kw_only=True):
    prompt: str | None = None


def _with_images(role: str, text: str | None, images: list[str] | None, where: str) -> Message:
    parts: list[str | Image] = [Image(data, f"{where}[{n}]") for n, data in enumerate(images or [])]
    return build_message(role, [*parts, text or ""])
