"""Adds up what each drafter of an engine proposed, gained and cost."""

from collections.abc import Sequence
from dataclasses import dataclass

from forerun.api.loading import ALWAYS
from forerun.engine.accounting import Account, Trace
from forerun.engine.events import Reply

_WORKING = ("propose", "catch_up", "read", "observe")  # the other methods only answer or tidy up


@dataclass(frozen=True)
class DrafterResult:
    """One drafter's figures. A token that several drafters proposed counts for each of them."""

    proposed: int
    verified: int
    accepted: int
    accepted_alone: int  # no other drafter had proposed these
    calls: int  # of propose, catch_up, read and observe
    ms_per_pass: float  # all of its time, over all passes that gave tokens
    decode_share: float  # its part of the time after the first token
    seconds: dict[str, float]  # by method


def drafter_results(replies: Sequence[Reply]) -> dict[str, DrafterResult]:
    """Returns the figures by the drafters' names. Only replies with a trace have any."""
    traced = [reply for reply in replies if isinstance(reply.trace, Trace)]
    accounts: dict[str, list[Account]] = {}
    for reply in traced:
        assert isinstance(reply.trace, Trace)
        for account in reply.trace.accounts:
            accounts.setdefault(account.name, []).append(account)
    passes = sum(reply.stats.passes for reply in traced)
    decode_s = sum(reply.stats.decode_s for reply in traced)
    results = {name: _result(own, passes, decode_s) for name, own in accounts.items()}
    return {name: result for name, result in results.items() if result.calls or name not in ALWAYS}


def _result(accounts: list[Account], passes: int, decode_s: float) -> DrafterResult:
    methods = sorted({method for account in accounts for method in account.seconds})
    seconds = {m: sum(account.seconds.get(m, 0.0) for account in accounts) for m in methods}
    return DrafterResult(
        proposed=sum(account.proposed for account in accounts),
        verified=sum(account.verified for account in accounts),
        accepted=sum(account.accepted for account in accounts),
        accepted_alone=sum(account.accepted_alone for account in accounts),
        calls=sum(account.calls[method] for account in accounts for method in _WORKING),
        ms_per_pass=1000 * sum(seconds.values()) / max(passes, 1),
        decode_share=sum(account.decode_s for account in accounts) / decode_s if decode_s else 0.0,
        seconds=seconds,
    )
