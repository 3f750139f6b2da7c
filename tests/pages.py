"""The chat page in Chromium, in front of a model that follows a script."""

import re
import shutil
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from serving import serving
from support import ROOT

import forerun

ELSEWHERE = "another-machine.test"  # a name for the loopback address that is no secure context
PHONE = {"width": 340, "height": 640}
MARKUP = "<img src=x onerror=alert(1)> <b>bold</b>"
SAMPLE = (ROOT / "tests/stored/page-1.json").read_text()
_END, _OPENING = 256, b"assistant:"


class Scripted(forerun.Drafter):
    """A target and its drafter. In the script, «this» is drafted and accepted, ⟨x⟩ is a rejected
    draft token, ⏸ waits for `resume`, and 💥 raises."""

    scoped = True

    def __init__(self):
        self.prompts, self._turnstile = [], threading.Semaphore(0)
        self.write("Hello.")

    def write(self, script):
        self._ids, self._drafts, self._signs = [], {}, {}
        for part in re.split("(«.*?»|⟨.*?⟩|[⏸💥])", script, flags=re.S):
            at, inside = len(self._ids), list(part[1:-1].encode())
            if part.startswith("«"):
                self._drafts |= dict(enumerate(inside, at))
                self._ids += inside
            elif part.startswith("⟨"):
                self._drafts[at] = inside[0]
            elif part in ("⏸", "💥"):
                self._signs[at] = part
            else:
                self._ids += part.encode()

    def resume(self, times=1):
        self._turnstile.release(times)

    def target(self, tokens):
        data = bytes(token for token in tokens if token != _END)
        start = data.rindex(_OPENING) + len(_OPENING)
        written, ids = len(tokens) - start, self._ids
        if data[:start].decode() not in self.prompts[-1:]:
            self.prompts.append(data[:start].decode())
        if self._signs.get(written) == "💥":
            raise RuntimeError("the script says so")
        if self._signs.get(written):
            self._turnstile.acquire()
        logits = np.zeros((len(tokens), _END + 1), np.float32)
        for at in range(max(0, written - 20), written + 1):
            logits[start + at - 1, ids[at] if at < len(ids) else _END] = 100
        return logits

    def propose(self, drafts):
        for draft in drafts:
            written = len(draft.context.tokens) - draft.context.prompt_length
            for node in draft.frontier:
                if (token := self._drafts.get(written + draft.depth(node))) is not None:
                    draft.add(node, token, 0.99)


@contextmanager
def serving_script(**settings):
    model = Scripted()
    llm = forerun.load(model.target, "bytes", draft=model, draft_tokens=16)
    with serving(llm, **settings) as served:
        served.model = model
        try:
            yield served
        finally:
            model.resume(100)


@contextmanager
def chromium():
    if not (path := shutil.which("chromium")):
        pytest.fail("install chromium")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        rules = f"MAP {ELSEWHERE} 127.0.0.1, MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(
            executable_path=path, args=[f"--host-resolver-rules={rules}"]
        )


def send(page, question):
    page.get_by_label("Message").fill(question)
    page.get_by_label("Message").press("Enter")


def ask(page, question="Hi"):
    """Sends the question, and waits until its reply has ended."""
    turns = page.locator("article").count()
    send(page, question)
    expect(page.locator("article[aria-busy=false]")).to_have_count(turns + 1)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def pasted(page):
    box = page.get_by_label("Message")
    box.fill("")
    box.press("ControlOrMeta+v")
    return box.input_value()


def rejected(page):
    return page.locator("main s").evaluate_all("all => all.map(each => each.dataset.text)")


def screenshot(page, name):
    page.screenshot(path=ROOT / f"build/page/{name}.png")


def tab_to(page, control, key="Tab"):
    for _ in range(12):
        page.keyboard.press(key)
        if control.evaluate("control => control === document.activeElement"):
            return
    pytest.fail(f"{key} does not reach {control}")


def store(page, stored):
    page.evaluate("stored => localStorage.setItem('forerun.chat.given', stored)", stored)
    page.goto(page.url.split("#")[0] + "#given")
