"""A model's chat template is somebody else's program."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from forerun import ForerunError
from forerun.checkpoints import template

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
    monkeypatch.setattr(template, "MAX_SECONDS", 0.05)
    with pytest.raises(ForerunError, match="chat template failed: it ran for over"):
        render(source)


def test_endless_output_is_stopped(monkeypatch):
    monkeypatch.setattr(template, "MAX_CHARACTERS", 1000)
    with pytest.raises(ForerunError, match="over 1,000 characters"):
        render("{% for a in range(99999) %}words{% endfor %}")
