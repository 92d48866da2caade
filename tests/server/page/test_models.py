"""Pulling, loading and unloading, and following a server that changes or goes away."""

import signal

from playwright.sync_api import expect

from tests.kit import tiny
from tests.kit.cards import Cards
from tests.kit.hub import Sized
from tests.kit.page import PHONE, come_back, double_click, posts, send
from tests.kit.server import Running, eventually


def pull(page, name):
    page.get_by_label("Model to pull").fill(name)
    page.keyboard.press("Enter")


def until(page, check):
    """Wait for something that the next poll shows."""
    eventually(lambda: come_back(page) or page.wait_for_timeout(100) or check())


def test_models_are_pulled_loaded_and_unloaded(visit, hub, llama):
    hub.repos = {f"acme/{n}": {"m.gguf": llama.read_bytes() + n.encode()} for n in ("a", "tiny")}
    with Running(env=hub.env) as server:
        page = visit(server, size=PHONE)
        row, pulled = page.locator("#models li", has_text="acme/tiny"), page.locator("#pulled")
        pull(page, "acme/wrong")
        until(page, page.get_by_text("no repo 'acme/wrong'").count)
        expect(page.locator("#pulls .alarm")).to_be_in_viewport(ratio=0.95)
        page.get_by_label("Dismiss acme/wrong").click()
        for news in ("is installed.", "was installed already."):
            pull(page, "acme/tiny")
            until(page, pulled.text_content)
            expect(pulled).to_have_text(f"acme/tiny {news}")
        expect(page.locator("#pulls li")).to_have_count(0)
        page.keyboard.press("Shift+Tab")
        page.keyboard.press("Enter")  # on Load
        expect(row).to_contain_text("CPU")
        expect(row.get_by_role("button", name="Unload")).to_be_focused()
        second_half = double_click(page, row.get_by_role("button", name="Unload"))
        expect(row).to_contain_text("not loaded")
        second_half()
        assert len(posts(page, "models/start")) == 1

        # Another client pulls and loads.
        hub.stall_at = 1000
        server.ask("models/pull", model="acme/a", background=True)
        until(page, page.get_by_label("Cancel acme/a").count)
        hub.resume.set()
        server.ask("models/start", model="acme/tiny")
        expect(row).to_contain_text("CPU")
        until(page, lambda: page.locator("#model option").count() == 2)
        expect(page.locator("#model")).to_have_value("acme/tiny")


def test_an_empty_server_offers_its_catalog_and_no_pull_ends_unasked(visit, hub, llama, tmp_path):
    names = ("a", "b", "gated")
    hub.repos = {f"acme/{n}": {"m.gguf": llama.read_bytes() + n.encode()} for n in names}
    hub.gated, hub.stall_at = {"acme/gated"}, 1000
    entry = "[models.{0}]\nsource = 'acme/{0}'\ndescription = 'A model'\ndownload_gb = 1.5\n"
    (catalog := tmp_path / "models.toml").write_text("".join(map(entry.format, names)))
    with Running("--catalog", catalog, env=hub.env) as server:
        page = visit(server)
        expect(page.locator("#welcome")).to_contain_text("about 1.5 GB")
        send(page, "Too soon")
        expect(page.locator("#problem")).to_contain_text("no chat model yet")
        button = {name: page.get_by_label(f"Pull {name}", exact=True) for name in names}
        second_half = double_click(page, button["a"])
        places = [each.bounding_box() for each in page.locator("#catalog li").all()]
        until(page, page.get_by_text("of memory").count)
        second_half()
        assert [each.bounding_box() for each in page.locator("#catalog li").all()] == places
        button["b"].focus()
        button["b"].evaluate("button => [button.click(), button.click()]")  # as Enter twice does
        button["gated"].click()
        until(page, page.get_by_text("is gated").count)
        assert [body["model"] for body in posts(page, "models/pull")] == list(names)
        assert posts(page, "models/cancel") == []
        page.reload()
        expect(page.get_by_role("progressbar")).to_have_count(2)
        page.get_by_label("Cancel a").click()
        expect(button["a"]).to_be_visible()
    with Running("--catalog", catalog, f"--port={server.address[1]}", env=hub.env):
        come_back(page)
        expect(page.locator("#catalog li[data-name=b]")).to_contain_text("Interrupted")
        expect(button["a"]).to_be_visible()
        send(page, "Too soon")
        expect(page.locator("#problem")).to_contain_text("no chat model yet")
        hub.resume.set()
        page.get_by_label("Resume b").click()
        until(page, page.locator("#models li").count)
        expect(page.locator("#model")).to_have_value("b")
        expect(page.locator("#problem")).to_be_empty()


