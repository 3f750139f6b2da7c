"""What a drafter is told about a request."""

from dataclasses import dataclass

from forerun.sampling.grammar import Grammar


@dataclass(eq=False)
class Context:
    """One request, for as long as it runs. Drafters key their state by it, and never change it."""

    tokens: list[int]  # the prompt and the reply so far
    prompt_length: int
    prediction: list[int]
    isolated: bool  # draft tokens must not depend on other requests
    seed: int
    scope: str = ""  # what is remembered from one scope must not shape the drafts for another
    header_start: int = 0  # where the reply's header starts in the prompt, if that is known
    grammar: Grammar | None = None
