import re
from typing import get_args

import pytest

from cortexlite.ipc.errors import Topic
from tests.kit.server import Running, cortexlite, failure_line


def heading_that_it_points_to(message):
    (topic,) = re.findall(r"See 'cortexlite help (\w+)'", message)
    return cortexlite("help", topic).stdout.splitlines()[0]


def test_every_topic_is_listed():
    listed = re.findall(r"^cortexlite help (\w+)", cortexlite("help").stdout, re.MULTILINE)
    assert tuple(listed) == get_args(Topic)


@pytest.mark.parametrize("topic", get_args(Topic))
def test_a_topic_is_one_section_with_no_link_that_a_terminal_cannot_follow(topic):
    section = cortexlite("help", topic).stdout
    assert len(section.splitlines()) > 5
    assert "## " not in section
    assert "](" not in section


def test_errors_point_to_their_section(llama, lab):
    too_large = failure_line(cortexlite("serve", llama, "--memory=1MB", "--port=0"))
    assert heading_that_it_points_to(too_large) == "It does not fit"
    assert heading_that_it_points_to(failure_line(cortexlite("ps"))) == "A client cannot connect"
    too_long = lab.http.post("/v1/completions", json={"model": "llama", "prompt": [5] * 70_000})
    assert heading_that_it_points_to(too_long.text) == "The prompt is too long"


def test_a_commands_name_gets_its_flags_and_any_other_word_the_topics():
    assert cortexlite("help", "serve").stdout.strip() == cortexlite("serve", "-h").stdout.strip()
    assert "slow, memory" in failure_line(cortexlite("help", "speed"))


def test_the_first_mistakes_of_a_new_user_are_named(llama):
    with Running(llama, "--context=1000000", "--api-key=k") as server:
        assert "llama was trained for a context of" in server.log
        assert "an earlier cortexlite" in failure_line(cortexlite("serve", env=server.env))
        reply = server.http.post("/v1/v1/messages", headers={"x-api-key": "k"})
        assert "without /v1" in reply.text
        added = cortexlite(
            "add", llama, "--name=untold", env=server.env | {"CORTEXLITE_API_KEY": "x"}
        )
        assert "was not told of untold. The API key is missing" in added.stderr
    cortexlite("rm", "untold")
