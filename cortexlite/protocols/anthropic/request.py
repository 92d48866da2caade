"""POST /v1/messages: the request, and the job that it asks for."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from cortexlite.ipc import limits
from cortexlite.ipc.jobs import Chat, Fraction, Generate, Sampling, StopList
from cortexlite.protocols.anthropic.blocks import Block, Conversation, Effort, Turn
from cortexlite.protocols.anthropic.context_edits import ContextManagement, Edit
from cortexlite.protocols.anthropic.tools import Toolbox, ToolDefinition, ToolSelection
from cortexlite.protocols.chat_checks import (
    Schema,
    continue_last_reply,
    make_chat,
    schema_constraint,
)
from cortexlite.protocols.decoding import Unsupported, refuse_unsupported

_UNSUPPORTED: dict[str, Any] = {
    "compaction": [],
    "resumption": [{"type": "disabled"}],
    "thread": [],
}


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]  # the last two are off
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class SchemaFormat(Struct):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(Struct):
    effort: Effort | None = None
    format: SchemaFormat | None = None


class CountRequest(Struct, kw_only=True):
    model: str
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=limits.MESSAGES)]
    system: str | list[Block] | None = None
    tools: Annotated[list[ToolDefinition], Meta(max_length=limits.DEFINED_TOOLS)] | None = None
    tool_choice: ToolSelection | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: SchemaFormat | None = None
    context_management: ContextManagement | None = None

    @property
    def edits(self) -> list[Edit]:
        return (self.context_management or ContextManagement()).edits or []

    def to_chat(self) -> Chat:
        toolbox = Toolbox(self.tools or [])
        messages = Conversation(self.system, self.messages, toolbox).messages
        tools, use = toolbox.choose(self.tool_choice or ToolSelection("auto"))
        return continue_last_reply(make_chat(messages, tools, use, effort=self._effort()))

    def _effort(self) -> str:
        """A system turn's effort replaces the request's, and an earlier turn's."""
        if not self.thinking or self.thinking.type not in ("enabled", "adaptive"):
            return "none"
        configs = [self.output_config, *(turn.output_config for turn in self.messages)]
        return next((c.effort for c in reversed(configs) if c and c.effort), "medium")


class MessagesRequest(CountRequest, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=0)]
    stream: bool | None = None
    stop_sequences: StopList | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None

    compaction: Unsupported = None
    resumption: Unsupported = None
    thread: Unsupported = None

    @property
    def shows_thinking(self) -> bool:
        return not self.thinking or self.thinking.display in (None, "summarized")

    def to_job(self, chat: Chat) -> Generate:
        refuse_unsupported(self, _UNSUPPORTED)
        constraint = None
        if self.output_config and self.output_config.format:
            constraint = schema_constraint(self.output_config.format.schema, "output_config.format")
        elif self.output_format:
            constraint = schema_constraint(self.output_format.schema, "output_format")
        return Generate(
            prompts=[chat],
            sampling=Sampling(temperature=self.temperature, top_p=self.top_p, top_k=self.top_k),
            max_tokens=self.max_tokens,
            stops=self.stop_sequences or [],
            constraint=constraint,
            param="messages",
        )
