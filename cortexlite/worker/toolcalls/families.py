"""The table of tool-call formats. A chat template gets the first row whose `detect_by` it matches.

markup.py explains a row's fields. In a pattern, `·` is optional white space, `«…»` is optional, and
`$name` and the like are filled in: see pattern.py.
"""

import re

from cortexlite.worker.toolcalls.bare_json import Generic, Llama3
from cortexlite.worker.toolcalls.base import ToolFormat
from cortexlite.worker.toolcalls.harmony import Harmony
from cortexlite.worker.toolcalls.markup import LiteralArguments, MarkupFormat, SectionedFormat
from cortexlite.worker.toolcalls.notation import GEMMA, PYTHON, SPACED_JSON
from cortexlite.worker.toolcalls.tagged_arguments import TaggedArguments


def choose_format(template: str) -> ToolFormat:
    """`template` is a chat template's source, followed by a sample call that it has rendered."""
    return next(f for f in FORMATS if all(re.search(regex, template) for regex in f.detect_by))


def _json_list(family: str, detect_by: str, opener: str, closer: str = "") -> MarkupFormat:
    """A format whose calls are one JSON array."""
    return MarkupFormat(
        family=family,
        detect_by=(detect_by,),
        opener=opener,
        first="·[",
        call='·{"name": "$name", "arguments": $arguments«, "id": "$id"»}',
        between=",",
        closer=f"·]{closer}",
    )


def _deepseek_dsml(family: str, tag: str) -> MarkupFormat:
    return MarkupFormat(
        family=family,
        detect_by=(f"<｜DSML｜{tag}>",),
        opener=f"<｜DSML｜{tag}>",
        call='·<｜DSML｜invoke name="$name">$arguments·</｜DSML｜invoke>',
        between="",
        closer=f"·</｜DSML｜{tag}>",
        arguments=TaggedArguments(
            '·<｜DSML｜parameter name="$key" string="$type">',
            "</｜DSML｜parameter>",
            types={"string": "true", "": "false"},
        ),
    )


_M3 = "]<]minimax[>["  # MiniMax M3 writes this before each of its tags

