"""Drafts what a grammar forces, such as a tool call's markup or the only key that is left."""

from forerun.engine.context import Context
from forerun.engine.draft import Draft
from forerun.engine.drafter import Drafter


class ForcedDrafter(Drafter):
    scoped = True

    def applies_to(self, context: Context) -> bool:
        return context.grammar is not None

    def is_promising(self, context: Context) -> bool:
        return bool(context.grammar and context.grammar.forced_after([]))

    def propose(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            assert draft.context.grammar
            for node in draft.frontier:
                for token in draft.context.grammar.forced_after(draft.path(node)):
                    if not draft.wants(node):
                        break
                    node = draft.add(node, token, 1.0)
