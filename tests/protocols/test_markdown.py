import msgspec
from hypothesis import given
from hypothesis import strategies as st

from cortexlite.ipc import limits
from cortexlite.protocols.markdown import Element, parse

INERT = {"div", "p", "ul", "ol", "li", "blockquote", "hr", "pre", "code", "strong", "em", "s", "a"}
INERT |= {"span", "table", "thead", "tbody", "tr", "th", "td", *(f"h{n}" for n in range(1, 7))}
MARKS = ["<img src=x>", "<script>", "![a](", "[a](", "javascript:b", "//h/", "https://h", ")", "<"]
MARKS += [">", "*", "`", "```", "|", "-", "\n", " ", "1. ", "# ", "&lt;", "[a]: ", "~~"]


def walk(element, depth=0):
    yield element, depth
    for child in element.children:
        if isinstance(child, Element):
            yield from walk(child, depth + 1)


@given(st.lists(st.sampled_from(MARKS), max_size=30).map("".join))
def test_no_text_makes_an_element_that_runs_or_loads_anything(text):
    for element, _ in walk(parse(text)):
        assert element.tag in INERT
        assert element.href is None or element.href.startswith("https://")


def test_deep_nesting_keeps_its_text():
    tree = parse("*a " * 3000 + "core" + " a*" * 3000)
    assert max(depth for _, depth in walk(tree)) < 2 * limits.MARKDOWN_DEPTH
    assert b"core" in msgspec.json.encode(tree)


def test_a_small_text_cannot_make_a_vast_tree():
    wide = "|a" * 250 + "|\n" + "|-" * 250 + "|\n" + "x\n" * 250
    repeated = f"[a]: https://h/{'x' * 5000}\n\n" + "[a] " * 1000
    for text in (wide, repeated):
        assert len(msgspec.json.encode(parse(text))) < 10 * len(text)
