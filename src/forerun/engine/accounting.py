"""Counts what each drafter does for a request that has `trace` on."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from forerun.engine.events import Pass
from forerun.engine.tree import VerifyTree


@dataclass
class Account:
    """One drafter's part in one request. A token that several propose counts for each of them."""

    name: str
    proposed: int = 0
    verified: int = 0
    accepted: int = 0
    accepted_alone: int = 0  # no other drafter had proposed these
    calls: Counter[str] = field(default_factory=Counter)  # by method
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by method
    first_token_s: float = 0.0  # its part of the request's time to the first token
    decode_s: float = 0.0  # and of the time after that

    def add_call(self, method: str, seconds: float) -> None:
        self.calls[method] += 1
        self.seconds[method] += seconds


class Trace(list[Pass]):
    """A reply's passes. The accounts travel with them, and stay out of the reply's JSON."""

    accounts: Sequence[Account] = ()  # by the drafter's index

    def count_last_pass(self, tree: VerifyTree, path: list[int], untested: range) -> None:
        """Adds the last pass to the accounts.

        `path` has the committed rows, and `untested` those beyond the end of the reply.
        """
        accounts, nodes = self.accounts, tree.tree.nodes
        for node in nodes:
            for index, tokens in node.confidences.items():
                accounts[index].proposed += len(tokens)
        for row in range(1, len(tree.nodes)):
            node = nodes[tree.nodes[row]]
            by = [i for i, tokens in nodes[node.parent].confidences.items() if node.token in tokens]
            for index in by:
                accounts[index].verified += row not in untested
                if row in path:
                    accounts[index].accepted += 1
                    accounts[index].accepted_alone += len(by) == 1
        for account in accounts:
            if len(self) == 1:
                account.first_token_s = sum(account.seconds.values())
            else:
                account.decode_s = sum(account.seconds.values()) - account.first_token_s
