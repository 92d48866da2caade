"""The playground and the reference page, in Chromium."""

import os
import shutil
import subprocess
import sys

import msgspec
import pytest
from playwright.sync_api import expect, sync_playwright

from cortexlite.server.app import ROUTES
from tests.kit import tiny
from tests.kit.cards import Cards
from tests.kit.images import parts, plain, saved
from tests.kit.server import CHAT, Running

expect.set_options(timeout=30_000)
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "Install Chromium, or name a browser in CHROMIUM."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def visit(browser):
    """Open a server's page. It must break no policy, throw nothing and call no other server."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], has_touch=True)
    page, complaints = context.new_page(), []
    page.on("pageerror", complaints.append)
    page.on(
        "console", lambda line: "Content Security" in line.text and complaints.append(line.text)
    )

    def open_page(server, path="/"):
        page.on("request", lambda r: r.url.startswith(server.url) or complaints.append(r.url))
        policy = page.goto(server.url + path).headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "unsafe" not in policy
        return page

    yield open_page
    context.close()
    assert complaints == []


def say(page, text):
    """Send by keyboard, wait for the whole reply, and return the request."""
    turns = page.locator(".speed:not(:empty)")
    before = turns.count()
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    expect(turns).to_have_count(before + 1)
    expect(page.locator("#send")).to_have_text("Send")
    return sent.value.post_data_json


def test_choices_stand_side_by_side_and_the_chat_goes_on_from_the_one_picked(server, visit):
    page = visit(server)
    expect(page.locator("#model")).to_have_value(CHAT)
    for label, value in {"Choices": "3", "Max tokens": "12", "Seed": "7", "Stops": "a\\nb"}.items():
        page.get_by_label(label).fill(value)
    page.get_by_label("Temperature").fill("1.5")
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
    assert int(page.locator(".speed").last.inner_text().split(" · ")[2].split()[0]) > 30


def test_with_a_key_output_stays_text_and_copied_requests_run(visit, tmp_path):
    model = tiny.scripted(tmp_path / f"{MARKUP}.gguf", [MARKUP, b"\xf0\x9f", b"\xa6\x99"])
    with Running(model, key="k3y") as server:
        page = visit(server)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        for wrong, said in (("key", "wrong"), ("k3y\u200b", "invisible")):
            page.keyboard.insert_text(wrong)
            page.keyboard.press("Enter")
            expect(page.locator("#unlock")).to_contain_text(said)
        page.keyboard.type("k3y\n")
        expect(page.locator("#models b")).to_have_text(MARKUP)
        page.get_by_label("Top-k").fill("5")
        say(page, 'It\'s $(exit 1) `x` "quoted" \\ <b>')
        assert page.locator(".text").text_content() == MARKUP + "🦙"
        assert page.locator("main img, main b, aside img").count() == 0
        for kind, runner in (("curl", "bash"), ("Python", sys.executable)):
            page.get_by_role("button", name=f"Copy as {kind}").click()
            expect(page.locator("#copied")).to_have_text("Copied")
            code = page.evaluate("navigator.clipboard.readText()")
            assert "k3y" not in code
            env = os.environ | {"CORTEXLITE_API_KEY": "k3y"}
            assert MARKUP in subprocess.check_output([runner, "-c", code], env=env, text=True)


def test_models_are_pulled_loaded_and_unloaded(visit, hub, llama):
    hub.repos["acme/tiny"] = {"tiny.gguf": llama.read_bytes()}
    with Running(env=hub.env) as server:
        page = visit(server)
        page.get_by_label("Model to pull").fill("acme/wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#pulls")).to_contain_text("no repo 'acme/wrong'")
        page.get_by_label("Model to pull").fill("acme/tiny")
        page.keyboard.press("Enter")
        page.get_by_label("Load acme/tiny", exact=True).press("Enter")
        expect(page.locator("#models li")).to_contain_text("CPU")
        page.keyboard.press("Enter")
        expect(page.locator("#models li")).to_contain_text("not loaded")
        server.ask("models/start", model="acme/tiny")
        expect(page.locator("#models li")).to_contain_text("CPU")


def test_escape_stops_a_reply_and_a_refused_message_is_not_lost(server, visit):
    page = visit(server)
    expect(page.locator("#model")).to_have_value(CHAT)
    page.get_by_label("Message").fill("word " * 3000)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("prompt is too long")
    expect(page.get_by_label("Message")).to_have_value("word " * 3000)
    page.get_by_label("Choices").fill("128")
    page.get_by_label("Message").fill("Tell a long story.")
    page.keyboard.press("Enter")
    expect(page.locator(".text span").first).to_be_attached()
    page.keyboard.press("Escape")
    expect(page.locator("#send")).to_have_text("Send")
    expect(page.locator(".note")).to_contain_text("Stopped")


def test_the_reference_lists_every_route_in_light_and_dark(lab, visit):
    page = visit(lab, "/docs/")
    page.set_viewport_size({"width": 360, "height": 700})
    expect(page.locator("#routes > details")).to_have_count(len(ROUTES))
    page.get_by_text("/v1/chat/completions").click()
    expect(page.locator("th").nth(1)).to_have_text("messages required")
    expect(page.locator("tr", has_text="independent choices")).to_contain_text(
        "≤ 128)Default: 1. Example: 3"
    )
    expect(page.get_by_text("Stream events")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    shades = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        shades.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(shades) == 2


def test_each_request_field_is_explained_with_an_example_of_its_type(lab):
    schemas = lab.http.get("/openapi.json").json()["components"]["schemas"]
    for body in {route.body for route in ROUTES if route.body}:
        for field in msgspec.structs.fields(body):
            described = schemas[body.__name__]["properties"][field.name]
            assert described.get("description"), (body, field.name)
            for example in described.get("examples", ()):
                msgspec.convert(example, field.type, str_keys=True)


def test_work_is_kept_and_a_tokens_odds_are_reached_by_keyboard_and_touch(lab, says, visit):
    template = {"tokenizer.chat_template": "{# <think> #}" + tiny.TEMPLATE}
    model = says("<think>", "Hm.", "</think>", "Hel", "lo", metadata=template)
    page = visit(lab)
    page.get_by_label("Model", exact=True).select_option(model)
    page.get_by_label("Seed").fill("7")
    say(page, "First")
    page.get_by_label("Message").fill("A draft")
    for leave in (page.reload, lambda: (page.get_by_text("API reference").click(), page.go_back())):
        leave()
        expect(page.locator(".choice details")).to_have_text("ReasoningHm.")
        expect(page.locator("#model")).to_have_value(model)
        expect(page.get_by_label("Seed")).to_have_value("7")
        expect(page.get_by_label("Message")).to_have_value("A draft")
    page.get_by_label("Message").press("Shift+Tab")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#odds")).to_contain_text('"lo" 100.0%')
    page.locator(".text span").first.tap()
    expect(page.locator("#odds")).to_contain_text('"Hel" 100.0%')
    assert [turn["content"] for turn in say(page, "Second")["messages"]] == [
        "First",
        "Hello",
        "Second",
    ]


def test_a_waiting_reply_is_followed_copied_and_retried_when_the_server_is_back(visit, tmp_path):
    model = tiny.scripted(tmp_path / "m.gguf", ["Hel", "lo"])
    with Running(model, "--context=256") as server:
        page, worker = visit(server), server.worker("m")
        expect(page.locator("#model")).to_have_value("m")
        worker.suspend()
        page.get_by_label("Message").fill("ab\n" * 46)
        page.locator("#send").dblclick()
        expect(page.locator(".note")).to_contain_text("Reading the prompt")
        expect(page.locator(".note")).to_be_in_viewport()
        page.get_by_label("Message").fill("Another")
        page.get_by_role("button", name="Copy as curl").click()
        copied = page.evaluate("navigator.clipboard.readText()")
        assert ('"logprobs":true' in copied, "Another" in copied) == (True, False)
        server.process.kill()
        worker.kill()
        expect(page.locator("#away")).to_be_visible()
    with Running(model, "--context=256", f"--port={server.address[1]}"):
        expect(page.locator("#away")).to_be_hidden()
        page.get_by_role("button", name="Retry").click()
        expect(page.locator(".text")).to_have_text("Hello")
        expect(page.locator(".text")).to_be_in_viewport()
        expect(page.locator("#send")).to_have_text("Send")
        page.get_by_label("Message").fill("c" * 100)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("Start a new chat")


def test_an_empty_server_offers_its_catalog_and_no_pull_ends_unasked(visit, hub, llama, tmp_path):
    hub.repos = {
        f"acme/{n}": {"m.gguf": llama.read_bytes() + n.encode()} for n in ("a", "b", "gated")
    }
    hub.gated, hub.stall_at = {"acme/gated"}, 1000
    entry = "[models.{0}]\nsource = 'acme/{0}'\ndownload_gb = 1.5\n"
    (catalog := tmp_path / "models.toml").write_text(
        "".join(map(entry.format, ("a", "b", "gated")))
    )
    with Running("--catalog", catalog, env=hub.env) as server:
        page = visit(server)
        expect(page.locator("#welcome")).to_contain_text("about 1.5 GB")
        for name in ("a", "b", "gated"):
            page.get_by_label(f"Pull {name}", exact=True).click()
            expect(page.locator("#pulls b").get_by_text(name, exact=True)).to_be_visible()
        page.reload()
        expect(page.locator("#pulls progress")).to_have_count(2)
        expect(page.locator("#pulls")).to_contain_text("is gated")
        page.get_by_label("Cancel a").click()
        expect(page.locator("#pulls progress")).to_have_count(1)
        hub.resume.set()
        expect(page.locator("#model")).to_have_value("b")
        expect(page.locator("#models li")).to_have_count(1)


def test_images_are_picked_pasted_and_dropped(visit, tmp_path):
    (file := tmp_path / "red.png").write_bytes(saved(plain("red")))
    with Running(tiny.seeing(tmp_path / "eyes")) as server:
        page = visit(server)
        page.get_by_label("Max tokens").fill("2")
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Image").click()
        chooser.value.set_files(file)
        page.evaluate(
            """(bytes) => {
              const data = new DataTransfer();
              data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
              dispatchEvent(new ClipboardEvent("paste", { clipboardData: data }));
              dispatchEvent(new DragEvent("drop", { dataTransfer: data }));
            }""",
            list(file.read_bytes()),
        )
        expect(page.locator("#attached img")).to_have_count(3)
        content = say(page, "?")["messages"][0]["content"]
        assert content == parts(*[file.read_bytes()] * 3, "?")
        page.reload()
        expect(page.locator("#turns img")).to_have_count(3)


def test_it_says_where_a_model_lies_and_why(visit, llama, tmp_path):
    with Running(llama, "--gpu-layers=2", env=Cards(tmp_path, 4096).env) as server:
        row = visit(server).get_by_role("listitem").filter(has_text="CARD0 (virtual card), 2 of 3")
        expect(row).to_contain_text("The GPU's layers were asked for.")
