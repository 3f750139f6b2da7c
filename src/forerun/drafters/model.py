"""Drafts with a small model that has the target's vocabulary."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from forerun.backends.logits import for_drafting
from forerun.backends.model import ForwardInput, KVSequence, Model
from forerun.drafters.logit_correction import LogitCorrection
from forerun.engine.context import Context
from forerun.engine.draft import Draft
from forerun.engine.drafter import CachingDrafter, Outcome

# The model reads at most this much of the text. Further back, its reading and its attention cost
# more than they add to what lookup finds there.
WINDOW = 1536


def window_start(length: int, window: int) -> int:
    """Returns where the model starts to read. That moves in steps, so that prefixes stay cached."""
    excess, step = length - (window - min(16, window // 4)), max(1, window // 3)
    return max(0, -(-excess // step) * step)


def known_ids(model: Model, tokens: Iterable[int]) -> list[int]:
    """Replaces the ids that a draft model lacks, which costs only acceptance."""
    size = model.vocab_size
    return [token if token < size else 0 for token in tokens]


def commit_along(sequence: KVSequence, tokens: list[int]) -> None:
    """Commits the pending rows that hold the first of these tokens, and drops the others."""
    rows = {key: row for row, key in enumerate(zip(sequence.parents, sequence.pending))}  # noqa: B905
    path = [-1]
    for token in tokens:
        if (path[-1], token) not in rows:
            break
        path.append(rows[path[-1], token])
    if rows:
        sequence.commit(path[1:])


@dataclass
class _State:
    sequence: KVSequence
    start: int  # the model reads the context from here
    draft: Draft | None = None
    rows: dict[int, int] = field(default_factory=dict)  # the draft's nodes: the pending rows
    correction: LogitCorrection = field(default_factory=LogitCorrection)


class ModelDrafter(CachingDrafter):
    """Drafts from a model's whole vocabulary: trimming it loses more tokens than it saves time."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._states: dict[Context, _State] = {}

    def propose(self, drafts: list[Draft]) -> None:
        """Expands the whole frontier in one pass of the model, other drafters' nodes included."""
        work = [(draft, *entry) for draft in drafts if (entry := self._rows(draft))]
        try:
            outputs = self.model.forward([rows for _, _, rows in work]) if work else []
        except Exception:
            for draft, _, _ in work:  # each starts afresh, since the pass may be half written
                self.cache.close(self._states.pop(draft.context).sequence, reusable=False)
            raise
        for (draft, nodes, _), output in zip(work, outputs, strict=True):
            correction = self._states[draft.context].correction
            if first := len(output.logits) - len(nodes):
                correction.pair_last(for_drafting(output.logits, 0))
            for row, node in enumerate(nodes, first):
                logits = for_drafting(output.logits, row)
                draft.add_logits(node, correction.corrected(draft, node, logits))

    def observe(self, context: Context, outcome: Outcome) -> None:
        if context in self._states and not context.isolated:
            self._states[context].correction.observe(outcome)

    def backlog(self, context: Context) -> int:
        state = self._synced(context)
        return len(context.tokens) - state.start - len(state.sequence.tokens)

    def catch_up(self, context: Context, tokens: int) -> None:
        state = self._synced(context)
        self.model.prefill(state.sequence, self._unread(context, state)[:tokens])

    def release(self, context: Context) -> None:
        if context in self._states:
            state = self._states.pop(context)
            try:
                self._commit_accepted(context, state)
            finally:
                self.cache.close(state.sequence)

    def _rows(self, draft: Draft) -> tuple[list[int], ForwardInput] | None:
        """Returns the rows that give the frontier's logits, and the nodes that those belong to."""
        context = draft.context
        state = self._states.get(context)
        tokens, parents, nodes, before_root = [], [], [], False
        if state is None or state.draft is not draft:
            if (backlog := self.backlog(context)) > self.model.prefill_rows:
                self.catch_up(context, backlog - 1)
            state = self._states[context]
            tokens = self._unread(context, state)
            parents, nodes = list(range(-1, len(tokens) - 1)), [0]
            state.draft, state.rows = draft, {0: len(tokens) - 1}
            before_root = len(tokens) > 1 and state.correction.lacks_last
        room = self.model.context_length - (len(context.tokens) - state.start)
        for node in draft.frontier:
            path, parent = draft.path(node), state.rows.get(draft.parent(node))
            row = len(state.sequence.pending) + len(tokens)
            fits = len(path) <= room and (self.model.takes_trees or parent == row - 1)
            if parent is not None and fits:
                state.rows[node] = row
                tokens += known_ids(self.model, path[-1:])
                parents.append(parent)
                nodes.append(node)
        rows = ForwardInput(state.sequence, tokens, parents, before_root + len(nodes))
        return (nodes, rows) if nodes else None

    def _synced(self, context: Context) -> _State:
        """Drops the rows of rejected draft tokens, and makes sure of room for new ones."""
        start = window_start(len(context.tokens), min(self.model.context_length, WINDOW))
        if context in self._states and self._states[context].start != start:
            self.release(context)
        if context not in self._states:
            tokens = known_ids(self.model, context.tokens[start:])
            sequence = self.cache.open(tokens, context.scope, header=context.header_start - start)
            self._states[context] = _State(sequence, start)
        state = self._states[context]
        self._commit_accepted(context, state)
        return state

    def _commit_accepted(self, context: Context, state: _State) -> None:
        state.draft = None
        if state.sequence.pending:  # the last token is needed for its logits
            commit_along(state.sequence, self._unread(context, state)[:-1])

    def _unread(self, context: Context, state: _State) -> list[int]:
        return known_ids(self.model, context.tokens[state.start + len(state.sequence.tokens) :])
