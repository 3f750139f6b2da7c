"""Shows where a jury overruled its drafting member, as two marked texts."""

from forerun.engine.events import Event, JuryTrace


def jury_trace(events: list[Event]) -> JuryTrace | None:
    draft, final = [], []
    for event in events:
        if event.overruled is None:
            draft.append(event.text)
            final.append(event.text)
            continue
        # The text that comes with an abstention is what was held back before it.
        before, own = ("", event.text) if event.token_ids else (event.text, "")
        draft.append(f"{before}[-{event.overruled}-]({event.objector})")
        final.append(f"{before}{{+{own}+}}({event.objector})")
    votes = [event.votes for event in events if event.votes]
    has_any = votes or draft != final
    return JuryTrace("".join(draft), "".join(final), votes) if has_any else None
