"""Sending, failing and stopping on the page, in Chromium. Screenshots are left in build/page."""

import json
import re

import pytest
from pages import (
    MARKUP,
    ask,
    button,
    screenshot,
    send,
    serving_script,
    tab_to,
)
from playwright.sync_api import expect
from serving import serving

from forerun.server import handler

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("width", [340, 1000])
def test_a_chat_with_a_real_model_from_the_keyboard(context, smol, width):
    page = context.new_page()
    page.set_viewport_size({"width": width, "height": 640})
    with serving(smol.with_draft("lookup", draft_tokens=4), api_keys=["sesame"]) as served:
        page.goto(served.url)
        expect(page.locator("#problem")).to_have_text("This server needs its API key.")
        for label, text in {"API key": "sesame", "Temperature": "0", "Tokens": "60"}.items():
            tab_to(page, page.get_by_label(label, exact=True))
            page.keyboard.type(text)
        expect(page.locator("#model")).to_have_text("the/model")
        tab_to(page, page.get_by_label("Message"), "Shift+Tab")
        page.keyboard.type(f"{MARKUP} {'w' * 70} Ignore that.")
        page.keyboard.press("Shift+Enter")
        page.keyboard.type("Why is the sky blue?\n")
        expect(page.locator(".figures")).to_contain_text("seed")
        assert page.locator(".question").inner_text().count("\n") == 1
        expect(page.locator(".answer mark").first).to_be_visible()

        expect(page.locator(".answer s").first).to_be_hidden()
        tab_to(page, page.get_by_label("rejected"))
        page.keyboard.press("Space")
        expect(page.locator(".answer s").first).to_be_visible()
        tab_to(page, button(page, "Run again without drafting"), "Shift+Tab")
        page.keyboard.press("Enter")
        expect(page.locator(".verdict")).to_contain_text("The texts are equal")
        assert page.locator("main").evaluate("view => view.scrollWidth") <= width
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        screenshot(page, width)

        tab_to(page, button(page, "New chat"), "Shift+Tab")
        page.keyboard.press("Enter")
        expect(page.locator("article")).to_have_count(0)
        tab_to(page, button(page, "Chats"), "Shift+Tab")
        page.keyboard.press("Enter")
        tab_to(page, page.get_by_role("link"))
        page.keyboard.press("Enter")
        expect(page.locator(".verdict")).to_contain_text("The texts are equal")


def test_a_failure_loses_neither_the_question_nor_the_draft(page, model):
    waiting = []
    page.route("**/completions", lambda route: waiting.append(route), times=1)
    send(page, "First")
    page.keyboard.type("Second")
    waiting[0].fulfill(status=502, body="<h1>A proxy's page</h1>")
    expect(page.locator(".error")).to_have_text("The request failed: status 502.")
    expect(page.locator(".question")).to_have_text("First")
    expect(page.get_by_label("Message")).to_have_value("Second")
    button(page, "Send again").click()
    expect(page.locator(".answer")).to_have_text("Hello.")
    expect(page.get_by_label("Message")).to_have_value("Second")
    assert model.prompts == ["user: First\nassistant:"]


def test_escape_loses_neither_the_question_nor_the_draft(page, model):
    model.write("⏸Late.")
    send(page, "First")
    page.keyboard.type("Second")
    page.keyboard.press("Escape")
    expect(page.locator(".figures")).to_have_text("stopped")
    button(page, "Edit").click()
    expect(page.get_by_label("Message")).to_have_value("First\n\nSecond")
    expect(page.locator("article")).to_have_count(0)


def test_a_reply_that_fails_is_kept_and_an_empty_one_is_not_sent_back(page, model):
    model.write("Half💥")
    ask(page, "One")
    expect(page.locator(".answer")).to_have_text("Half")
    expect(page.locator(".error")).to_contain_text("The request failed")
    model.write("💥")
    ask(page, "Two")
    model.write("Fine.")
    ask(page, "Three")
    assert model.prompts[-1] == "user: One\nassistant: Half\nuser: Three\nassistant:"


def test_a_server_that_is_gone(context):
    page = context.new_page()
    with serving_script() as served:
        page.goto(served.url)
        expect(page.locator("#model")).to_have_text("the/model")
    ask(page, "Anyone?")
    expect(page.locator(".error")).to_contain_text("The server cannot be reached")
    expect(page.locator(".question")).to_have_text("Anyone?")
    screenshot(page, "unreachable")
    button(page, "New chat").click()
    expect(page.get_by_text("cannot be reached")).to_have_count(0)


