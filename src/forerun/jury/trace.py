"""Shows what a jury did to the drafts, as two marked texts."""

from forerun.engine.events import Event, JuryTrace


def jury_trace(events: list[Event]) -> JuryTrace | None:
    votes = [event.votes for event in events if event.votes]
    draft = (f"[-{e.rejected}-]({e.objector})" if e.objector else e.text for e in events)
    final = (f"{{+{e.text}+}}({e.objector})" if e.objector else e.text for e in events)
    return JuryTrace("".join(draft), "".join(final), votes) if votes else None
