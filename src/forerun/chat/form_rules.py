"""Translates a text of a tool-call form into a grammar's rule, and into a parser's pattern."""

import json
import re
from collections.abc import Mapping

import regex

from forerun.sampling.grammar import marker_rule
from forerun.tokenizer.call_forms import MARKER
from forerun.tokenizer.tokenizer import Tokenizer

_ID = "[A-Za-z0-9_-]{1,32}"


def rule_of(text: str, tokenizer: Tokenizer, **rules: str) -> str:
    """`rules` stand for the text's other placeholders."""
    tokens = [re.escape(m) for m in MARKER.findall(text) if tokenizer.marker_id(m) is not None]
    special = "|".join([*tokens, r"\n *", r"\$id", *(rf"\${name}" for name in rules)])
    parts = []
    for index, part in enumerate(re.split(f"({special})", text)):
        if index % 2 == 0:
            parts += [json.dumps(part)] if part else []
        elif part[0] == "$":
            parts.append(rules.get(part[1:], f"/{_ID}/"))
        elif part[0] == "\n":
            parts.append(rf"/[ \n]{{0,{max(2, len(part))}}}/")
        else:
            parts.append(marker_rule(part, tokenizer))
    return " ".join(parts) or '""'


def pattern_of(text: str, **patterns: str) -> str:
    """The pattern is looser than the rule, in that any white space may be left out."""
    fields: Mapping[str, str] = {"$id": _ID} | {f"${name}": own for name, own in patterns.items()}
    parts = re.split(r"(\s+|\$(?:id|name|key))", text)
    return "".join(r"\s*" if p.isspace() else fields.get(p) or regex.escape(p) for p in parts)