def test_a_connection_that_breaks(page):
    token = {"choices": [{"delta": {"content": "Half"}, "forerun": {"accepted": False}}]}
    page.route("**/completions", lambda route: route.fulfill(body=f"data: {json.dumps(token)}\n\n"))
    ask(page)
    expect(page.locator("#problem")).to_have_text("The connection to the server was lost.")
    expect(page.locator(".answer")).to_have_text("Half")
    expect(page.locator(".figures")).to_contain_text("unfinished")


def test_comments_that_keep_a_stream_alive_are_skipped(page, model, monkeypatch):
    monkeypatch.setattr(handler, "KEEP_ALIVE_S", 0.01)
    model.write("Slow⏸ reply.")
    send(page, "Hi")
    expect(page.locator(".answer")).to_have_text("Slow")
    page.wait_for_timeout(200)
    model.resume()
    expect(page.locator(".figures")).to_contain_text("seed")


@pytest.mark.parametrize(
    ("key", "words"), [("wrong", "key is wrong"), ("“sesame”", "contain “"), ("ses ame", "a space")]
)
def test_a_bad_key_is_explained_and_the_focus_stays(context, key, words):
    page = context.new_page()
    with serving_script(api_keys=["sesame"]) as served:
        page.goto(served.url)
        expect(page.get_by_label("API key")).to_be_visible()
        expect(page.get_by_label("Message")).to_be_focused()
        page.get_by_label("API key").fill(key)
        ask(page, "First")
        page.keyboard.type("Second")
        expect(page.locator(".error")).to_contain_text(words)
        expect(page.get_by_label("Message")).to_have_value("Second")
        screenshot(page, "key")
        page.get_by_label("API key").fill(" sesame ")
        page.get_by_label("API key").press("Enter")
        expect(page.locator("#model")).to_have_text("the/model")
        button(page, "Send again").click()
        expect(page.locator(".answer")).to_have_text("Hello.")
        page.reload()
        expect(page.locator("#model")).to_have_text("the/model")
        assert "sesame" not in page.evaluate("JSON.stringify(localStorage)")


def test_new_chat_clears_the_last_error(context):
    page = context.new_page()
    with serving_script(api_keys=["sesame"]) as served:
        page.goto(served.url)
        expect(page.locator("#problem")).to_be_visible()
        button(page, "New chat").click()
        expect(page.locator("#problem")).to_be_hidden()


def test_nothing_else_stops_a_reply(page, model):
    model.write("One⏸ two.")
    page.get_by_label("Message").fill("Hi")
    button(page, "Send").dblclick()
    expect(page.locator(".answer")).to_have_text("One")
    screenshot(page, "running")
    page.get_by_label("Tokens", exact=True).press("Enter")
    send(page, "Too soon")
    button(page, "New chat").click()
    send(page, "Elsewhere")
    expect(page.locator("#problem")).to_contain_text("Another chat is still being answered")
    model.resume()
    expect(button(page, "Stop")).to_be_hidden()
    page.go_back()
    expect(page.locator(".answer")).to_have_text("One two.")
    expect(page.get_by_label("Message")).to_have_value("Too soon")


@pytest.mark.parametrize("how", ["Stop", "Escape"])
def test_stop_and_escape_always_stop(page, model, how):
    model.write("One⏸ two.")
    send(page, "Hi")
    expect(page.locator(".answer")).to_have_text("One")
    page.get_by_label("Temperature").fill("9")
    button(page, how).click() if how == "Stop" else page.keyboard.press(how)
    expect(page.locator(".figures")).to_contain_text("stopped")
    expect(page.locator(".error")).to_be_hidden()
    expect(page.get_by_label("Message" if how == "Stop" else "Temperature")).to_be_focused()
    send(page, "Not with that temperature")
    expect(page.get_by_label("Temperature")).to_be_focused()
    expect(page.locator("article")).to_have_count(1)


def test_one_token(page):
    page.get_by_label("Tokens", exact=True).fill("1")
    ask(page)
    expect(page.locator(".figures")).to_have_text(re.compile("^1 token · .* the token limit$"))
