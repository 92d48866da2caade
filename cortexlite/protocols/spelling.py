"""Other ways to write a request's JSON, which real clients use and the original servers take.

A whole number may have a point, as `8192.0`. Ollama's keys may be in any letter case.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeGuard

from msgspec import Struct, inspect

_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)


class AnyCase(Struct):
    """A request whose keys match in any letter case, at any depth, as they do in Go."""


def takes_any_case(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, AnyCase)


def respelled(value: Any, kind: Any) -> Any:
    """Decoded JSON, spelled as `kind` declares it. A schema or other free value is left alone."""
    return _respelled(value, _options(_type_info(kind)), any_case=takes_any_case(kind))


def _respelled(value: Any, options: list[inspect.Type], *, any_case: bool) -> Any:
    for option in options:
        if isinstance(value, float) and value.is_integer() and _is_integer(option):
            return int(value)
        if isinstance(value, list) and isinstance(option, inspect.ListType):
            inner = _options(option.item_type)
            return [_respelled(item, inner, any_case=any_case) for item in value]
        if isinstance(value, dict) and _is_struct_for(option, value):
            if any_case:
                value = {key.lower(): item for key, item in value.items()}
            return value | {
                name: _respelled(value[name], _options(field.type), any_case=any_case)
                for field in option.fields
                if (name := field.encode_name) in value
            }
    return value


def _options(kind: inspect.Type) -> list[inspect.Type]:
    """The types that a value may have: those of a union, or just the one."""
    if isinstance(kind, inspect.Metadata):
        return _options(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [option for member in kind.types for option in _options(member)]
    return [kind]


def _is_struct_for(kind: inspect.Type, value: dict[str, Any]) -> TypeGuard[inspect.StructType]:
    if not isinstance(kind, inspect.StructType):
        return False
    return kind.tag_field is None or value.get(kind.tag_field) == kind.tag


def _is_integer(kind: inspect.Type) -> bool:
    if isinstance(kind, inspect.LiteralType):
        return any(isinstance(value, int) for value in kind.values)
    return isinstance(kind, inspect.IntType)
