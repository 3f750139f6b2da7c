"""The page, in Chromium. Screenshots are left in build/page."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from serving import serving
from support import ROOT

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)> <b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.fail("install chromium")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[offline])


@pytest.mark.parametrize("width", [340, 1000])
def test_a_chat_from_the_keyboard(browser, smol, width):
    page, fetched, errors = browser.new_page(viewport={"width": width, "height": 640}), [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    with serving(smol.with_draft("lookup", draft_tokens=4), api_keys=["sesame"]) as served:
        page.goto(served.url)
        expect(page.get_by_label("API key")).to_be_focused()
        page.fill("#limit", "60")
        page.fill("#temperature", "0")
        page.get_by_label("API key").press_sequentially("sesame")
        page.keyboard.press("Tab")
        expect(page.locator("#model")).to_have_text("the/model")
        page.keyboard.type(f"{MARKUP} {'w' * 70} Ignore that. Why is the sky blue?\n")
        expect(page.locator(".speed")).to_contain_text("seed")
        expect(page.locator(".question")).to_contain_text(MARKUP)
        assert (
            page.locator("main img, main b").count()
            == 0
            < page.locator(".answer .accepted").count()
        )

        expect(page.locator(".answer del").first).to_be_hidden()
        page.keyboard.press("Tab")
        page.keyboard.press("Tab")
        page.keyboard.press("Space")
        expect(page.locator(".answer del").first).to_be_visible()
        for _ in range(4):
            page.keyboard.press("Shift+Tab")
        page.keyboard.press("Enter")
        expect(page.locator(".verdict")).to_contain_text("The texts are equal")
        assert page.evaluate("document.querySelector('main').scrollWidth") <= width
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.screenshot(path=ROOT / f"build/page/{width}.png")

        page.fill("#limit", "5000")
        page.get_by_label("Message").press_sequentially("Count to a thousand.\n")
        expect(page.locator(".answer span").last).to_be_attached()
        page.keyboard.press("Escape")
        expect(page.locator("#send")).to_have_text("Send")
        expect(page.locator("#problem")).to_be_hidden()
    assert not errors
    assert all(url.startswith(served.url) for url in fetched)
