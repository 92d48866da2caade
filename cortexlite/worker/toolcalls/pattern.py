"""A piece of a format's markup, from which come its grammar, its parser and its text.

In a pattern, `·` is any white space and `«…»` is optional. `$name`, `$key` and `$type` are filled
in, and the model makes up `$id` and `$index`. All else stands for itself.
"""

import re

from cortexlite.worker.constraints.lark import SPACE, Rules

_PARTS = re.compile(r"([·«»]|\$(?:name|key|type|id|index))")
_MADE_UP = {"$id": "[A-Za-z0-9_-]{1,64}", "$index": "[0-9]{1,4}"}
_LARK = {"·": f"{SPACE}?", "«": "(", "»": ")?"} | {k: f"/{v}/" for k, v in _MADE_UP.items()}
_REGEX = {"·": r"\s*", "«": "(?:", "»": ")?", "$type": "[a-z]+"} | _MADE_UP


def grammar(rules: Rules, pattern: str, **values: str) -> str:
    # Neighbouring text is one lexeme, since the lexer never goes back to a shorter one.
    found, text = [], ""
    for part in _PARTS.split(pattern):
        if part in _LARK:
            found += [rules.literal(text), _LARK[part]]
            text = ""
        else:
            text += values[part[1:]] if _PARTS.fullmatch(part) else part
    return " ".join(filter(None, [*found, rules.literal(text)]))


def regex(pattern: str, **groups: str) -> str:
    """The first place of each of `groups` is a group of that name."""
    found = []
    for part in _PARTS.split(pattern):
        if part.startswith("$") and (inside := groups.get(part[1:])):
            group = f"(?P<{part[1:]}>{inside})"
            found.append(f"(?P={part[1:]})" if group in found else group)
        else:
            found.append(_REGEX.get(part) or re.escape(part))
    return "".join(found)


def text(pattern: str, **values: str) -> str:
    plain = re.sub("«.*?»|·", "", pattern, flags=re.DOTALL)
    return _PARTS.sub(lambda slot: values[slot[0][1:]], plain)
