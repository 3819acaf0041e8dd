"""The labelling page's server in a process of its own, and people in a browser."""

import contextlib
import subprocess
import sys

from build_tools.graph import ROOT


@contextlib.contextmanager
def server(folder, port=0, *flags):
    """Gives the process, with its `address`."""
    command = [sys.executable, "-m", "rlhf_ext", "label", str(folder), f"--port={port}", *flags]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.address = process.stdout.readline().split()[-1]
            yield process
        finally:
            process.kill()


class Person:
    """Their page's clock moves only by `wait`, so that no test depends on the machine's speed."""

    def __init__(self, browser, address, name, **screen):
        self.page = browser.new_context(**screen).new_page()
        self.page.clock.install(time=0)
        self.page.clock.pause_at(1)
        self.page.goto(address)
        self.sign_in(name)

    def sign_in(self, name):
        self.name = name
        self.page.fill("#name", name)
        self.page.keyboard.press("Enter")
        self.page.wait_for_selector("#desk")

    def wait(self, milliseconds):
        self.page.clock.run_for(milliseconds)

    def wait_for(self, selector):
        """Lets time pass until the page shows that."""
        for _ in range(400):
            if self.page.locator(selector).count():
                return
            self.wait(250)
            self.page.wait_for_timeout(20)
        raise AssertionError(f"no {selector} in: {self.page.inner_text('body')}")

    def read(self):
        self.settle()
        self.wait(500)

    def press(self, key):
        """Reads the query, and presses a key. Returns what a number picks."""
        self.read()
        texts = self.page.locator("#responses .text").all_text_contents()
        self.page.keyboard.press(key)
        return (self.name, texts[int(key) - 1]) if key.isdigit() else None

    def settle(self):
        self.page.wait_for_selector("body[aria-busy=false]")

    def text(self, name):
        self.settle()
        return self.page.inner_text(f"#{name}")


def chosen(store):
    return sorted((a.labeler, a.query.responses[a.best]) for a in store.answers())
