"""A member of the jury as its drafter. It still votes, so the choice never changes the text."""

from forerun.backends.model import Model
from forerun.drafters.model import ModelDrafter
from forerun.engine.drafter import Context


class DrawnJuror(ModelDrafter):
    """Drafts for the requests whose seed draws it."""

    def __init__(self, jury: Model, index: int) -> None:
        super().__init__(jury.member(index))
        self._index, self._count = index, jury.members

    def applies_to(self, context: Context) -> bool:
        return context.seed % self._count == self._index
