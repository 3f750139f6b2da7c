"""Drafts with a member of the jury. The member still votes, so this never changes the text."""

from collections.abc import Iterable
from dataclasses import replace

from forerun.common.errors import ForerunError
from forerun.drafters.model import ModelDrafter
from forerun.engine.context import Context
from forerun.engine.drafter import Drafter
from forerun.jury.ensemble import Member
from forerun.jury.target import Jury


class JurorDrafter(ModelDrafter):
    """Drafts for the requests whose seed draws this member from among `drawn`."""

    def __init__(self, member: Member, drawn: list[Member]) -> None:
        assert member.alone
        super().__init__(member.alone())
        self.member, self._drawn = member, drawn

    def applies_to(self, context: Context) -> bool:
        return self._drawn[context.seed % len(self._drawn)] is self.member


def juror_drafters(jury: Jury | None, name: str) -> dict[str, Drafter]:
    """Returns the drafter for the named member, or one for each member if there is no name."""
    models = {member.name: member for member in jury.members if member.alone} if jury else {}
    if not models or name not in ("", *models):
        known = f"its models are {', '.join(models)}" if models else "give a model as --juror"
        raise ForerunError(f"the draft must be a member of the jury: {known}")
    if name:
        return {f"juror {name}": JurorDrafter(models[name], [models[name]])}
    return {f"juror {n}, if drawn": JurorDrafter(m, [*models.values()]) for n, m in models.items()}


def drafted_by(jury: Jury, drafters: Iterable[Drafter]) -> Jury:
    """Returns the jury for an engine with these drafters, which knows whom it overrules."""
    own = [drafter for drafter in drafters if isinstance(drafter, JurorDrafter)]

    def drafting(context: Context) -> str | None:
        return next((drafter.member.name for drafter in own if drafter.applies_to(context)), None)

    return replace(jury, drafting=drafting)
