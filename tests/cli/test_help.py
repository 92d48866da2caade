import re
from typing import get_args

import pytest

from cortexlite.ipc.errors import Topic
from tests.kit.server import cortexlite, failure_line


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
