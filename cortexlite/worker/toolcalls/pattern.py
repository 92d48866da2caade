"""Patterns: one string describes a piece of markup, and gives its grammar, its regex and its text.

    ·                   optional white space
    «…»                 an optional part
    $name, $key, $type  a tool's name, an argument's key and its type, which the caller fills in
    $id, $index         a call's id and its number, which the model makes up

All else stands for itself. (`MarkupFormat` splits a call at `$arguments` before it comes here.)
"""

import re

from cortexlite.worker.constraints.lark import SPACE, Rules

_PARTS = re.compile(r"([·«»]|\$(?:name|key|type|id|index))")
_MADE_UP = {"$id": "[A-Za-z0-9_-]{1,64}", "$index": "[0-9]{1,4}"}
_LARK = {"·": f"{SPACE}?", "«": "(", "»": ")?"} | {k: f"/{v}/" for k, v in _MADE_UP.items()}
_REGEX = {"·": r"\s*", "«": "(?:", "»": ")?", "$type": "[a-z]+"} | _MADE_UP


def grammar(rules: Rules, pattern: str, **values: str) -> str:
    """The pattern as a Lark expression."""
    # Adjacent text is joined into one literal, since llguidance's lexer does not backtrack.
    found, text = [], ""
    for part in _PARTS.split(pattern):
        if part in _LARK:
            found += [rules.literal(text), _LARK[part]]
            text = ""
        else:
            text += values[part[1:]] if _PARTS.fullmatch(part) else part
    return " ".join(filter(None, [*found, rules.literal(text)]))


def regex(pattern: str, **groups: str) -> str:
    """The pattern as a regex. `groups` has a regex for each slot that is to be a named group."""
    found = []
    for part in _PARTS.split(pattern):
        if part.startswith("$") and (inside := groups.get(part[1:])):
            group = f"(?P<{part[1:]}>{inside})"
            found.append(f"(?P={part[1:]})" if group in found else group)
        else:
            found.append(_REGEX.get(part) or re.escape(part))
    return "".join(found)


def text(pattern: str, **values: str) -> str:
    """The pattern as a model would write it, without its optional parts."""
    plain = re.sub("«.*?»|·", "", pattern, flags=re.DOTALL)
    return _PARTS.sub(lambda slot: values[slot[0][1:]], plain)
