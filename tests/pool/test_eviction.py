from hypothesis import given, settings
from hypothesis import strategies as st

from cortexlite.pool.eviction import Occupant, choose_victims


def test_those_leaving_go_first_then_the_idle_then_the_busy_and_the_oldest_of_each():
    occupants = {
        "busy, old": Occupant(10, leaving=False, busy=True, last_used=1),
        "idle, new": Occupant(10, leaving=False, busy=False, last_used=3),
        "idle, old": Occupant(10, leaving=False, busy=False, last_used=2),
        "leaving": Occupant(10, leaving=True, busy=True, last_used=4),
    }
    assert choose_victims(occupants, 40) == []
    assert choose_victims(occupants, 39) == ["leaving"]
    assert choose_victims(occupants, 0) == ["leaving", "idle, old", "idle, new", "busy, old"]


@settings(derandomize=True)
@given(
    st.lists(st.builds(Occupant, st.integers(1, 99), st.booleans(), st.booleans(), st.integers())),
    st.integers(0, 300),
)
def test_the_rest_fit_and_the_last_victim_was_needed(occupants, allowance):
    victims = choose_victims(dict(enumerate(occupants)), allowance)
    rest = sum(each.memory for key, each in enumerate(occupants) if key not in victims)
    assert rest <= allowance
    assert not victims or rest + occupants[victims[-1]].memory > allowance