def test_a_pull_shows_the_speed_that_the_server_measured(lab, visit):
    library = lab.http.get("/v1/library").json()
    progress = {"status": "downloading", "file": "m.gguf", "completed": 10**7, "total": 10**8}
    library["pulls"] = [
        {"id": str(speed), "progress": progress, "bytes_per_second": speed}
        for speed in (1_250_000, 40_000)
    ]
    page = visit(lab)
    page.route("**/library", lambda route: route.fulfill(json=library))
    come_back(page)
    speeds = [f"10 MB of 100 MB · {speed}" for speed in ("1.25 MB/s", "40 kB/s")]
    expect(page.locator("#pulls small")).to_have_text(speeds)


def test_a_bad_model_is_named_until_it_is_mended_and_a_failed_load_is_in_view(
    visit, llama, tmp_path
):
    (cut := tmp_path / "cut.gguf").write_bytes(llama.read_bytes()[:-5000])
    tiny.random_model(tmp_path / "holed.gguf", change=lambda t: t.pop("blk.0.attn_q.weight"))
    with Running("--models-dir", tmp_path) as server:
        page = visit(server, size=PHONE)
        (bad,) = server.http.get("/v1/library").json()["problems"]
        expect(page.locator("#problems b")).to_contain_text("cut")
        expect(page.locator("#problems .alarm")).to_have_text(bad["problem"])
        page.get_by_label("Load holed").click()
        expect(page.locator("#models [data-name=holed] .alarm")).to_be_in_viewport(ratio=0.95)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        cut.write_bytes(llama.read_bytes())
        tiny.random_model(tmp_path / "holed.gguf", seed=1)
        until(page, page.get_by_label("Load cut").count)
        expect(page.locator("aside .alarm:not(:empty)")).to_have_count(0)


def test_the_key_box_and_the_notice_of_absence_go_when_their_cause_does(visit, llama):
    with Running(key="k3y") as server:
        page, port = visit(server), f"--port={server.address[1]}"
        away, unlock = page.locator("#away"), page.locator("#unlock")
        expect(unlock).to_be_visible()
    page.keyboard.type("k3y\n")
    expect(away).to_be_visible()
    with Running(llama, port) as server:
        expect(away).to_be_hidden()
        expect(unlock).to_be_hidden()
        place = page.get_by_label("Unload llama").bounding_box()
        (worker := server.worker("llama")).suspend()
        send(page, "This keeps the server draining.")
        expect(page.locator(".note")).to_contain_text("Reading the prompt")
        eventually(lambda: server.card("llama")["worker"]["requests"])
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.http.get("/health").status_code == 503)
        page.get_by_label("Unload llama").click()
        expect(away).to_be_visible()
        assert page.get_by_label("Unload llama").bounding_box() == place
        worker.kill()
    with Running(llama, port):
        come_back(page)
        expect(away).to_be_hidden()
        expect(page.locator("aside")).not_to_contain_text("shutting down")
        expect(page.locator("#problem")).to_be_empty()


def test_it_says_where_a_model_lies_and_why(visit, llama, tmp_path):
    with Running(llama, "--gpu-layers=2", env=Cards(tmp_path, 4096).env) as server:
        row = visit(server).get_by_role("listitem").filter(has_text="CARD0 (virtual card), 2 of 3")
        expect(row).to_contain_text("The GPU's layers were asked for.")


def test_a_search_leads_to_a_repos_sizes_and_to_a_pull(visit, hub, llama):
    files = {"m-Q4_K_M.gguf": llama.read_bytes(), "m-F16.gguf": Sized(9000)}
    hub.repos = {"acme/tiny-GGUF": files, "acme/other-GGUF": files}
    with Running("--memory=4GB", env=hub.env) as server:
        page = visit(server, size=PHONE)
        suggested = page.locator("#catalog li", has_text="Suggested for chat and images")
        expect(suggested).to_contain_text("qwen3.5-2b")
        expect(page.locator("#catalog li", has_text="llama3.3")).to_contain_text("too large")
        page.get_by_label("Model to pull").fill("tiny acme")
        page.get_by_role("button", name="Search").click()
        expect(page.locator("#found li")).to_have_count(1)
        page.get_by_label("Sizes acme/tiny-GGUF").press("Enter")
        sizes = ["1 MB · fits · the default", "9000.0 GB · too large for this machine"]
        expect(page.locator("#found small")).to_have_text(sizes)
        assert hub.fetched == []
        page.get_by_label("Pull acme/tiny-GGUF:Q4_K_M").click()
        until(page, page.locator("#models li", has_text="acme/tiny-GGUF").count)
