"""Builds the grammar of a reply that may call tools, in the model's own form."""

import json
import re
from collections.abc import Iterable

from forerun.chat.argument_rules import argument_rules
from forerun.chat.form_rules import rule_of
from forerun.chat.tools import Toolbox
from forerun.sampling.grammar import ANYTHING, SPACE, Syntax, marker_rule, text_without, up_to
from forerun.sampling.json_rules import answer_rules
from forerun.sampling.response_format import Format
from forerun.tokenizer.tokenizer import Tokenizer

_JSON_LEXEME = re.compile(r'"[^"]*"|[,:] ?|.')


def call_syntax(toolbox: Toolbox, tokenizer: Tokenizer, answer: Format | None) -> Syntax:
    """Returns the reply's grammar. `answer` is what a reply without calls must fit."""
    form, tools = tokenizer.tool_use.form, toolbox.callable
    rules = [argument_rules(f"arguments_{i}", tool, tokenizer) for i, tool in enumerate(tools)]
    rules += [answer_rules("json", answer)] if answer else []
    heads = " | ".join(rule_of(head, tokenizer) for head in form.headers or form.heads)
    calls = (f"({heads.replace('$name', t.name)}) arguments_{i}" for i, t in enumerate(tools))
    rules.append(f"call: {_any(calls)}")
    build = _as_messages if form.headers else _in_content
    return Syntax(
        "\n".join(rules + build(toolbox, tokenizer, answer is not None)),
        "tools",
        may_be_text=not (toolbox.required or answer),
        has_header=bool(form.headers),
    )


def _any(rules: Iterable[str]) -> str:
    return " | ".join(rules)


def _in_content(toolbox: Toolbox, tokenizer: Tokenizer, is_json: bool) -> list[str]:
    form = tokenizer.tool_use.form
    trigger = marker_rule(form.trigger, tokenizer)
    tail = _any(rule_of(text, tokenizer) for text in form.tails)
    more = f"({rule_of(form.joint, tokenizer)} call tail)*" * (form.parallel and toolbox.parallel)
    ending = f"{rule_of(form.ending, tokenizer)}?" if form.ending else ""
    # A line break after a call must not commit the model to another one.
    ending = f"{SPACE} {ending}" if more and not form.closing else ending
    rules = [
        f"tail: {tail}",
        f"rest: tail {more} {rule_of(form.closing, tokenizer)} {ending}",
        f"calls: {rule_of(form.opening.removeprefix(form.trigger), tokenizer)} call rest",
    ]
    bare = {
        head.replace("$name", tool.name): f"arguments_{index} rest"
        for index, tool in enumerate(toolbox.callable)
        for head in form.bare_heads
    }
    if toolbox.required or is_json:
        # The lexer never goes back, so a head that may turn out to be JSON has JSON's lexemes.
        split = ((map(json.dumps, _JSON_LEXEME.findall(head)), rest) for head, rest in bare.items())
        ways = [] if form.opens else [f"{' '.join(head)} {rest}" for head, rest in split]
        ways += [f"{trigger} calls"] + ["json"] * (not toolbox.required)
        return [*rules, f"answer: {_any(ways)}"]
    rules += [f"BARE_{n}: /\\s*/ {json.dumps(head)}" for n, head in enumerate(bare)]
    no_bare = f" & ~(({_any(f'BARE_{n}' for n in range(len(bare)))}) {ANYTHING})" if bare else ""
    # The model may think again, or close thoughts that it never opened.
    marks, again = [f"<[{token}]>" for token in tokenizer.thought_markers()], ""
    if tokenizer.thought_tokens and not tokenizer.thought_format.channel:
        # The parser reads no call in such thoughts, so a call's marker must start none there.
        again = f" | TEXT {marks.pop(0)} thoughts"
    earlier = f"(TEXT ({_any(marks)}))*" if marks else ""
    ways = [f"BARE_{n} {rest}" for n, rest in enumerate(bare.values())]
    text, leads = text_without(form.trigger), "lead"
    if other := form.other_trigger:
        rules.append(up_to("other_lead", "TEXT", json.dumps(other)))
        text, leads = f"{text} & {text_without(other)}", "(lead | other_lead)"
    return [
        *rules,
        f"TEXT: {text}{no_bare}",
        up_to("lead", "TEXT", trigger),
        f"answer: {_any([*ways, f'{earlier} (TEXT | {leads} calls{again})'])}",
    ]


def _as_messages(toolbox: Toolbox, tokenizer: Tokenizer, is_json: bool) -> list[str]:
    """A call is a message to the tool, which a message that comments on it may precede."""
    form, thoughts = tokenizer.tool_use.form, tokenizer.thought_format
    final, comment = rule_of(thoughts.skipping, tokenizer), rule_of(form.comment, tokenizer)
    between = rule_of(thoughts.closing.removesuffix(thoughts.skipping), tokenizer)
    if toolbox.required:
        ways = ["call"]
    elif is_json:
        ways = ["call", f"{final} json"]
    else:
        ways = ["call", f"{final} TEXT", f"{comment} TEXT ({between} (call | {final} TEXT))?"]
    return [f"TEXT: {text_without(form.trigger)}", f"answer: {_any(ways)}"]
