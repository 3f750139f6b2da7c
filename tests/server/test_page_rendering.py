"""How the page shows a reply, in Chromium at a phone's width."""

import json
import re

import pytest
from pages import (
    ELSEWHERE,
    MARKUP,
    SAMPLE,
    ask,
    button,
    pasted,
    rejected,
    screenshot,
    send,
    serving_script,
    store,
    tab_to,
)
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

GAP = "view => view.scrollHeight - view.scrollTop - view.clientHeight"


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
