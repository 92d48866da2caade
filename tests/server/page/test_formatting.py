"""A reply's Markdown. `visit` fails a test whose page asks another host for anything."""

import pytest
from playwright.sync_api import expect

from tests.kit.page import PHONE, chats_with, contents, copied, say

CODE = 'if a < b:\n    print("<b>' + "x" * 80 + '</b>")'
REPLY = [
    "# Plan\n\n3. **Boil** water\n4. Add `tea`\n   - green\n\n",
    "| Kind | Minutes |\n|---|--:|\n| Green | 2 |\n\n",
    f"```python\n{CODE}\n```\n\n",
    '<img src="http://127.0.0.1:9/a" onerror="alert(1)"> ![A cup](http://127.0.0.1:9/b) ',
    "[Run](javascript:alert(1)) [Stop](/v1/models/stop)",
]


@pytest.fixture(scope="module")
def writer(says):
    return says(*REPLY)


def test_lists_tables_and_code_are_drawn_and_html_stays_text(visit, lab, writer):
    page = chats_with(visit(lab, size=PHONE), writer)
    say(page, "Tea?")
    for _ in ("as it came", "as it was stored"):
        reply = page.locator(".markdown")
        expect(reply).to_contain_text('<img src="http://127.0.0.1:9/a" onerror="alert(1)">')
        expect(reply.locator("ol[start='3'] > li strong")).to_have_text("Boil")
        expect(reply.locator("ol ul li")).to_have_text("green")
        expect(reply.locator("td").last).to_have_css("text-align", "right")
        expect(reply.get_by_role("link")).to_have_text(["[Image: A cup]"])
        expect(reply.locator("img, script, b")).to_have_count(0)
        expect(page.locator(".text")).to_be_hidden()
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        page.reload()
    assert copied(page, page.get_by_label("Copy code")) == CODE
    page.get_by_label("As written").check()
    expect(page.locator(".text span")).to_have_count(len(REPLY))
    expect(page.locator(".markdown")).to_be_hidden()
    assert contents(say(page, "More?"))[1] == "".join(REPLY)


def test_a_reply_without_formatting_keeps_its_coloured_tokens(visit, lab, says):
    page = chats_with(visit(lab), says("Well-known:", " 2 * 3", "\n\nYes."))
    with page.expect_response("**/v1/markdown"):
        say(page, "Hi")
    expect(page.locator(".markdown p")).to_have_count(2)
    expect(page.locator(".text")).to_be_visible()
    expect(page.get_by_label("As written")).to_be_hidden()
