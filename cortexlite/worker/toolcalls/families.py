"""Each family's markup for tool calls. The first one whose detect_by a template has is its format."""

from dataclasses import replace

from cortexlite.worker.toolcalls.literals import LiteralArguments
from cortexlite.worker.toolcalls.markup import MarkupFormat, SectionedFormat
from cortexlite.worker.toolcalls.notation import GEMMA, PYTHON, SPACED_JSON
from cortexlite.worker.toolcalls.tagged_arguments import TaggedArguments

_NAMED = '{"name": "$name", "arguments": '


def _json_list(family: str, sign: str, opener: str, closer: str = "") -> MarkupFormat:
    call = f'{_NAMED}$arguments«, "id": "$id"»}}'
    return MarkupFormat(family, (sign,), opener, f"·{call}", ",", f"·]{closer}", first="·[")


def _arg_tags(before: str = "", after: str = "") -> TaggedArguments:
    key, value = (f"{before}arg_{part}{after}>" for part in ("key", "value"))
    return TaggedArguments(f"·<{key}$key</{key}·<{value}", f"</{value}")


def _dsml(family: str, block: str) -> MarkupFormat:
    parameter = TaggedArguments(
        '·<｜DSML｜parameter name="$key" string="$type">',
        "</｜DSML｜parameter>",
        types={"string": "true", "": "false"},
    )
    call = '·<｜DSML｜invoke name="$name">$arguments·</｜DSML｜invoke>'
    opener, closer = f"<｜DSML｜{block}>", f"·</｜DSML｜{block}>"
    return MarkupFormat(family, (opener,), opener, call, "", closer, arguments=parameter)


_DEEPSEEK = MarkupFormat(
    "DeepSeek V3.1",
    ("<｜tool▁calls▁begin｜>",),
    "<｜tool▁calls▁begin｜>",
    "·<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
    "",
    "·<｜tool▁calls▁end｜>",
)
_COHERE = SectionedFormat(
    "Command",
    (r"<\|START_ACTION\|>",),
    "<|START_ACTION|>",
    '·{"tool_call_id": "$index", "tool_name": "$name", "parameters": $arguments}',
    ",",
    "·]<|END_ACTION|>",
    first="[",
    content=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
)
_M3 = "]<]minimax[>["

