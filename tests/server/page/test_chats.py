"""What the browser keeps: the list of chats, in any number of tabs, and earlier releases' chat."""

import json

import pytest
from playwright.sync_api import expect

from tests.kit import tiny
from tests.kit.images import parts, plain, saved, url
from tests.kit.page import chats_with, contents, fill, say

RED = saved(plain("red"))


def open_chat(page, title):
    page.get_by_label("Chats").select_option(label=title)


def test_work_is_kept_when_the_page_is_left(lab, says, visit):
    template = {"tokenizer.chat_template": "{# <think> #}" + tiny.TEMPLATE}
    model = says("<think>", "Hm.", "</think>", "Hel", "lo", metadata=template)
    page = chats_with(visit(lab), model)
    fill(page, "Seed", "7")
    say(page, "First")
    page.get_by_label("Message").fill("A draft")

    def by_the_reference():
        page.get_by_role("link", name="API reference").click()
        page.get_by_role("link", name="Playground").click()

    for leave in (page.reload, by_the_reference):
        leave()
        expect(page.locator(".choice details")).to_have_text("ReasoningHm.")
        expect(page.locator("#model")).to_have_value(model)
        expect(page.get_by_label("Seed")).to_have_value("7")
        expect(page.get_by_label("Message")).to_have_value("A draft")
    assert contents(say(page, "Second")) == ["First", "Hello", "Second"]


def test_no_tab_and_no_button_loses_a_chat_unasked(lab, hello, visit):
    one, two = visit(lab), visit(lab)
    for page, name in ((one, "One"), (two, "Two")):
        chats_with(page, hello).get_by_label("System prompt").fill(f"Be {name}.")
        say(page, name)
    one.reload()
    expect(one.locator(".question")).to_have_text(["One"])
    expect(one.get_by_label("System prompt")).to_have_value("Be One.")
    one.get_by_role("button", name="New chat").dblclick()
    expect(one.locator("#chats option")).to_have_text(["Untitled chat", "Two", "One"])

    # Both tabs now go on with the same chat.
    open_chat(one, "Two")
    expect(one.get_by_label("System prompt")).to_have_value("Be Two.")
    say(two, "Left")
    assert contents(say(one, "Right")) == ["Be Two.", "Two", "Hello", "Right"]
    expect(one.locator("#copy-notice")).to_contain_text("changed in another tab")
    expect(two.locator("#chats option")).to_have_text(["Two (copy)", "Two", "One"])
    for page, last in ((one, "Right"), (two, "Left")):
        page.reload()
        expect(page.locator(".question")).to_have_text(["Two", last])

    for answer, left in (("dismiss", ["Two (copy)"]), ("accept", ["Untitled chat"])):
        one.once("dialog", lambda dialog, answer=answer: getattr(dialog, answer)())
        one.get_by_label("Message").press("End")  # two clicks in a row would be a double click
        one.get_by_label("Delete this chat").click()
        expect(one.locator("#chats option")).to_have_text([*left, "Two", "One"])


@pytest.mark.parametrize("form_key", ["form-1", "form1"])
def test_the_chat_of_an_earlier_release_opens_whole(lab, eyes, visit, form_key):
    def chunks(index, text):
        return [{"index": index, "delta": {"content": text}, "finish_reason": "stop"}]

    turn = {"question": "Old", "images": [url(RED)], "settings": {"model": eyes, "n": 2}}
    turn |= {"state": "done", "picked": 1, "chunks": [chunks(0, "No"), chunks(1, "Yes")]}
    turn |= {"speed": "2 tokens at 9/s", "note": ""}
    form = {"values": [["system", "Be old."], ["max_tokens", "2"]], "model": eyes, "draft": "Half"}
    # This tab keeps the database open, as an earlier release's would.
    visit(lab, "/docs").evaluate(
        """([key, form, stored]) => new Promise((resolve) => {
          localStorage[key] = form;
          const opening = indexedDB.open("cortexlite", 1);
          opening.onupgradeneeded = () => {
            const store = opening.result.createObjectStore("page");
            for (const name in stored) store.put(stored[name], name);
          };
          opening.onsuccess = () => resolve(void (window.database = opening.result));
        })""",
        [form_key, json.dumps(form), {"turns": [turn], "attached": [url(RED)]}],
    )
    page = visit(lab)
    for _ in ("migrated", "reloaded"):
        expect(page.get_by_label("Message")).to_have_value("Half")
        expect(page.locator(".text")).to_have_text(["No", "Yes"])
        expect(page.locator("#chats option")).to_have_text(["Old"])
        page.reload()
    expect(page.locator("#model")).to_have_value(eyes)
    assert contents(say(page, "New")) == ["Be old.", parts(RED, "Old"), "Yes", parts(RED, "New")]


def test_a_browser_that_refuses_storage_says_so_and_keeps_chats_until_it_closes(
    lab, hello, context, visit
):
    context.add_init_script(
        """for (const name of ["localStorage", "sessionStorage", "indexedDB"]) {
          Object.defineProperty(window, name, { get() { throw new Error("Refused") } });
        }"""
    )
    page = chats_with(visit(lab), hello)
    say(page, "One")
    expect(page.locator("#unsaved")).to_contain_text("This chat is not saved")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".question")).to_have_count(0)
    open_chat(page, "One")
    expect(page.locator(".text")).to_have_text("Hello")
