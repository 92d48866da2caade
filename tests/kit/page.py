"""What a user does on the playground."""

from playwright.sync_api import expect

from tests.kit.server import eventually

PHONE = {"width": 360, "height": 640}


def chats_with(page, model):
    page.get_by_label("Model", exact=True).select_option(model)
    return page


def fill(page, label, value):
    """Type over a setting. In Firefox, Playwright's own fill would add to a number's digits."""
    page.get_by_label(label).press("Control+a")
    page.keyboard.type(value)


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def say(page, text):
    """Send by keyboard, wait for the whole reply, and return the request."""
    turns = page.locator(".speed:not(:empty)")
    before = turns.count()
    send(page, text)
    expect(turns).to_have_count(before + 1)
    expect(page.locator("#send")).to_have_text("Send")
    return posts(page, "chat/completions")[-1]


def contents(request):
    return [message["content"] for message in request["messages"]]


def posts(page, path):
    """The bodies that the page has sent to a route since it was loaded."""
    return [body for to, body in page.evaluate("posts") if to == f"v1/{path}"]


def copied(page, button):
    page.evaluate("navigator.clipboard.writeText('')")
    button.click()
    expect(page.get_by_text("Copied").first).to_be_visible()
    # That word may be left from an earlier copy.
    return eventually(lambda: page.evaluate("navigator.clipboard.readText()"))


def come_back(page):
    """Return to the window. The page then polls at once, which spares a test the wait."""
    page.evaluate("dispatchEvent(new Event('focus'))")


def double_click(page, button):
    """A double click whose first half has had its effect before the second comes."""
    button.scroll_into_view_if_needed()
    box = button.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.up()

    def second_half():
        # A browser counts clicks by the clock, and no test is timed.
        page.evaluate(
            """({ x, y, width, height }) => {
              const click = new MouseEvent("click", { detail: 2, bubbles: true, cancelable: true });
              document.elementFromPoint(x + width / 2, y + height / 2).dispatchEvent(click);
            }""",
            box,
        )

    return second_half


def give(page, how, files):
    """Paste or drop these files, each a name, a type and bytes."""
    page.evaluate(
        """([how, files]) => {
          const data = new DataTransfer();
          for (const [name, type, bytes] of files) {
            data.items.add(new File([new Uint8Array(bytes)], name, { type }));
          }
          dispatchEvent(Object.assign(new Event(how), { clipboardData: data, dataTransfer: data }));
        }""",
        [how, [[name, kind, list(data)] for name, kind, data in files]],
    )
