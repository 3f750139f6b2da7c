"""The page, in Chromium, at a phone's width. Screenshots are left in build/page."""

import json
import re

import pytest
from pages import (
    ELSEWHERE,
    PHONE,
    ask,
    button,
    chromium,
    pasted,
    rejected,
    screenshot,
    send,
    serving_script,
)
from playwright.sync_api import expect
from serving import serving
from support import ROOT

from forerun.server import handler

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)> <b>bold</b>"
SAMPLE = (ROOT / "tests/stored/page-1.json").read_text()
GAP = "view => view.scrollHeight - view.scrollTop - view.clientHeight"


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def context(browser):
    """Fails a test whose pages raise, break their policy, or load anything from elsewhere."""
    faults, own = [], re.compile(rf"http://(127\.0\.0\.1|{ELSEWHERE}):\d+/")
    with browser.new_context(viewport=PHONE) as context:
        context.on("request", lambda sent: own.match(sent.url) or faults.append(sent.url))
        context.on("weberror", lambda raised: faults.append(raised.error))
        context.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        yield context
    assert not faults


@pytest.fixture
def scripted():
    with serving_script() as served:
        yield served


@pytest.fixture
def model(scripted):
    return scripted.model


@pytest.fixture
def page(context, scripted):
    page = context.new_page()
    page.goto(scripted.url)
    expect(page.locator("#model")).to_have_text("the/model")
    return page


def tab_to(page, control, key="Tab"):
    for _ in range(12):
        page.keyboard.press(key)
        if control.evaluate("control => control === document.activeElement"):
            return
    pytest.fail(f"{key} does not reach {control}")


def titles(page):
    button(page, "Chats").click()
    found = page.locator("dialog a span").all_inner_texts()
    button(page, "Close").click()
    return found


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


# Sending, failing and stopping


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


# Rendering


def test_markdown_with_each_mark_in_its_place(page, model):
    model.write(
        "# A «title»\n\n1. «1»\n2. **«bo»ld** `«co»de`⟨?⟩\n   - [«x»](http://a.b/x.y)«.»\n\n"
        "```python\n«python»\n\t«if» a < b:⟨!⟩ \\*\n```\n\n> q &amp; \\* «amp»\n> «two»⟨日⟩\n\n"
        "| a | b |\n|---|--:|\n| 😀 | «b» |\n\n3. ~~«old»~~⟨#⟩"
    )
    ask(page)
    places = "all => all.map(mark => mark.closest('span').parentNode.localName + mark.innerText)"
    assert page.locator(".answer mark").evaluate_all(places) == [
        *("h1title", "p1", "strongbo", "codeco", "ax", "p.", "codepython", "codeif"),
        *("pamp", "ptwo", "tdb", "delold"),
    ]
    assert rejected(page) == ["?", "!", r"\xe6", "#"]
    assert page.locator("pre").text_content() == "python\n\tif a < b: \\*"
    assert page.locator("blockquote").inner_text() == "q & * amp\ntwo"
    assert page.locator("ol[start='3'], td[align=right], pre s, blockquote s").count() == 4
    expect(page.locator("pre code")).to_have_css("font-family", re.compile("monospace"))


def test_html_stays_text_and_nothing_is_loaded(page, model, scripted):
    html = f"{MARKUP}\n\n<script>alert(1)</script>\n\n<!-- a --> <pre> <i> &lt;u&gt;"
    links = "[a](javascript:alert(1)) [b](data:text/html,x) [c](/metrics) [d](http://a.test/) "
    model.write(f'{html}\n\n{links}![e](http://a.test/e.png)\n\n```"><b>\n<b>\n```')
    ask(page, MARKUP)
    expect(page.locator(".question")).to_have_text(MARKUP)
    expect(page.locator(".answer")).to_contain_text(MARKUP)
    expect(page.locator(".answer")).to_contain_text("<script>alert(1)</script>")
    expect(page.locator(".answer")).to_contain_text("<!-- a --> <pre> <i> <u>")
    assert page.locator("main :is(img, b, i, u, script)").count() == 0
    described = "all => all.map(a => [a.innerText, a.href, a.rel, a.target].join(' '))"
    assert page.locator("main a[href]").evaluate_all(described) == [
        "d http://a.test/ noopener noreferrer _blank",
        "e http://a.test/e.png noopener noreferrer _blank",
    ]
    policy = scripted.http.get("/").headers["content-security-policy"].split("; ")
    assert {"default-src 'self'", "img-src data:", "frame-ancestors 'none'"} <= {*policy}


def test_endless_nesting_is_shown_as_it_is(page):
    chat = json.loads(SAMPLE)
    chat["turns"][0]["answer"] = {"text": "> " * 20_000 + "deep", "marks": []}
    store(page, json.dumps(chat))
    expect(page.locator(".answer pre").first).to_contain_text("> > deep")


def test_wide_tables_and_code_scroll_by_themselves(page, model):
    row = "| column " * 9
    model.write(f"{row}|\n{'|-' * 9}|\n{row}|\n\n- ```\n  {'wide ' * 30}\n  ```\n\n{'w' * 90}")
    ask(page)
    overflows = "box => box.scrollWidth > box.clientWidth"
    found = [page.locator(name).evaluate(overflows) for name in ("table", "pre", "main", "html")]
    assert found == [True, True, False, False]
    tab_to(page, page.locator("pre"), "Shift+Tab")


