"""These tests run in Chromium, or in the Firefox that FIREFOX names, as scripts/platforms does."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.kit import tiny

expect.set_options(timeout=30_000)

# Firefox's protocol gives a test neither a request's body nor a broken policy.
_WATCH = """
window.posts = [];
const send = fetch;
window.fetch = (path, options) => {
  if (options.body) posts.push([path, JSON.parse(options.body)]);
  return send(path, options);
};
addEventListener("securitypolicyviolation", (event) => reportError(new Error(event.blockedURI)));
"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        if firefox := os.environ.get("FIREFOX"):
            yield playwright.firefox.launch(
                channel="moz-firefox",  # a stock Firefox, over WebDriver BiDi
                executable_path=shutil.which(firefox),
                firefox_user_prefs={"dom.events.testing.asyncClipboard": True},
            )
        else:
            names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
            path = next(filter(None, map(shutil.which, names)), None)
            assert path, "Install Chromium, or name a browser in CHROMIUM."
            yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def context(browser):
    context = browser.new_context()
    if browser.browser_type.name == "chromium":
        context.grant_permissions(["clipboard-read", "clipboard-write"])
    context.add_init_script(_WATCH)
    yield context
    context.close()


@pytest.fixture
def visit(context):
    """Open a page in a new tab. It must break no policy, throw nothing and call no other host."""
    complaints = []

    def open_page(server, path="/", size=None):
        page = context.new_page()
        page.on("pageerror", lambda error: complaints.append(error))
        own = (server.url, "data:")
        page.on("request", lambda r: r.url.startswith(own) or complaints.append(r.url))
        if size:
            page.set_viewport_size(size)
        policy = page.goto(server.url + path).headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "unsafe" not in policy
        return page

    yield open_page
    assert complaints == []


@pytest.fixture(scope="session")
def hello(says):
    """A model of `lab`'s that says Hello."""
    return says("Hel", "lo")


@pytest.fixture(scope="module")
def eyes(lab, new_path):
    """A model of `lab` that sees. It raises the limit on bodies there, so it does not stay."""
    yield (model := tiny.seeing(new_path().with_suffix(""))).stem
    shutil.rmtree(model.parent)
    lab.loaded()  # which has it look at the folder again
