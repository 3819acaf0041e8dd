"""The system's Chromium, driven by Playwright."""

import contextlib
import os
import shutil

import pytest

OTHER_HOST = "labels.test"  # The browser finds it at this machine, but takes it for another.
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextlib.contextmanager
def chromium():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if (path := next(found, None)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path,
            args=[
                *_QUIET,
                f"--host-resolver-rules=MAP {OTHER_HOST} 127.0.0.2",
                "--no-proxy-server",
            ],
        )


SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 720}},
    "phone": {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True},
}


def is_on_screen(page, selector):
    box, screen = page.locator(selector).bounding_box(), page.viewport_size
    return box["y"] >= 0 and box["y"] + min(box["height"], 40) <= screen["height"] + 1


def is_too_wide(page):
    return page.evaluate("document.documentElement.scrollWidth") > page.viewport_size["width"]


def is_uncovered(page, selector, at_end=False):
    """Whether the element's first line, or its last, is what one sees at its place."""
    seen = """(one, atEnd) => {
        const { left, top, bottom } = one.getBoundingClientRect();
        return one.contains(document.elementFromPoint(left + 8, atEnd ? bottom - 8 : top + 8));
    }"""
    return page.locator(selector).evaluate(seen, at_end)
