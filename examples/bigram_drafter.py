"""A drafter of your own. Compare it with the built-in one:

forerun bench --draft examples/bigram_drafter.py:Bigrams --compare lookup
"""

from collections import Counter, defaultdict
from itertools import pairwise

import forerun


class Bigrams(forerun.Drafter):
    """Drafts the tokens that have most often followed a node's token."""

    scoped = True  # what it learns from one client of a server never drafts for another

    def __init__(self):
        self.after = defaultdict(Counter)

    def propose(self, drafts):
        for draft in drafts:
            for node in draft.frontier:  # the planner calls again with the promising children
                counts = self.after[draft.context.scope, draft.token(node)]
                for token, count in counts.most_common(3):
                    draft.add(node, token, confidence=count / (counts.total() + 1))

    def observe(self, context, outcome):
        committed = context.tokens[-len(outcome.path) - 1 :]
        for token, following in pairwise(committed):
            self.after[context.scope, token][following] += 1
