from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cortexlite.worker.output.pipeline import TextPipeline
from cortexlite.worker.output.scanner import plain_text
from cortexlite.worker.output.stops import StopMatcher, Stops


def naive(text, stops):
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            return text[: end - max(map(len, ending))], max(ending, key=len)
    return text, None


def every_cutting(text):
    for count in range(len(text) + 1):
        for cuts in combinations(range(1, len(text)), count):
            yield [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def match(pieces, stops):
    matcher, sent = StopMatcher(Stops(stops)), ""
    for piece in pieces:
        sent += matcher.feed(piece)
        if matcher.matched is not None:
            break
    return sent + matcher.release(), matcher.matched


@pytest.mark.parametrize(
    ("text", "stops", "reply"),
    [
        ("aaab", ["aab"], "a"),
        ("abcdef", ["bcd", "abcde"], "a"),
        ("abcdef", ["abcde", "bcd"], "a"),
        ("xab", ["b", "ab"], "x"),
        ("abc", [""], "abc"),
        ("x\nObserv", ["\nObservation"], "x\nObserv"),
    ],
)
def test_known_cases_hold_however_the_text_is_cut(text, stops, reply):
    assert {match(pieces, stops)[0] for pieces in every_cutting(text)} == {reply}


@settings(max_examples=400)
@given(st.text("ab\n", max_size=8), st.lists(st.text("ab\n", max_size=4), max_size=5))
def test_every_cutting_gives_what_a_naive_search_gives(text, stops):
    assert {match(pieces, stops) for pieces in every_cutting(text)} == {naive(text, stops)}


@given(st.text("abc", max_size=12), st.lists(st.text("abc", min_size=1, max_size=5), max_size=4))
def test_only_a_tail_that_could_begin_a_stop_is_held(text, stops):
    matcher = StopMatcher(Stops(stops))
    sent = matcher.feed(text)
    if matcher.matched is None:
        tails = [text[i:] for i in range(len(text)) if any(s.startswith(text[i:]) for s in stops)]
        assert text.removeprefix(sent) == max(tails, key=len, default="")


@given(st.text("aé🦙", max_size=3), st.lists(st.text("aé🦙", max_size=2), max_size=2))
@settings(max_examples=40)
def test_bytes_may_be_cut_inside_a_character(text, stops):
    for pieces in every_cutting(text.encode()):
        pipeline, deltas = TextPipeline(0, plain_text, Stops(stops)), []
        for piece in pieces:
            if pipeline.stop is None:
                deltas += pipeline.push(piece)
        sent = "".join(delta.text for delta in deltas + pipeline.finish())
        assert (sent, pipeline.stop) == naive(text, stops)