FAMILIES = (
    MarkupFormat(
        "Gemma 4",
        (r"<\|tool_call>call:",),
        "<|tool_call>",
        "call:$name$arguments<tool_call|>",
        "<|tool_call>",
        arguments=LiteralArguments(GEMMA),
    ),
    MarkupFormat(
        "LFM2",
        (r"<\|tool_call_start\|>|<\|tool_list_start\|>|List of tools: \[",),
        "<|tool_call_start|>",
        "$name$arguments",
        ", ",
        "]<|tool_call_end|>",
        first="[",
        arguments=LiteralArguments(PYTHON),
    ),
    _dsml("DeepSeek V4", "tool_calls"),
    _dsml("DeepSeek V3.2", "function_calls"),
    replace(
        _DEEPSEEK,
        family="DeepSeek R1 and V3",
        detect_by=(*_DEEPSEEK.detect_by, "```json"),
        call="·<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```"
        "<｜tool▁call▁end｜>",
    ),
    _DEEPSEEK,
    MarkupFormat(
        "Kimi K2",
        (r"<\|tool_calls_section_begin\|>",),
        "<|tool_calls_section_begin|>",
        "·<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>$arguments"
        "<|tool_call_end|>",
        "",
        "·<|tool_calls_section_end|>",
    ),
    SectionedFormat(
        "Kimi K3",
        (r"<\|open\|>call tool=",),
        "<|open|>tools<|sep|>",
        '<|open|>call tool="$name" index="$index"<|sep|>$arguments<|close|>call<|sep|>',
        "",
        "<|close|>tools<|sep|>",
        arguments=TaggedArguments(
            '<|open|>argument key="$key" type="$type"<|sep|>',
            "<|close|>argument<|sep|>",
            types={
                kind: kind for kind in ("string", "number", "boolean", "array", "object", "null")
            }
            | {"integer": "number"},
        ),
        content=("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
        ending="<|close|>message<|sep|>",
    ),
    MarkupFormat(
        "MiniMax M3",
        (r"\]<\]minimax\[>\[",),
        f"{_M3}<tool_call>",
        f'·{_M3}<invoke name="$name">$arguments{_M3}</invoke>',
        "",
        f"·{_M3}</tool_call>",
        arguments=TaggedArguments(f"{_M3}<$key>", f"{_M3}</$key>", nested=True),
    ),
    MarkupFormat(
        "MiniMax M2",
        ("<minimax:tool_call>",),
        "<minimax:tool_call>",
        '·<invoke name="$name">$arguments·</invoke>',
        "",
        "·</minimax:tool_call>",
        arguments=TaggedArguments('·<parameter name="$key">', "</parameter>"),
    ),
    MarkupFormat(
        "Hunyuan 3",
        ("<tool_sep:opensource>",),
        "<tool_calls:opensource>",
        "·<tool_call:opensource>$name<tool_sep:opensource>$arguments·</tool_call:opensource>",
        "",
        "·</tool_calls:opensource>",
        arguments=_arg_tags(after=":opensource"),
    ),
    MarkupFormat(
        "K2 Horizon",
        (r"<ifm\|arg_key>",),
        "<ifm|tool_calls>",
        "·<ifm|tool_call>$name$arguments·</ifm|tool_call>",
        "",
        "·</ifm|tool_calls>",
        arguments=_arg_tags(before="ifm|"),
    ),
    MarkupFormat(
        "GLM, Laguna, Ling and Spark",
        ("<tool_call>", "<arg_key>"),
        "<tool_call>",
        "$name$arguments·</tool_call>",
        "·<tool_call>",
        arguments=_arg_tags(),
    ),
    MarkupFormat(
        "Seed-OSS",
        ("<seed:tool_call>",),
        "<seed:tool_call>",
        "·<function=$name>$arguments·</function>·</seed:tool_call>",
        "·<seed:tool_call>",
        arguments=TaggedArguments("·<parameter=$key>", "</parameter>"),
    ),
    MarkupFormat(
        "Qwen XML",
        ("<tool_call>", "<function=", "<parameter="),
        "<tool_call>",
        "$name>$arguments\n</function>",
        "·«</tool_call>·»«<tool_call>\n»<function=",
        "·«</tool_call>·»",
        first="\n<function=",
        opener_optional=True,
        arguments=TaggedArguments("\n<parameter=$key>\n", "\n</parameter>"),
    ),
    MarkupFormat(
        "MiniCPM 5",
        ("<function name=", "<param name="),
        '<function name="',
        '$name">$arguments·</function>',
        '·<function name="',
        arguments=TaggedArguments('·<param name="$key">', "</param>", cdata=True),
    ),
    replace(
        _COHERE,
        family="Cohere 2",
        detect_by=(*_COHERE.detect_by, r"<\|START_TEXT\|>"),
        content=("<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    _COHERE,
    MarkupFormat(
        "Command R+",
        ("Action:\n```json",),
        "Action:\n```json",
        '·{·"tool_name": "$name",·"parameters": $arguments·}',
        ",",
        "·]·```·",
        first="·[",
        arguments=LiteralArguments(SPACED_JSON),
    ),
    SectionedFormat(
        "Muse",
        ("<atem:invoke",),
        "",
        'to=$name<|message|><atem:function_calls>·<atem:invoke name="$name">$arguments'
        "·</atem:invoke>·</atem:function_calls>",
        "<|eom|><|start|>assistant ",
        arguments=TaggedArguments('·<atem:parameter name="$key">', "</atem:parameter>"),
        content=("to=user<|message|>", "<|eom|>"),
        lead="<|start|>assistant",
    ),
    SectionedFormat(
        "Inkling",
        (r"<\|content_invoke_tool_json\|>",),
        "",
        '$name<|content_invoke_tool_json|>{"name":"$name","args":$arguments}<|end_message|>',
        "<|message_model|>",
        arguments=LiteralArguments(SPACED_JSON),
        content=("<|content_text|>", "<|end_message|>"),
        lead="<|message_model|>",
    ),
    SectionedFormat(
        "Solar Open",
        (r"<\|tool_call:begin\|>",),
        "<|tool_calls|>",
        "<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>$arguments"
        "<|tool_call:end|>",
        "",
        content=("<|content|>", "<|end|>"),
        lead="<|begin|>assistant",
    ),
    SectionedFormat(
        "Functionary 3.2", (">>>all",), "", "$name\n$arguments", ">>>", content=("all\n", ">>>")
    ),
    MarkupFormat(
        "Functionary 3.1",
        ("<function=", r"<\|start_header_id\|>"),
        "<function=",
        "$name>$arguments</function>",
        "·<function=",
    ),
    MarkupFormat(
        "Apertus",
        (r"<\|tools_prefix\|>",),
        "<|tools_prefix|>",
        '{"$name": $arguments}',
        ", ",
        "]<|tools_suffix|>",
        first="[",
    ),
    MarkupFormat(
        "GigaChat 3.1", (r"<\|function_call\|>",), "<|function_call|>", f"{_NAMED}$arguments}}"
    ),
    MarkupFormat(
        "GigaChat 3",
        (r"function call<\|role_sep\|>",),
        "<|message_sep|>\n\nfunction call<|role_sep|>\n",
        f"{_NAMED}$arguments}}",
    ),
    _json_list("Apriel", r"<tool_calls>\[", "<tool_calls>", "</tool_calls>"),
    MarkupFormat(
        "MiniMax M1",
        ("<tool_calls>", "<beginning_of_sentence>"),
        "<tool_calls>",
        f"·{_NAMED}$arguments}}",
        "",
        "·</tool_calls>",
    ),
    _json_list("Nemotron Nano 2", "<TOOLCALL>", "<TOOLCALL>", "</TOOLCALL>·"),
    _json_list("FireFunction", r"functools\[", "functools"),
    _json_list("Phi-4", r"<\|/tool\|>", "<|tool_call|>", "«<|/tool_call|>»"),
    _json_list("Granite 3", r"<\|tool_call\|>", "<|tool_call|>"),
    MarkupFormat(
        "Hermes, Qwen JSON and Granite 4",
        ("<tool_call>", "tool_calls", r'<args-|<tool_call>\s*\{"name"'),
        "<tool_call>",
        f"\n{_NAMED}$arguments}}\n</tool_call>",
        "·<tool_call>",
        calls_end_thinking=False,  # these models often name the tag while they think
    ),
    MarkupFormat(
        "Mistral",
        (r"\[TOOL_CALLS\]", r"\[ARGS\]"),
        "[TOOL_CALLS]",
        "$name«[CALL_ID]$id»[ARGS]$arguments",
        "[TOOL_CALLS]",
    ),
    _json_list("Mistral Nemo", r"\[TOOL_CALLS\]", "[TOOL_CALLS]"),
)
