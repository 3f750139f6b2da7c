"""What a jury did to the drafts, as two marked texts."""

import math

from forerun.engine.events import Event, JuryTrace
from forerun.engine.target import Scores


def votes_for(scores: Scores, token: int) -> dict[str, float] | None:
    return {name: math.exp(own[token]) for name, own in scores.member_logprobs.items()} or None


def objector_to(scores: Scores, token: int) -> str | None:
    return min(
        scores.member_logprobs, key=lambda name: scores.member_logprobs[name][token], default=None
    )


def jury_trace(events: list[Event]) -> JuryTrace | None:
    votes = [event.votes for event in events if event.votes]
    if not votes:
        return None
    draft = (f"[-{e.rejected}-]({e.objector})" if e.objector else e.text for e in events)
    final = (f"{{+{e.text}+}}({e.objector})" if e.objector else e.text for e in events)
    return JuryTrace("".join(draft), "".join(final), votes)