FORMATS: tuple[ToolFormat, ...] = (
    Harmony(),
    MarkupFormat(
        family="Gemma 4",
        detect_by=(r"<\|tool_call>call:",),
        opener="<|tool_call>",
        call="call:$name$arguments<tool_call|>",
        between="<|tool_call>",
        arguments=LiteralArguments(GEMMA),
    ),
    MarkupFormat(
        family="LFM2",
        detect_by=(r"<\|tool_call_start\|>|<\|tool_list_start\|>|List of tools: \[",),
        opener="<|tool_call_start|>",
        first="[",
        call="$name$arguments",
        between=", ",
        closer="]<|tool_call_end|>",
        arguments=LiteralArguments(PYTHON),
    ),
    _deepseek_dsml("DeepSeek V4", "tool_calls"),
    _deepseek_dsml("DeepSeek V3.2", "function_calls"),
    MarkupFormat(
        family="DeepSeek R1 and V3",
        detect_by=("<｜tool▁calls▁begin｜>", "```json"),
        opener="<｜tool▁calls▁begin｜>",
        call="·<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```"
        "<｜tool▁call▁end｜>",
        between="",
        closer="·<｜tool▁calls▁end｜>",
    ),
    MarkupFormat(
        family="DeepSeek V3.1",
        detect_by=("<｜tool▁calls▁begin｜>",),
        opener="<｜tool▁calls▁begin｜>",
        call="·<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
        between="",
        closer="·<｜tool▁calls▁end｜>",
    ),
    MarkupFormat(
        family="Kimi K2",
        detect_by=(r"<\|tool_calls_section_begin\|>",),
        opener="<|tool_calls_section_begin|>",
        call="·<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>$arguments"
        "<|tool_call_end|>",
        between="",
        closer="·<|tool_calls_section_end|>",
    ),
    SectionedFormat(
        family="Kimi K3",
        detect_by=(r"<\|open\|>call tool=",),
        opener="<|open|>tools<|sep|>",
        call='<|open|>call tool="$name" index="$index"<|sep|>$arguments<|close|>call<|sep|>',
        between="",
        closer="<|close|>tools<|sep|>",
        arguments=TaggedArguments(
            '<|open|>argument key="$key" type="$type"<|sep|>',
            "<|close|>argument<|sep|>",
            types={
                "string": "string",
                "number": "number",
                "integer": "number",
                "boolean": "boolean",
                "array": "array",
                "object": "object",
                "null": "null",
            },
        ),
        content=("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
        ending="<|close|>message<|sep|>",
    ),
    MarkupFormat(
        family="MiniMax M3",
        detect_by=(r"\]<\]minimax\[>\[",),
        opener=f"{_M3}<tool_call>",
        call=f'·{_M3}<invoke name="$name">$arguments{_M3}</invoke>',
        between="",
        closer=f"·{_M3}</tool_call>",
        arguments=TaggedArguments(f"{_M3}<$key>", f"{_M3}</$key>", nested=True),
    ),
    MarkupFormat(
        family="MiniMax M2",
        detect_by=("<minimax:tool_call>",),
        opener="<minimax:tool_call>",
        call='·<invoke name="$name">$arguments·</invoke>',
        between="",
        closer="·</minimax:tool_call>",
        arguments=TaggedArguments('·<parameter name="$key">', "</parameter>"),
    ),
    MarkupFormat(
        family="Hunyuan 3",
        detect_by=("<tool_sep:opensource>",),
        opener="<tool_calls:opensource>",
        call="·<tool_call:opensource>$name<tool_sep:opensource>$arguments·</tool_call:opensource>",
        between="",
        closer="·</tool_calls:opensource>",
        arguments=TaggedArguments(
            "·<arg_key:opensource>$key</arg_key:opensource>·<arg_value:opensource>",
            "</arg_value:opensource>",
        ),
    ),
    MarkupFormat(
        family="K2 Horizon",
        detect_by=(r"<ifm\|arg_key>",),
        opener="<ifm|tool_calls>",
        call="·<ifm|tool_call>$name$arguments·</ifm|tool_call>",
        between="",
        closer="·</ifm|tool_calls>",
        arguments=TaggedArguments(
            "·<ifm|arg_key>$key</ifm|arg_key>·<ifm|arg_value>", "</ifm|arg_value>"
        ),
    ),
    MarkupFormat(
        family="GLM, Laguna, Ling and Spark",
        detect_by=("<tool_call>", "<arg_key>"),
        opener="<tool_call>",
        call="$name$arguments·</tool_call>",
        between="·<tool_call>",
        arguments=TaggedArguments("·<arg_key>$key</arg_key>·<arg_value>", "</arg_value>"),
    ),
    MarkupFormat(
        family="Seed-OSS",
        detect_by=("<seed:tool_call>",),
        opener="<seed:tool_call>",
        call="·<function=$name>$arguments·</function>·</seed:tool_call>",
        between="·<seed:tool_call>",
        arguments=TaggedArguments("·<parameter=$key>", "</parameter>"),
    ),
    MarkupFormat(
        family="Qwen XML",
        detect_by=("<tool_call>", "<function=", "<parameter="),
        opener="<tool_call>",
        first="\n<function=",
        call="$name>$arguments\n</function>",
        between="·«</tool_call>·»«<tool_call>\n»<function=",
        closer="·«</tool_call>·»",
        arguments=TaggedArguments("\n<parameter=$key>\n", "\n</parameter>"),
        opener_optional=True,
    ),
    MarkupFormat(
        family="MiniCPM 5",
        detect_by=("<function name=", "<param name="),
        opener='<function name="',
        call='$name">$arguments·</function>',
        between='·<function name="',
        arguments=TaggedArguments('·<param name="$key">', "</param>", cdata=True),
    ),
    SectionedFormat(
        family="Cohere 2",
        detect_by=(r"<\|START_ACTION\|>", r"<\|START_TEXT\|>"),
        opener="<|START_ACTION|>",
        first="[",
        call='·{"tool_call_id": "$index", "tool_name": "$name", "parameters": $arguments}',
        between=",",
        closer="·]<|END_ACTION|>",
        content=("<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    SectionedFormat(
        family="Command",
        detect_by=(r"<\|START_ACTION\|>",),
        opener="<|START_ACTION|>",
        first="[",
        call='·{"tool_call_id": "$index", "tool_name": "$name", "parameters": $arguments}',
        between=",",
        closer="·]<|END_ACTION|>",
        content=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ),
    MarkupFormat(
        family="Command R+",
        detect_by=("Action:\n```json",),
        opener="Action:\n```json",
        first="·[",
        call='·{·"tool_name": "$name",·"parameters": $arguments·}',
        between=",",
        closer="·]·```·",
        arguments=LiteralArguments(SPACED_JSON),
    ),
    SectionedFormat(
        family="Muse",
        detect_by=("<atem:invoke",),
        opener="",
        call='to=$name<|message|><atem:function_calls>·<atem:invoke name="$name">$arguments'
        "·</atem:invoke>·</atem:function_calls>",
        between="<|eom|><|start|>assistant ",
        arguments=TaggedArguments('·<atem:parameter name="$key">', "</atem:parameter>"),
        content=("to=user<|message|>", "<|eom|>"),
        lead="<|start|>assistant",
    ),
    SectionedFormat(
        family="Inkling",
        detect_by=(r"<\|content_invoke_tool_json\|>",),
        opener="",
        call='$name<|content_invoke_tool_json|>{"name":"$name","args":$arguments}<|end_message|>',
        between="<|message_model|>",
        arguments=LiteralArguments(SPACED_JSON),
        content=("<|content_text|>", "<|end_message|>"),
        lead="<|message_model|>",
    ),
    SectionedFormat(
        family="Solar Open",
        detect_by=(r"<\|tool_call:begin\|>",),
        opener="<|tool_calls|>",
        call="<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>$arguments"
        "<|tool_call:end|>",
        between="",
        content=("<|content|>", "<|end|>"),
        lead="<|begin|>assistant",
    ),
    SectionedFormat(
        family="Functionary 3.2",
        detect_by=(">>>all",),
        opener="",
        call="$name\n$arguments",
        between=">>>",
        content=("all\n", ">>>"),
    ),
    MarkupFormat(
        family="Functionary 3.1",
        detect_by=("<function=", r"<\|start_header_id\|>"),
        opener="<function=",
        call="$name>$arguments</function>",
        between="·<function=",
    ),
    MarkupFormat(
        family="Apertus",
        detect_by=(r"<\|tools_prefix\|>",),
        opener="<|tools_prefix|>",
        first="[",
        call='{"$name": $arguments}',
        between=", ",
        closer="]<|tools_suffix|>",
    ),
    MarkupFormat(
        family="GigaChat 3.1",
        detect_by=(r"<\|function_call\|>",),
        opener="<|function_call|>",
        call='{"name": "$name", "arguments": $arguments}',
    ),
    MarkupFormat(
        family="GigaChat 3",
        detect_by=(r"function call<\|role_sep\|>",),
        opener="<|message_sep|>\n\nfunction call<|role_sep|>\n",
        call='{"name": "$name", "arguments": $arguments}',
    ),
    _json_list("Apriel", r"<tool_calls>\[", "<tool_calls>", "</tool_calls>"),
    MarkupFormat(
        family="MiniMax M1",
        detect_by=("<tool_calls>", "<beginning_of_sentence>"),
        opener="<tool_calls>",
        call='·{"name": "$name", "arguments": $arguments}',
        between="",
        closer="·</tool_calls>",
    ),
    _json_list("Nemotron Nano 2", "<TOOLCALL>", "<TOOLCALL>", "</TOOLCALL>·"),
    _json_list("FireFunction", r"functools\[", "functools"),
    _json_list("Phi-4", r"<\|/tool\|>", "<|tool_call|>", "«<|/tool_call|>»"),
    _json_list("Granite 3", r"<\|tool_call\|>", "<|tool_call|>"),
    MarkupFormat(
        family="Hermes, Qwen JSON and Granite 4",
        detect_by=("<tool_call>", "tool_calls", r'<args-|<tool_call>\s*\{"name"'),
        opener="<tool_call>",
        call='\n{"name": "$name", "arguments": $arguments}\n</tool_call>',
        between="·<tool_call>",
        calls_end_thinking=False,  # these models often name the tag while they think
    ),
    MarkupFormat(
        family="Mistral",
        detect_by=(r"\[TOOL_CALLS\]", r"\[ARGS\]"),
        opener="[TOOL_CALLS]",
        call="$name«[CALL_ID]$id»[ARGS]$arguments",
        between="[TOOL_CALLS]",
    ),
    _json_list("Mistral Nemo", r"\[TOOL_CALLS\]", "[TOOL_CALLS]"),
    Llama3(),
    Generic(),  # matches every template
)
