"""What the page keeps in the browser, across reloads and tabs."""

import re

import pytest
from pages import (
    SAMPLE,
    ask,
    button,
    rejected,
    send,
    store,
)
from playwright.sync_api import expect

pytestmark = pytest.mark.slow


def titles(page):
    button(page, "Chats").click()
    found = page.locator("dialog a span").all_inner_texts()
    button(page, "Close").click()
    return found


def test_a_reload_brings_everything_back(page, model, scripted):
    model.write("<think>Hm.</think>One «two» ⟨x⟩three")
    page.get_by_label("Temperature").fill("0.5")
    ask(page)
    button(page, "Run again without drafting").click()
    expect(page.locator(".verdict")).to_contain_text("equal")
    page.get_by_label("rejected").check()
    page.get_by_label("Tokens", exact=True).fill("77")
    page.get_by_label("Message").fill("A draft")
    parts = page.locator(".question, .markdown, .figures, .verdict")
    before = [part.inner_html() for part in parts.all()]
    for come_back in (page.reload, lambda: page.goto(scripted.url)):
        come_back()
        assert [part.inner_html() for part in parts.all()] == before
        assert rejected(page) == ["x"]
        expect(page.get_by_label("rejected")).to_be_checked()
        values = page.locator("textarea, [type=number]").all()
        assert [box.input_value() for box in values] == ["A draft", "0.5", "77"]


@pytest.mark.parametrize("closes", [False, True])
def test_a_reply_that_a_reload_cuts_is_kept_and_marked(context, page, model, closes):
    model.write("One «two» th⏸ree")
    send(page, "Hi")
    expect(page.locator(".answer")).to_have_text("One two th")
    if closes:
        closed, page = page, context.new_page()
        page.goto(closed.url)
        closed.close()
    else:
        page.reload()
    expect(page.locator(".answer")).to_have_text("One two th")
    expect(page.locator(".answer mark")).to_have_text("two")
    expect(page.locator(".figures")).to_have_text(re.compile("^10 tokens .* unfinished$"))


def test_format_1_opens(page, model):
    store(page, SAMPLE)
    expect(page.locator(".question")).to_have_text(["Count.", "Go on.", "And then?"])
    expect(page.locator(".answer")).to_have_text(["One two three", "Four", ""])
    expect(page.locator(".thoughts").first).to_have_text("Easy.")
    expect(page.locator(".answer mark")).to_have_text("two")
    expect(page.locator(".answer s")).to_be_visible()
    expect(page.locator(".figures")).to_contain_text(["seed", "stopped", ""])
    expect(page.get_by_label("Temperature")).to_have_value("0.5")
    expect(page.get_by_label("Message")).to_have_value("A draft")
    model.write("Another text")
    button(page, "Run again without drafting").click()
    expect(page.locator(".verdict").first).to_contain_text("The texts differ")


def test_another_models_reply_is_not_said_to_differ(page):
    store(page, SAMPLE.replace("the/model", "an/older"))
    button(page, "Run again without drafting").click()
    expect(page.locator(".verdict").first).to_contain_text("This reply is from an/older")


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        (SAMPLE[:200], "is damaged"),
        ("null", "is damaged"),
        (SAMPLE.replace('"marks"', '"other"'), "is damaged"),
        (SAMPLE.replace('"version":1', '"version":2'), "was saved by a newer Forerun"),
    ],
    ids=["cut", "null", "part missing", "newer"],
)
def test_a_chat_that_cannot_be_read_is_left_as_it_is(page, stored, words):
    store(page, stored)
    expect(page.locator("#problem")).to_contain_text(words)
    ask(page, "New")
    assert titles(page) == ["New", f"A chat that {words}"]
    assert page.evaluate("localStorage.getItem('forerun.chat.given')") == stored


def test_new_chat_keeps_the_old_one_and_deleting_asks_first(page):
    page.get_by_label("Temperature").fill("0.5")
    ask(page, "Old")
    button(page, "New chat").dblclick()
    page.reload()
    expect(page.locator("#intro")).to_be_visible()
    expect(page.get_by_label("Temperature")).to_have_value("0.5")
    button(page, "Chats").click()
    button(page, "Delete").click()  # Playwright declines the question
    page.get_by_role("link", name="Old").click()
    expect(page.locator(".answer")).to_have_text("Hello.")
    assert page.evaluate("localStorage.length") == 1
    page.on("dialog", lambda question: question.accept())
    button(page, "Chats").click()
    button(page, "Delete").click()
    page.reload()
    assert titles(page) == []
    assert "Old" not in page.evaluate("JSON.stringify(localStorage)")


def test_two_tabs_share_a_chat_and_keep_both_versions_if_they_clash(context, page, model):
    ask(page, "One")
    other = context.new_page()
    other.goto(page.url)
    ask(other, "Two")
    expect(page.locator(".figures")).to_contain_text(["seed", "seed"])
    model.write("Slow⏸ly.")
    send(page, "Three")
    expect(other.locator(".question")).to_have_count(3)
    other.get_by_label("Message").fill("A draft")
    page.wait_for_function("() => JSON.stringify(localStorage).includes('A draft')")
    model.resume()
    expect(page.locator("#storage")).to_contain_text("Both versions are under Chats")
    for tab in (page, other):
        tab.reload()
    expect(page.locator(".answer").last).to_have_text("Slowly.")
    expect(other.get_by_label("Message")).to_have_value("A draft")


def test_full_storage_is_reported_and_deleting_a_chat_mends_it(page):
    ask(page, "Old " * 500)
    button(page, "New chat").click()
    page.evaluate("""() => {
        for (let size = 1 << 23; size; size >>= 1) {
            try { localStorage.setItem(size, "x".repeat(size)); } catch {}
        }
    }""")
    ask(page, "New")
    expect(page.locator("#storage")).to_contain_text("storage is full")
    page.on("dialog", lambda question: question.accept())
    button(page, "Chats").click()
    button(page, "Delete").last.click()
    expect(page.locator("#storage")).to_be_hidden()
    page.reload()
    expect(page.locator(".question")).to_have_text("New")


def test_blocked_storage_is_reported_and_leaving_asks_first(context, scripted):
    page = context.new_page()
    page.add_init_script("""for (const name of ["localStorage", "sessionStorage"]) {
        const get = () => { throw new DOMException("", "SecurityError"); };
        Object.defineProperty(window, name, { get });
    }""")
    page.goto(scripted.url)
    ask(page, "Kept in memory")
    expect(page.locator("#storage")).to_contain_text("blocks storage")
    button(page, "New chat").click()
    assert titles(page) == ["Kept in memory"]
    with page.expect_event("dialog") as asked:
        page.close(run_before_unload=True)
    assert asked.value.type == "beforeunload"
    asked.value.dismiss()
