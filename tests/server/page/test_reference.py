"""The API's reference page."""

import json
import subprocess

from playwright.sync_api import expect

from cortexlite.server.app import ROUTES
from tests.kit.page import PHONE, copied


def opened(page, path):
    route = page.locator("#routes > details").filter(has=page.get_by_text(path, exact=True))
    route.locator("summary").first.click()
    return route


def test_it_lists_every_route_with_its_fields_and_their_nested_types(lab, visit):
    page = visit(lab, "/docs/", PHONE)
    expect(page.locator("#routes > details")).to_have_count(len(ROUTES))
    chat = opened(page, "/v1/chat/completions")
    expect(chat.locator("th").nth(1)).to_have_text("messages required")
    expect(chat.locator("tr", has_text="independent choices")).to_contain_text(
        "≤ 128)Default: 1. Example: 3"
    )
    expect(chat.get_by_text("Stream events")).to_be_visible()
    expect(opened(page, "/v1/embeddings").locator(".kind").nth(1)).to_have_text(
        "string or array of [string or integer or array of [integer]]"
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    shades = set()
    for scheme in ("light", "dark"):
        page.locator("html").evaluate("(root, scheme) => root.style.colorScheme = scheme", scheme)
        shades.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(shades) == 2


def test_a_copied_example_runs_on_the_models_that_are_served(server, visit):
    page = visit(server, "/docs")
    fields = {"/v1/chat/completions": "choices", "/v1/embeddings": "data", "/v1/rerank": "results"}
    for path, field in (fields | {"/v1/models": "data"}).items():
        command = copied(page, opened(page, path).get_by_role("button").last)
        assert json.loads(subprocess.check_output(["bash", "-c", command]))[field]
