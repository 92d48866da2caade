"""Sending, stopping and retrying, and what the page says when it cannot."""

import json
import os
import subprocess
import sys

from playwright.sync_api import expect

from tests.kit import tiny
from tests.kit.images import parts, plain, saved
from tests.kit.page import (
    PHONE,
    chats_with,
    come_back,
    contents,
    copied,
    double_click,
    fill,
    give,
    posts,
    say,
    send,
)
from tests.kit.server import CHAT, Running, user

MARKUP = "<img src=x onerror=alert(1)>"
RED = saved(plain("red"))


def curl_body(page):
    return json.loads(copied(page, page.get_by_text("Copy as curl")).splitlines()[-2])


def test_choices_stand_side_by_side_and_the_chat_goes_on_from_the_one_picked(server, visit):
    page = visit(server)
    expect(page.locator("#model")).to_have_value(CHAT)
    for label, value in {"Choices": "3", "Max tokens": "12", "Seed": "7", "Stops": "a\\nb"}.items():
        fill(page, label, value)
    fill(page, "Temperature", "1.5")
    sent = say(page, "Tell a story.")
    assert sent["stop"] == ["a\nb"]
    texts = page.locator(".text").all_text_contents()
    again = server.ask("chat/completions", **sent | {"stream": False})
    assert texts == [choice["message"]["content"] for choice in again["choices"]]
    assert len({card.bounding_box()["y"] for card in page.locator(".choice").all()}) == 1
    assert page.locator(".text span").count() == again["usage"]["completion_tokens"]
    assert page.locator(".text .p4").count() > 0
    page.get_by_role("radio").first.press("ArrowRight")
    assert say(page, "Go on.")["messages"][1]["content"] == texts[1]
    assert int(page.locator(".speed").last.inner_text().split(" · ")[-1].split()[0]) > 30


def test_with_a_key_output_stays_text_and_copied_requests_run(visit, tmp_path):
    model = tiny.scripted(tmp_path / f"{MARKUP}.gguf", [MARKUP, b"\xf0\x9f", b"\xa6\x99"])
    with Running(model, key="k3y") as server:
        page = visit(server)
        expect(page.locator("#unlock")).to_be_visible()
        send(page, "Too soon")
        expect(page.get_by_placeholder("API key")).to_be_focused()
        expect(page.get_by_label("Message")).to_have_value("Too soon")
        expect(page.locator("#problem")).to_be_empty()
        for wrong, said in (("key", "wrong"), ("k3y\u200b", "invisible")):
            page.keyboard.insert_text(wrong)
            page.keyboard.press("Enter")
            expect(page.locator("#unlock")).to_contain_text(said)
        page.keyboard.type("k3y\n")
        expect(page.locator("#models b")).to_have_text(MARKUP)
        fill(page, "Top-k", "5")
        say(page, 'It\'s $(exit 1) `x` "quoted" \\ <b>')
        assert page.locator(".text").text_content() == MARKUP + "🦙"
        assert page.locator("main img, main b, aside img").count() == 0
        for kind, runner in (("curl", "bash"), ("Python", sys.executable)):
            code = copied(page, page.get_by_text(f"Copy as {kind}"))
            assert "k3y" not in code
            env = os.environ | {"CORTEXLITE_API_KEY": "k3y"}
            assert MARKUP in subprocess.check_output([runner, "-c", code], env=env, text=True)


def test_copied_code_has_the_settings_as_they_stand_even_on_plain_http(lab, hello, visit):
    page = chats_with(visit(lab), hello)
    fill(page, "Seed", "7")
    say(page, "First")
    fill(page, "Seed", "8")
    body = curl_body(page)
    assert (body["seed"], contents(body)) == (8, ["First"])
    page.get_by_label("Message").fill("Second")
    page.evaluate(
        """() => {
          window.clipboard = navigator.clipboard;
          Object.defineProperty(navigator, "clipboard", { value: undefined });
        }"""
    )
    page.get_by_text("Copy as curl").click()
    body = json.loads(page.evaluate("clipboard.readText()").splitlines()[-2])
    assert body.items() <= say(page, "Second").items()
    fill(page, "Seed", str(2**53 + 1))  # JavaScript would send another number
    send(page, "Third")
    expect(page.get_by_label("Seed")).to_be_focused()


def test_escape_stops_a_reply_and_its_text_is_sent_with_the_next(server, visit):
    page = chats_with(visit(server), CHAT)
    fill(page, "Choices", "128")
    send(page, "Tell a long story.")
    expect(page.locator(".text").first).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(page.locator("#send")).to_have_text("Send")
    expect(page.locator(".note")).to_contain_text("Stopped")
    page.get_by_label("Message").fill("Go on.")
    assert contents(curl_body(page))[1] == page.locator(".text").first.text_content()