@pytest.mark.parametrize(
    "looks", [{"color_scheme": "light"}, {"color_scheme": "dark"}, {"forced_colors": "active"}]
)
def test_each_kind_of_draft_token_shows_on_request(page, model, looks):
    page.emulate_media(**looks)
    model.write("One «two» ⟨x⟩three")
    ask(page)
    answer, seen = page.locator(".answer"), set()
    for name in ("accepted", "rejected", "accepted", "rejected"):
        page.get_by_label(name).click()
        seen.add(answer.screenshot())
        if len(seen) == 3:
            screenshot(page, *looks.values())
    assert len(seen) == 4


def test_copying_gives_only_the_reply_also_over_plain_http(context):
    page = context.new_page()
    with serving_script(api_keys=["sesame"]) as served:
        served.model.write("<think>Hm.</think>A «**b**» ⟨x⟩c\n\n```sh\nls ⟨y⟩-l\n  pwd\n```\nEnd")
        page.goto(served.url.replace("127.0.0.1", ELSEWHERE))
        assert not page.evaluate("isSecureContext")
        page.get_by_label("API key").fill("sesame")
        page.get_by_label("rejected").check()
        ask(page)
    assert rejected(page) == ["x", "y"]
    button(page, "Copy the reply").press("Enter")
    expect(button(page, "Copy the reply")).to_have_text("Copied")
    expect(button(page, "Copy the reply")).to_be_focused()
    assert pasted(page) == "A **b** c\n\n```sh\nls -l\n  pwd\n```\nEnd"
    button(page, "Copy the code").click()
    assert pasted(page) == "ls -l\n  pwd"
    page.locator("main").focus()
    page.locator("article").evaluate("turn => getSelection().selectAllChildren(turn)")
    page.keyboard.press("ControlOrMeta+c")
    assert pasted(page).split() == ["Hi", "A", "b", "c", "ls", "-l", "pwd", "End"]


def test_thoughts_are_folded_and_not_sent_back(page, model):
    model.write("<think>Let me «see».⏸</think>Yes.")
    send(page, "One")
    expect(page.get_by_text("Thinking…")).to_be_visible()
    expect(page.locator(".thoughts")).to_be_hidden()
    page.locator("summary").press("Enter")
    expect(page.locator(".thoughts mark")).to_have_text("see")
    model.resume(2)
    expect(page.locator(".figures")).to_contain_text("seed")
    assert page.locator(".markdown").all_inner_texts() == ["Let me see.", "Yes."]
    ask(page, "Two")
    assert model.prompts[-1] == "user: One\nassistant: Yes.\nuser: Two\nassistant:"


@pytest.mark.parametrize(
    "script",
    [
        "Keep this«, a»nd⏸ **more** of it.\n\nThen⏸ the end.",
        "- Keep this\n- «an»d⏸ more\n\n- loosely⏸ now",
        "```\nKeep this\n«an»d⏸ more\n```\nThen⏸ the end.",
        "|a|\n|-|\n|Keep this|\n|«an»d⏸ more|\n\nThen⏸ the end.",
    ],
)
def test_streaming_leaves_the_selection_alone(page, model, script):
    model.write(script)
    send(page, "Hi")
    expect(page.locator(".answer")).to_contain_text("and")
    page.get_by_text("Keep this").dblclick(position={"x": 8, "y": 8})
    model.resume()
    expect(page.locator(".answer")).to_contain_text("more")
    model.resume()
    expect(page.locator(".figures")).to_contain_text("seed")
    assert page.evaluate("String(getSelection())") == "Keep"


def test_a_token_costs_no_rendering_of_earlier_blocks(page, model):
    model.write("Some «text» here.\n\n" * 200 + "Last⏸ words⏸.")
    send(page, "Hi")
    expect(page.locator(".answer")).to_contain_text("Last")
    page.evaluate("""() => {
        window.sanitised = 0;
        DOMPurify.addHook("uponSanitizeElement", () => void sanitised++);
    }""")
    model.resume()
    expect(page.locator(".answer")).to_contain_text("Last words")
    assert 0 < page.evaluate("sanitised") < 200
    streamed = page.locator(".answer").inner_html()
    page.reload()
    assert page.locator(".answer").inner_html() == streamed


def test_the_view_follows_the_reply_unless_the_reader_has_scrolled_up(page, model):
    lines = "A line.\n\n" * 30
    model.write("⏸\n\n".join(lines + word for word in ("One", "Two", "Three", "Four")))
    view = page.locator("main")
    send(page, "A long question.\n" * 60)
    expect(page.get_by_text("One", exact=True)).to_be_in_viewport()
    view.evaluate("view => view.scrollBy(0, -20)")
    top = view.evaluate("view => view.scrollTop")
    model.resume()
    expect(page.get_by_text("Two", exact=True)).to_be_attached()
    assert view.evaluate("view => view.scrollTop") == top
    button(page, "Go to the end").click()
    model.resume()
    expect(page.get_by_text("Three", exact=True)).to_be_in_viewport()
    page.get_by_label("Message").fill("The box grows.\n" * 5)
    model.resume()
    expect(button(page, "Copy the reply")).to_be_in_viewport()
    assert view.evaluate(GAP) < 2


# What is kept


def store(page, stored):
    page.evaluate("stored => localStorage.setItem('forerun.chat.given', stored)", stored)
    page.goto(page.url.split("#")[0] + "#given")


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
