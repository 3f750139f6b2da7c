"""A model's chat template is somebody else's program."""

import tracemalloc

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from forerun import ForerunError
from forerun.tokenizer import sandbox, template

MESSAGES = [{"role": role, "content": "a\r\n"} for role in ("system", "user", "assistant", "user")]
LOOPS = """
{% macro twice(text) %}{% for _ in range(2) %}{{ text }}{% endfor %}{% endmacro %}
{% for message in messages if message.role != "system" %}
  {% if loop.last %}{% break %}{% endif %}
  {% for key in [] %}{% else %}{{ twice(message.content) }}{% endfor %}
  {{ loop.index }} of {{ loop.length }}
{% endfor %}
"""


def render(source):
    return template.ChatTemplate(source, {}).render(MESSAGES, {})


def test_loops_and_macros_give_what_transformers_gives():
    (expected,), _ = render_jinja_template([MESSAGES], chat_template=LOOPS)
    assert "2 of 3" in render(LOOPS) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ n and f(n - 1) and f(n - 1) and 1 or 1 }}{% endmacro %}{{ f(50) }}",
    ],
    ids=["loops", "recursion"],
)
def test_an_endless_template_is_stopped(monkeypatch, source):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(ForerunError, match="chat template failed: it ran for over"):
        render(source)


def test_endless_output_is_stopped(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 1000)
    with pytest.raises(ForerunError, match="over 1,000 characters"):
        render("{% for a in range(99999) %}words{% endfor %}")


@pytest.mark.parametrize(
    "expression",
    [
        "'a' * 10**9",
        "(10**9 * ['a']) | length",
        "(9 ** (9 ** 9)) > 1",
        "'a' | center(10**9) | length",
        "'a'.rjust(10**9) | length",
        "('%1000000000d' % 1) | length",
        "'{:>{}}'.format(1, 10**9) | length",
        "('a' * 10**5).replace('a', 'b' * 10**5) | length",
        "('a' * 10**5) | replace('a', 'b' * 10**5) | length",
        "range(99999) | map('string') | join('b' * 10**5) | length",
        "('b' * 10**5).join('a' * 10**5) | length",
        "('a\\n' * 10**5) | indent(10**5) | length",
        "messages | tojson(indent=10**9) | length",
        "[1] | batch(10**9, 0) | list | length",
        "lipsum(10**7) | length",
    ],
)
def test_one_huge_expression_is_refused_before_it_is_made(expression):
    tracemalloc.start()
    try:
        with pytest.raises(ForerunError, match="chat template failed"):
            render(f"{{{{ {expression} }}}}")
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("doubled", ["n.x ~ n.x", "n.x + n.x", "[n.x, n.x]", "{1: n.x, 2: n.x}"])
def test_a_value_that_keeps_doubling_is_refused(doubled):
    loop = f"{{% for _ in range(40) %}}{{% set n.x = {doubled} %}}{{% endfor %}}"
    with pytest.raises(ForerunError, match="would write over"):
        render("{% set n = namespace(x='a') %}" + loop)


def test_ordinary_expressions_give_what_transformers_gives():
    source = """{% set a, b = 2 * 3, 7 % 4 %}{{ "-" * a ~ b ~ undefined }}{{ "%s!" % a }}{{ none }}
    {{ "{}-{x}".format(1, x=[2]) }}{{ messages | map(attribute="role") | join(", ") | indent(2) }}
    {{ (messages[1:] + [{"a": (1, 2.5 * 2)}]) | tojson(indent=1) }}{{ ", ".join(["a", "b"]) }}
    {% set t %}{{ messages[0].content.replace("a", "bb") | trim | upper }}{% endset %}{{ t * 2 }}
    {% for k, v in messages[0] | items if k in ("role", "x") %}{{ k + v }}{% endfor %}"""
    (expected,), _ = render_jinja_template([MESSAGES], chat_template=source)
    assert render(source) == expected


def test_a_long_conversation_is_within_the_limits():
    source = "{% for m in messages %}{{ '<' + m.role + '>' + m.content | trim }}{% endfor %}"
    messages = [{"role": "user", "content": "word " * 400}] * 4096
    assert len(template.ChatTemplate(source, {}).render(messages, {})) > 8_000_000
