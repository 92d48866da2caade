"""Rewrites a regex or a Lark grammar to match its texts as they are escaped in a JSON string.

A custom tool's grammar describes raw text, but most models write that text as a JSON argument.
"""

import json
import re
import warnings
from contextlib import suppress

from msgspec.structs import replace

from cortexlite.ipc.jobs import Constraint
from cortexlite.worker.constraints.lark import quote, regex_literal

_ESCAPED = '"\\\n\r\t'
_PLAIN = r'[^"\\\x00-\x1f]'
_CLASS = r"\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]"
# One piece of a regex: either syntax, or an atom that matches one character.
_ATOM = re.compile(
    rf"(?s)(?:\(\?[a-zA-Z-]*[:)]|\(\?P?<\w+>|\{{[\d,]+\}}|[()|*+?^$])"
    rf"|(?P<atom>{_CLASS}|\\[pPxu]\{{\w+\}}|\\x..|\\u....|\\[pP].|\\.|.)"
)
# The pieces of a Lark grammar that hold text: strings, ranges, comments, regexes and imports.
_LARK_TOKEN = re.compile(
    r'(?P<text>"(?:\\.|[^"\\\n])*")(?P<last>\.\."(?:\\.|[^"\\\n])*")?|(?://|#).*'
    r"|/(?P<regex>(?:\\.|[^/\\\n])+)/(?P<flags>[imslux]*)|%import +common\.(?P<name>\w+)(?! *->)\b"
)
# A rule's name or an alias. It also matches those pieces, so that no name is found inside one.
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
    from llguidance import LLMatcher

    if constraint.kind == "regex":
        return replace(constraint, value=_escape_regex(constraint.value))
    escaped = _LARK_TOKEN.sub(_escape_lark_token, constraint.value)
    # llguidance's lexer is greedy: a lexeme that may hold an escape takes the backslash that starts
    # the next lexeme. So all rules become terminals of one lexeme, unless the grammar forbids that,
    # as one that recurses does.
    one_lexeme = "start: RULE_START\n" + _NAME.sub(_as_terminal, escaped)
    impossible = "%ignore" in one_lexeme or LLMatcher.validate_grammar(one_lexeme)
    return replace(constraint, value=escaped if impossible else one_lexeme)


def _as_terminal(found: re.Match[str]) -> str:
    if found["rule"]:
        return f"RULE_{found['rule'].upper()}"
    return "" if found["alias"] else found[0]


def _escape_lark_token(found: re.Match[str]) -> str:
    if found["text"] and not found["last"]:
        with suppress(ValueError):
            return quote(quote(json.loads(found["text"]))[1:-1])
    if found["regex"]:
        return regex_literal(_escape_regex(found["regex"], "s" in found["flags"])) + found["flags"]
    if found["name"] in _COMMON:
        return f"{found['name']}: {regex_literal(_escape_regex(_COMMON[found['name']]))}"
    return found[0]


def _escape_regex(pattern: str, dot_all: bool = False) -> str:
    """Each atom that matches a character which JSON escapes now matches the escape instead."""
    flags = re.DOTALL if dot_all or re.search(r"\(\?[a-z]*s", pattern) else re.NOFLAG

    def atom(found: re.Match[str]) -> str:
        if not (text := found["atom"]):
            return found[0]
        # An atom is in Rust's syntax, which Python may warn about or refuse.
        with warnings.catch_warnings(action="ignore"), suppress(re.error):
            if special := [c for c in _ESCAPED if re.fullmatch(text, c, flags)]:
                spellings = [quote(c)[1:-1].replace("\\", r"\\") for c in special]
                plain = _PLAIN if text == "." else f"[{text}&&{_PLAIN}]"
                return f"(?:{'|'.join([plain, *spellings])})"
        return found[0]

    return _ATOM.sub(atom, pattern)
