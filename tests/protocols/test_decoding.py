import json
from contextlib import suppress
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.protocols.decoding import decode
from cortexlite.protocols.openai.chat import ChatRequest
from cortexlite.protocols.openai.tools import CustomInput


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
