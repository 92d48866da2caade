import re

import pytest

from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Chat, Message
from cortexlite.worker.input.template import ChatTemplate

TURNS = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"


def render(source, *messages, **options):
    return ChatTemplate(source).render(Chat([*messages] or [Message("user", "Hi")], **options)).text


@pytest.mark.parametrize(
    "source",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TURNS,
        TURNS.replace("in messages", "in messages if m.role != 'system'"),
    ],
)
def test_a_system_message_joins_the_first_user_turn_where_there_is_no_such_role(source):
    assert render(source, Message("system", "Rules"), Message("user", "Hi")) == "[user:Rules\n\nHi]"


def test_a_users_text_is_never_a_template():
    assert render(TURNS, Message("user", "{{ 7 * 7 }} <b>")) == "[user:{{ 7 * 7 }} <b>]"


def test_a_date_may_have_any_letters_and_no_leading_zero():
    written = render("{{ strftime_now('%Y年%-m月 %m, 100%%') }}")
    year, month, padded = re.fullmatch(r"(\d{4})年([1-9]\d?)月 (\d\d), 100%", written).groups()
    assert (int(year) >= 2025, int(month)) == (True, int(padded))


def test_variables_pass_through_but_cannot_replace_the_messages():
    assert (
        render("{{ mood | tojson }}", variables={"mood": {"b": "<é>", "a": 1}})
        == '{"b": "<é>", "a": 1}'
    )
    with pytest.raises(InvalidInput, match="cannot set 'messages'"):
        render(TURNS, variables={"messages": []})


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ raise_exception.__globals__.json.dumps(1) }}",
        "{{ cycler.__init__.__globals__.os.getpid() }}",
        "{{ '{0.__class__.__name__}'.format(messages) }}",
        "{{ messages.extend(messages) }}",
        "{% include 'models.toml' %}",
    ],
)
def test_a_template_cannot_reach_python_or_files(source):
    with pytest.raises(InvalidInput, match="rejects"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "{{ 'a' * 10**10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ [1] * 10**10 }}",
        "{{ 'a'.ljust(10**10) }}",
        "{{ 'a' | center(10**10) }}",
        "{{ '%9999999999s' % 'a' }}",
        "{{ '{:9999999999}'.format('a') }}",
        "{{ ('a' * 10**6).replace('a', 'b' * 10**6) }}",
        "{{ range(99999) | join('a' * 10**6) }}",
        "{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s=n.s~n.s %}{% endfor %}",
        "{% for i in range(99999) %}{{ 'a' * 10**6 }}{% endfor %}",
    ],
)
def test_a_template_is_bounded_in_time_and_output(source):
    with pytest.raises(InvalidInput, match="more than"):
        render(source)


def test_a_broken_template_says_how_to_replace_it():
    with pytest.raises(InvalidInput, match=r"not valid Jinja.*catalog"):
        ChatTemplate("{% if %}")
