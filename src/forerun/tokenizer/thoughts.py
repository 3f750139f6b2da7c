"""The markers between which a thinking model writes its thoughts, before its answer."""

import enum

OPENING, CLOSING = "<think>", "</think>"


class Thoughts(enum.Enum):
    """Whether the reply to a prompt can start with thoughts."""

    NONE = enum.auto()
    POSSIBLE = enum.auto()  # the reply may open them
    OPEN = enum.auto()  # the chat template has opened them

    @classmethod
    def after(cls, prompt_tail: str, has_markers: bool) -> "Thoughts":
        tail = prompt_tail.rstrip()
        if not has_markers or tail.endswith(CLOSING):
            return cls.NONE
        return cls.OPEN if tail.endswith(OPENING) else cls.POSSIBLE
