import json
from contextlib import suppress
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import inspect

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.protocols.decoding import decode
from cortexlite.protocols.openai.chat import ChatRequest
from cortexlite.protocols.openai.tools import CustomInput
from cortexlite.server.routes import ROUTES


@given(st.text('[]{}",\\a', max_size=12), st.integers(-2, 2))
def test_nesting_counts_structure_and_never_text(text, excess):
    value = [text * 40, text]
    for _ in range(limits.NESTING + excess - 1):
        value = [text, value]
    body = json.dumps(value).encode()
    if excess > 0:
        with pytest.raises(InvalidInput, match="nested"):
            decode(body, Any)
    else:
        assert decode(body, Any) == value


@given(st.binary(max_size=6), st.integers(0, 60))
def test_any_damage_is_a_clear_error_or_a_request(junk, at):
    body = b'{"model": "m", "messages": [{"role": "user", "content": "a"}]}'
    with suppress(InvalidInput):
        assert decode(body[:at] + junk + body[at:], ChatRequest).to_job().prompts


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (b'{"messages": [{"role": "user"}]}', "model"),
        (b'{"model": "m", "messages": [{"role": "boss"}]}', "messages[0].role"),
        (b'{"model": "m", "messages": [{}]}', "messages[0].role"),
        (b'{"model": "m", "temperature": 3}', "temperature"),
        (b'{"model": "\xff"}', None),
        (b"[]", None),
    ],
)
def test_an_error_names_its_field(body, param):
    with pytest.raises(InvalidInput) as raised:
        decode(body, ChatRequest)
    assert raised.value.param == param


@given(st.lists(st.sampled_from(["\ud83c", "\udf55", "\\", "\\ud83c", "a", '"'])).map("".join))
def test_half_an_emoji_becomes_the_replacement_character(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert decode(json.dumps(text).encode(), str) == expected


@given(st.text(), st.booleans())
def test_a_custom_tools_text_survives_any_cuts(text, escaped):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=escaped), CustomInput()
    assert "".join(map(reader.feed, arguments)) == CustomInput().feed(arguments) == text


def integers_in(kind, seen=()):
    """For each place in a type that takes an integer, a function that puts a number there."""
    if isinstance(kind, inspect.Metadata):
        yield from integers_in(kind.type, seen)
    elif isinstance(kind, inspect.UnionType):
        for member in kind.types:
            yield from integers_in(member, seen)
    elif isinstance(kind, inspect.IntType) or 2 in getattr(kind, "values", ()):
        yield lambda number: number
    elif isinstance(kind, inspect.ListType):
        for put in integers_in(kind.item_type, seen):
            yield lambda number, put=put: [put(number)]
    elif isinstance(kind, inspect.DictType):
        assert not list(integers_in(kind.value_type, seen)), "respelled() does not enter a dict"
    elif isinstance(kind, inspect.StructType) and kind.cls not in seen:
        for field in kind.fields:
            for put in integers_in(field.type, (*seen, kind.cls)):
                yield lambda number, name=field.name, put=put: least(kind) | {name: put(number)}


def least(kind):
    """A small value of this type."""
    if isinstance(kind, inspect.StructType):
        tag = {kind.tag_field: kind.tag} if kind.tag else {}
        return tag | {field.name: least(field.type) for field in kind.fields if field.required}
    if isinstance(kind, inspect.ListType):
        return [least(kind.item_type)]
    if isinstance(kind, inspect.UnionType):
        return least(kind.types[0])
    if isinstance(kind, inspect.Metadata):
        return least(kind.type)
    if isinstance(kind, inspect.LiteralType):
        return kind.values[0]
    return 2 if isinstance(kind, inspect.IntType) else "a"


def test_a_whole_number_with_a_point_is_an_integer_in_every_request():
    places = [
        (body, put)
        for body in {route.body for route in ROUTES if route.body}
        for put in integers_in(inspect.type_info(body))
    ]
    assert len(places) > 80
    for body, put in places:
        whole, pointed = (decode(json.dumps(put(number)).encode(), body) for number in (2, 2.0))
        assert repr(whole) == repr(pointed)


def test_respelling_leaves_fractions_text_and_schemas_alone():
    body = {"model": "m", "messages": [{"role": "user"}], "n": 2.0, "logit_bias": {"7": 1.0}}
    request = decode(json.dumps(body | {"guided_json": {"const": 1.0}}).encode(), ChatRequest)
    assert (repr(request.guided_json), request.logit_bias) == ("{'const': 1.0}", {7: 1})
    for wrong in ({"seed": 2.5}, {"seed": "2"}, {"stream": 1.0}, {"n": 0.0}, {"n": 1e300}):
        with pytest.raises(InvalidInput) as raised:
            decode(json.dumps(body | wrong).encode(), ChatRequest)
        assert [raised.value.param] == list(wrong)