def test_what_does_not_fit_is_named_with_its_numbers_and_is_not_lost(lab, says, visit):
    model = says("Hel", "lo", metadata={"llama.context_length": 256})
    page, count = (
        chats_with(visit(lab), model),
        lambda *messages: lab.ask("tokenize", model=model, messages=list(messages))["count"],
    )
    problem, message = page.locator("#problem"), page.get_by_label("Message")
    first, long, fits = "a" * 120, "b" * 300, "c" * 130
    say(page, first)
    send(page, long)
    expect(problem).to_contain_text(f"This message has {count(*user(long))} tokens")
    expect(problem).to_contain_text("holds 256, the reply included. Shorten the message")
    expect(message).to_have_value(long)
    page.get_by_label("System prompt").fill(first)
    expect(problem).to_be_empty()
    send(page, fits)
    expect(problem).to_contain_text("The system prompt and this message have")
    page.get_by_label("System prompt").fill("")
    send(page, fits)
    whole = count(*user(first), {"role": "assistant", "content": "Hello"}, *user(fits))
    expect(problem).to_contain_text(f"This chat is full: with this message it has {whole} tokens")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".question")).to_have_count(0)
    expect(message).to_have_value(fits)
    assert contents(say(page, fits)) == [fits]


def test_turns_that_the_model_does_not_see_are_marked(visit, tmp_path):
    tiny.scripted(tmp_path / "m.gguf", ["Hel", "lo"], metadata={"llama.context_length": 256})
    (catalog := tmp_path / "models.toml").write_text(
        f"[models.m]\nsource = '{tmp_path / 'm.gguf'}'\ntruncate = true\n"
    )
    with Running("m", "--catalog", catalog) as server:
        page, worker = chats_with(visit(server), "m"), server.worker("m")
        note = page.locator(".note").last
        worker.suspend()
        send(page, "Stopped early")
        expect(note).to_contain_text("Reading the prompt")
        page.get_by_label("Message").fill("A draft")
        second_half = double_click(page, page.locator("#send"))
        expect(note).to_contain_text("Stopped. This turn has no reply, so it is left out")
        second_half()
        expect(page.get_by_label("Message")).to_have_value("A draft")
        worker.resume()
        page.get_by_label("Stops").fill("Hel")
        assert contents(say(page, "No reply")) == ["No reply"]
        expect(note).to_contain_text("left out")
        page.get_by_label("Stops").fill("")
        assert contents(say(page, "a" * 150)) == ["a" * 150]
        expect(note).to_be_hidden()
        say(page, "b" * 150)
        expect(note).to_contain_text("The model did not see the oldest turns")


def test_a_retry_that_fails_keeps_the_partial_reply(lab, says, hello, visit):
    small = says("No", metadata={"llama.context_length": 64})
    page = chats_with(visit(lab), hello)
    # The stream ends after its first word, as when a server is killed.
    chunk = {"choices": [{"index": 0, "delta": {"content": "Partial"}, "finish_reason": None}]}
    page.route("**/completions", lambda r: r.fulfill(body=f"data: {json.dumps(chunk)}\n\n"))
    send(page, "a" * 300)
    expect(page.locator(".note")).to_contain_text("went away")
    page.unroute("**/completions")
    page.route("**/completions", lambda route: route.fulfill(status=500, body="<html>"))
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("#problem")).to_contain_text("A proxy in front of the server answered")
    page.unroute("**/completions")
    chats_with(page, small).get_by_role("button", name="Retry").click()
    expect(page.locator("#problem")).to_contain_text("Shorten the message")
    page.reload()
    expect(page.locator(".text")).to_have_text("Partial")
    assert contents(say(chats_with(page, hello), "Go on"))[1:] == ["Partial", "Go on"]


