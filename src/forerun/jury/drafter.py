"""Drafts with a member of the jury. The member still votes, so this never changes the text."""

from forerun.common.errors import ForerunError
from forerun.drafters.model import ModelDrafter
from forerun.engine.context import Context
from forerun.engine.drafter import Drafter
from forerun.jury.target import Jury


class DrawnJuror(ModelDrafter):
    """Drafts for the requests whose seed draws this member."""

    def __init__(self, jury: Jury, index: int) -> None:
        super().__init__(jury.model.members[index]())
        self._index, self._count = index, len(jury.names)

    def applies_to(self, context: Context) -> bool:
        return context.seed % self._count == self._index


def juror_drafters(jury: Jury | None, name: str) -> dict[str, Drafter]:
    """Returns the drafter for the named member, or one for each member if there is no name."""
    if not jury or name not in ("", *jury.names):
        known = f"its members are {', '.join(jury.names)}" if jury else "give --juror"
        raise ForerunError(f"the draft must be a member of the jury: {known}")
    if name:
        return {f"juror {name}": ModelDrafter(jury.model.members[jury.names.index(name)]())}
    return {f"juror {n}, if drawn": DrawnJuror(jury, i) for i, n in enumerate(jury.names)}
