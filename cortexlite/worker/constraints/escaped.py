"""Rewrites a regex or a Lark grammar to match its texts as they are spelled in a JSON string."""

import json
import re
import warnings
from contextlib import suppress

from llguidance import LLMatcher
from msgspec.structs import replace

from cortexlite.ipc.jobs import Constraint
from cortexlite.worker.constraints.lark import quote, regex_literal

_ESCAPED = '"\\\n\r\t'
_PLAIN = r'[^"\\\x00-\x1f]'
_CLASS = r"\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]"
_ATOM = re.compile(
    rf"(?s)(?P<syntax>\(\?[a-zA-Z-]*[:)]|\(\?P?<\w+>|\{{[\d,]+\}}|[()|*+?^$])"
    rf"|{_CLASS}|\\[pPxu]\{{\w+\}}|\\x..|\\u....|\\[pP].|\\.|."
)
_LARK_TOKEN = re.compile(
    r'(?P<text>"(?:\\.|[^"\\\n])*")(?P<last>\.\."(?:\\.|[^"\\\n])*")?|(?://|#).*'
    r"|/(?P<regex>(?:\\.|[^/\\\n])+)/(?P<flags>[imslux]*)|%import +common\.(?P<name>\w+)(?! *->)\b"
)
_NAME = re.compile(
    rf"{_LARK_TOKEN.pattern}|%.*|(?P<alias>-> *\w+)|(?:(?m:^)[?!])?\b(?P<rule>_?[a-z]\w*)"
)
# Those of Lark's common terminals that can hold a character which JSON escapes.
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "SH_COMMENT": r"#.*",
}


def within_json_string(constraint: Constraint) -> Constraint:
    if constraint.kind == "regex":
        return replace(constraint, value=_regex(constraint.value))
    escaped = _LARK_TOKEN.sub(_lark_token, constraint.value)
    # A lexeme that may hold an escape swallows the backslash of one that follows it. So a grammar
    # that does not recurse becomes a single lexeme.
    whole = "start: RULE_START\n" + _NAME.sub(_as_terminal, escaped)
    recurses = "%ignore" in whole or LLMatcher.validate_grammar(whole)
    return replace(constraint, value=escaped if recurses else whole)


def _as_terminal(found: re.Match[str]) -> str:
    if found["rule"]:
        return f"RULE_{found['rule'].upper()}"
    return "" if found["alias"] else found[0]


def _lark_token(found: re.Match[str]) -> str:
    if found["text"] and not found["last"]:
        with suppress(ValueError):
            return quote(quote(json.loads(found["text"]))[1:-1])
    if found["regex"]:
        return regex_literal(_regex(found["regex"], "s" in found["flags"])) + found["flags"]
    if found["name"] in _COMMON:
        return f"{found['name']}: {regex_literal(_regex(_COMMON[found['name']]))}"
    return found[0]


def _regex(pattern: str, dot_all: bool = False) -> str:
    dot_all = dot_all or bool(re.search(r"\(\?[a-z]*s", pattern))

    def atom(found: re.Match[str]) -> str:
        text = "" if found["syntax"] else found[0]
        with warnings.catch_warnings(action="ignore"), suppress(re.error):
            if special := [c for c in _ESCAPED if re.fullmatch(text, c, re.DOTALL * dot_all)]:
                spellings = [quote(c)[1:-1].replace("\\", r"\\") for c in special]
                plain = _PLAIN if text == "." else f"[{text}&&{_PLAIN}]"
                return f"(?:{'|'.join([plain, *spellings])})"
        return found[0]

    return _ATOM.sub(atom, pattern)
