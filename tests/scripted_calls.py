"""Sample tools and calls, and a scripted model for each form of tool call."""

import re

from scripted_chats import calls_in, scripted_model

from forerun.api.llm import service_of
from forerun.chat.output_parser import OutputParser
from forerun.chat.tools import Tool, Toolbox
from forerun.tokenizer.call_forms import FORMS
from forerun.tokenizer.thoughts import FORMATS, Thoughts

FORM = {form.name: form for form in FORMS}
TEXT, NUMBER = {"type": "string", "description": "-"}, {"type": "integer", "description": "-"}
EDIT = {"type": "object", "properties": {"old": TEXT, "all": {"type": "boolean"}}}
PROPERTIES = {
    "count": NUMBER,
    "edits": {"type": "array", "items": EDIT, "description": "-"},
    "mode": {"type": "string", "enum": ["a", "b c"], "description": "-"},
    "text": TEXT,
    "year": TEXT,
}
TOOLS = [
    Tool("write", "-", {"type": "object", "properties": PROPERTIES, "required": ["text"]}),
    Tool("write_all", "-", {"type": "object", "properties": {}}),
]
ARGUMENTS = {
    "count": -7,
    "edits": [{"all": True, "old": "x}"}, {}],
    "mode": "b c",
    "text": "if a < b:\n    é = {1: [2]}\n",
    "year": "1999",
}
CALLS = [("write", ARGUMENTS), ("write_all", {})]
HARMONY = [*FORMATS[0].tokens, "<|constrain|>"]


def as_openai(calls):
    return [
        {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": own}}
        for n, (name, own) in enumerate(calls)
    ]


def markers_of(form):
    own = [m for m in form.markers if not re.search(r"[$ ]|function|parameter|invoke|DSML", m)]
    return [*HARMONY, *({*own} - {*HARMONY})] if form.headers else own


def speaking(name, script, special=True, markers=(), **more):
    """Returns a model whose template writes calls in this form, and which writes the script."""
    form = FORM[name]
    (probe,) = as_openai([("zname", {"zkey": "zvalue"})])
    shown = form.written([{**probe, "id": "1"}])
    shown = (
        form.headers[0].replace("$name", "zname") + '{"zkey": "zvalue"}' if form.headers else shown
    )
    template = "{{ tools or '' }}{% if messages[1:] and messages[1].tool_calls %}zasked"
    template += f"{{{{ {shown!r} }}}}{{% endif %}}"
    llm = scripted_model(script, [*markers_of(form), *markers], special, template, **more)
    assert service_of(llm).tokenizer.tool_use.form is form
    return llm


def check_every_split(tokenizer, text, expected):
    for at in range(len(text)):
        parser = OutputParser(Thoughts.NONE, tokenizer, Toolbox(TOOLS, [t.name for t in TOOLS]))
        assert calls_in(parser.push([], text[:at]) + parser.push([], text[at:], "stop")) == expected
