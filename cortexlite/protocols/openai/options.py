"""The request fields that completions, chat, Responses and /infill have in common."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import UNLIMITED, Constraint, Generate, Sampling, Stop, StopList
from cortexlite.protocols.chat_checks import Schema, schema_constraint
from cortexlite.protocols.decoding import Unsupported, decode, refuse_unsupported

Count = Annotated[int, Meta(ge=1, le=limits.CHOICES)]
TopCount = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
TokenCount = Annotated[int, Meta(ge=1)]
TokenLimit = Annotated[int, Meta(ge=-1, description="-1 is no limit.")]
Choices = Annotated[list[str], Meta(min_length=1)]

_UNSUPPORTED: dict[str, Any] = {
    "use_beam_search": [False],
    "truncate_prompt_tokens": [],
    "chat_template": [],
    "moderation": [],
}


def token_limit(given: int | None, param: str) -> int | None:
    if given == 0:
        raise InvalidInput(f"'{param}' is 0. Give 1 or more, or -1 for no limit.", param)
    return UNLIMITED if given == -1 else given


class StreamOptions(Struct):
    include_usage: bool | None = None


class NamedSchema(Struct):
    schema: Schema | None = None


class OutputFormat(Struct):
    """Chat nests the schema under `json_schema`. Responses has it at the top."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Schema | None = None

    def constraint(self, param: str) -> Constraint | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "json_schema" and schema is None:
            raise InvalidInput(f"'{param}' has the type json_schema, and no schema.", param)
        if self.type == "text":
            return None
        return Constraint("json", {"type": "object"} if schema is None else schema, param)


class StructuredOutputs(Struct):
    json: Schema | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    structural_tag: Unsupported = None
    whitespace_pattern: Unsupported = None


class OpenAISampling(Sampling, kw_only=True):
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None


class GenerationOptions(OpenAISampling, kw_only=True):
    model: str
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    seed: int | None = None
    stop: Stop | StopList | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    ignore_eos: bool | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.STOPS)] | None = None
    include_stop_str_in_output: bool | None = None
    prompt_logprobs: TopCount | None = None
    timings_per_token: bool | None = None

    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    grammar: str | None = None
    json_schema: Schema | None = None

    use_beam_search: Unsupported = None
    truncate_prompt_tokens: Unsupported = None
    chat_template: Unsupported = None
    moderation: Unsupported = None

    def job(self, prompts: list[Any], constraint: Constraint | None, **fields: Any) -> Generate:
        """Build the job. `constraint` and `fields` hold what is particular to the route."""
        refuse_unsupported(self, _UNSUPPORTED)
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidInput("'prompt_logprobs' cannot be streamed.", "prompt_logprobs")
        if (limit := fields.get("max_tokens")) is not None and (self.min_tokens or 0) > limit:
            raise InvalidInput(
                f"'min_tokens' is {self.min_tokens}, and the reply may have {limit}.",
                "min_tokens",
            )
        return Generate(
            prompts=prompts,
            sampling=self.over(Sampling(repeat_penalty=self.repetition_penalty)),
            seed=None if self.seed == -1 else self.seed,
            min_tokens=self.min_tokens or 0,
            stop_tokens=self.stop_token_ids or [],
            keep_stop=bool(self.include_stop_str_in_output),
            prompt_logprobs=self.prompt_logprobs,
            stops=[self.stop] if isinstance(self.stop, str) else self.stop or [],
            logit_bias=self.logit_bias or {},
            ignore_eos=bool(self.ignore_eos),
            constraint=self._constraint(constraint),
            **fields,
        )

    def _constraint(self, from_format: Constraint | None) -> Constraint | None:
        """The output constraint, from whichever one of its many spellings the request used."""
        nested = self.structured_outputs or StructuredOutputs()
        refuse_unsupported(nested, {"structural_tag": [], "whitespace_pattern": []})
        spellings = [
            from_format,
            Constraint("json", nested.json, "structured_outputs.json"),
            Constraint(
                "json", {"type": "object"} if nested.json_object else None, "structured_outputs"
            ),
            Constraint("regex", nested.regex, "structured_outputs.regex"),
            Constraint("choice", nested.choice, "structured_outputs.choice"),
            Constraint("grammar", nested.grammar, "structured_outputs.grammar"),
            Constraint("json", self.guided_json, "guided_json"),
            Constraint("regex", self.guided_regex, "guided_regex"),
            Constraint("choice", self.guided_choice, "guided_choice"),
            Constraint("grammar", self.guided_grammar, "guided_grammar"),
            Constraint("grammar", self.grammar or None, "grammar"),
            Constraint("json", self.json_schema, "json_schema"),
        ]
        given = [found for found in spellings if found and found.value is not None]
        if len(given) > 1:
            first, second = given[0].param, given[1].param
            raise InvalidInput(f"'{first}' and '{second}' both constrain the output.", second)
        constraint = given[0] if given else None
        if constraint is None or constraint.kind != "json":
            return constraint
        if isinstance(constraint.value, str):
            try:
                constraint.value = decode(constraint.value.encode(), Schema)
            except InvalidInput as error:
                raise InvalidInput(f"In '{constraint.param}': {error}", constraint.param) from None
        return schema_constraint(constraint.value, constraint.param)


class ChoicesRequest(GenerationOptions, kw_only=True):
    """What chat and completions share beyond `GenerationOptions`."""

    n: Count | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n_probs: TopCount | None = None
    response_format: OutputFormat | None = None
