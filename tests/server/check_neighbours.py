"""A small chat ends while the heaviest request of each kind is still under way.

`scripts/bench neighbours` says how much longer it takes.
"""

import pytest

from tests.kit import heavy
from tests.kit.server import begin, eventually


@pytest.fixture(scope="module")
def crowded(starters, tmp_path_factory):
    with heavy.serving(tmp_path_factory.mktemp("heavy")) as server:
        yield server


@pytest.mark.parametrize("kind", heavy.SLOW_KINDS)
def test_small_chats_overtake(crowded, kind):
    body = heavy.body(kind)
    model = body["model"]

    def small_chat():
        return crowded.ask("chat/completions", model=model, **heavy.SMALL)["choices"]

    def requests():
        return crowded.card(model)["worker"]["requests"]

    alone = small_chat()
    with begin(crowded, "/v1/chat/completions", body):
        eventually(requests)
        assert [small_chat() for _ in range(3)] == [alone] * 3
        assert requests()
    crowded.ask("models/stop", model=model)
