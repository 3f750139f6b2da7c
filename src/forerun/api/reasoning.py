"""Turns a prompt and `reason`'s options into work, for the library, the server and batches."""

from collections.abc import Mapping
from dataclasses import fields
from numbers import Integral
from typing import Any

from forerun.api.service import Service
from forerun.backends.model import FINAL
from forerun.common.errors import ForerunError
from forerun.common.validation import MAX_VOCABULARY
from forerun.engine.procedure import Procedure
from forerun.reasoning.branching import DEFAULT_TOKENS, MAX_OPENING, Branching, Method
from forerun.sampling.options import Options, checked
from forerun.tokenizer.messages import checked_messages
from forerun.tokenizer.prompts import Prompt

METHOD = [option.name for option in fields(Method)]
OWN_OPTIONS = {"reason", *METHOD} - {"top_p"}  # giving any of these asks for reasoning

_LIMITS = {"max_tokens", "stop", "stop_token_ids", "max_draft_tokens"}
_LIMITS |= {"chat_template_kwargs", "think", "cache_salt"}
_GREEDY = {"temperature": 0, "repetition_penalty": 1, "seed": 0}


def merged_options(
    shared: Mapping[str, Any], own: Mapping[str, Any]
) -> tuple[bool, dict[str, Any]]:
    """Returns whether a request reasons, and its options, of which its own override shared ones."""
    all_reason = shared.get("reason", not OWN_OPTIONS.isdisjoint(shared))
    if not own.get("reason", all_reason or not OWN_OPTIONS.isdisjoint(own)):
        return False, {n: value for n, value in {**shared, **own}.items() if n not in OWN_OPTIONS}
    # Unless all reason, the shared sampling options are meant for the others.
    options = {n: v for n, v in shared.items() if all_reason or n in _LIMITS | OWN_OPTIONS}
    return True, {name: value for name, value in {**options, **own}.items() if name != "reason"}


def method_of(options: Mapping[str, Any]) -> Method:
    """Returns the method, and refuses an option that branches would have to ignore."""
    neutral = vars(Options())
    for name, value in options.items():
        if name not in (*METHOD, *neutral):
            raise ForerunError(f"reason has no option {name!r:.60}")
        if name in (*METHOD, *_LIMITS, "seed") or value is None:
            continue
        if checked(name, value, MAX_VOCABULARY) != neutral[name]:
            raise ForerunError(
                f"{name} does not apply to reasoning, whose branches are greedy: leave it out", name
            )
    return Method(**{name: options[name] for name in METHOD if options.get(name) is not None})


def procedure_for(
    service: Service,
    prompt: Prompt,
    options: Mapping[str, Any],
    raw: bool = False,
    with_greedy: bool = False,
) -> Procedure:
    method = method_of(options)
    limits = {name: options[name] for name in _LIMITS if options.get(name) is not None}
    request = service.request(prompt, {"max_tokens": DEFAULT_TOKENS, **limits, **_GREEDY}, raw)
    if method.select == "entropy":
        service.engine.target.model.check_hidden_state_layers((FINAL,), "select entropy")
    if len(request.prompt) + MAX_OPENING + 1 >= service.encoder.context_length:
        raise ForerunError("the prompt leaves no room to reason in the model's context: shorten it")
    question = _question(service, prompt) if service.tokenizer else ""
    return Branching(request, question, method, with_greedy).procedure()


def _question(service: Service, prompt: Any) -> str:
    """Returns the user's last message, without the chat template's text."""
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt[0], Integral):
        return service.encoder.decode(prompt)
    said = [m["content"] for m in checked_messages(prompt) if m["role"] == "user"]
    return str(said[-1]) if said else ""