def test_a_waiting_reply_is_followed_and_retried_when_the_server_is_back(visit, tmp_path):
    model = tiny.scripted(tmp_path / "m.gguf", ["Hel", "lo"])
    with Running(model) as server:
        page, worker = chats_with(visit(server), "m"), server.worker("m")
        worker.suspend()
        page.get_by_label("Message").fill("ab\n" * 46)
        page.locator("#send").dblclick()
        expect(page.locator(".note")).to_contain_text("Reading the prompt")
        expect(page.locator(".note")).to_be_in_viewport()
        assert len(posts(page, "chat/completions")) == 1
        page.reload()
        expect(page.locator(".note")).to_contain_text("Stopped, because the page was left.")
        page.get_by_role("button", name="Retry").click()
        expect(page.locator(".note")).to_contain_text("Reading the prompt")
        server.process.kill()
        worker.kill()
        expect(page.locator("#away")).to_be_visible()
    with Running(model, f"--port={server.address[1]}"):
        come_back(page)
        expect(page.locator("#away")).to_be_hidden()
        page.get_by_role("button", name="Retry").press("Enter")
        expect(page.locator(".text")).to_have_text("Hello")
        expect(page.locator(".text")).to_be_in_viewport()


def test_a_tokens_odds_are_reached_by_pointer_and_keyboard_and_stay_in_view(lab, says, visit):
    words = [f"word{number}\n" for number in range(40)]
    page = chats_with(visit(lab, size=PHONE), says(*words))
    say(page, "Count")
    tokens, odds = page.locator(".text span"), page.locator("#odds")
    page.locator("#turns").evaluate("log => log.scrollTop = 200")
    log = page.locator("#turns").bounding_box()
    x, y = tokens.first.bounding_box()["x"] + 10, log["y"] + log["height"] - 12
    lowest = page.evaluate(
        "([x, y]) => [0, 8].map((up) => document.elementFromPoint(x, y - up))"
        ".findIndex((found) => found.tagName === 'SPAN')",
        [x, y],
    )
    y -= 8 * lowest
    word = page.evaluate("([x, y]) => document.elementFromPoint(x, y).textContent", [x, y])
    page.mouse.click(x, y)
    expect(odds).to_contain_text(f"{json.dumps(word)} 100.0%")
    assert page.locator("#turns").bounding_box() == log
    page.get_by_label("Message").press("Shift+Tab")
    for key, steps, end in (("ArrowLeft", 1, 0), ("ArrowRight", 39, 39), ("ArrowLeft", 30, 9)):
        for _ in range(steps):
            page.keyboard.press(key)
        expect(odds).to_contain_text(f"{json.dumps(words[end])} 100.0%")
        for shown in (odds, tokens.nth(end)):
            expect(shown).to_be_in_viewport(ratio=0.95)


def test_images_are_picked_pasted_and_dropped_and_a_phone_still_shows_the_chat(
    lab, eyes, visit, tmp_path
):
    (file := tmp_path / "red.png").write_bytes(RED)
    page = chats_with(visit(lab, size=PHONE), eyes)
    fill(page, "Max tokens", "2")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image").click()
    chooser.value.set_files(file)
    expect(page.locator("#attached img")).to_have_count(1)
    give(page, "paste", [("a.png", "image/png", RED)])
    others = [("notes.txt", "text/plain", b"Hi"), ("fake.png", "image/png", b"Hi")]
    give(page, "drop", [("b.png", "image/png", RED), *others])
    expect(page.locator("#attached img")).to_have_count(3)
    expect(page.locator("#problem")).to_contain_text("Not attached: notes.txt, fake.png.")
    for part in ("#problem", "#attached", "#message", "#send", "#model"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.95)
    assert page.locator("#turns").bounding_box()["height"] > PHONE["height"] / 4
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert contents(say(page, "?")) == [parts(RED, RED, RED, "?")]
    page.reload()
    expect(page.locator("#turns img")).to_have_count(3)


def test_an_image_that_cannot_be_sent_is_named_with_a_way_out(lab, eyes, hello, visit):
    page = chats_with(visit(lab), eyes)
    problem = page.locator("#problem")
    fill(page, "Max tokens", "8")
    fill(page, "Temperature", "0")
    # A browser shows a BMP whatever its name, and the server takes none.
    files = [("red.png", RED), ("old.png", saved(plain("red", (8, 8)), "BMP"))]
    give(page, "drop", [(name, "image/png", data) for name, data in files])
    expect(page.locator("#attached img")).to_have_count(2)
    send(chats_with(page, hello), "?")
    expect(problem).to_contain_text("or send the message without red.png")
    send(chats_with(page, eyes), "?")
    expect(problem).to_contain_text("old.png is damaged")
    expect(problem).to_contain_text("Send the message without old.png")
    page.get_by_label("Remove old.png").click()
    expect(problem).to_be_empty()
    say(page, "?")
    send(chats_with(page, hello), "And now?")
    expect(problem).to_contain_text(f"{hello} cannot see images, and this chat has red.png. Choose")
    expect(page.get_by_label("Message")).to_have_value("And now?")
