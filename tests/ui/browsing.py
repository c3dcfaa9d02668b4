"""What a user does on the page, for the tests in Chromium."""

import re

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 390, "height": 800}
HTML = '<img src=x onerror="window.hacked=1"><b>red</b> {{7*7}} ${window.hacked=1}'


def tab(page, name):
    page.get_by_role("tab", name=name).click()


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def box(page, label):
    return page.get_by_role("textbox", name=re.compile(rf"^{label}\b"))


def field(page, label):
    """A control of the form on the Generate tab."""
    return page.locator("#form").get_by_label(label, exact=True)


def choose(page, label, option):
    page.get_by_label(label, exact=True).click()
    page.get_by_role("option", name=option).first.click()


def plays(page, player):
    page.wait_for_function("(id) => document.querySelector(`#${id} video`)?.currentTime > 0", arg=player)


def fits(page, selector):
    edges = page.locator(selector).evaluate_all("(all) => all.map((each) => each.getBoundingClientRect().right)")
    return 0 < max(edges) <= page.viewport_size["width"]


def drop(page, path):
    page.evaluate(
        """([name, bytes]) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
            document.querySelector('h1').dispatchEvent(new DragEvent('drop', {dataTransfer, bubbles: true}));
        }""",
        [path.name, list(path.read_bytes())],
    )
