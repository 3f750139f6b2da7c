"""The events, replies and statistics that the loop gives its callers."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abstain"]


@dataclass
class Stats:
    """Counts for one reply. A pass ends with one undrafted token, so tokens = passes + accepted."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, reused from an earlier request
    tokens: int = 0
    passes: int = 0
    drafted: int = 0
    accepted: int = 0
    rejected: int = 0
    first_token_s: float = 0.0
    decode_s: float = 0.0
    estimated_speedup: float = 1.0


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the target, before any processor or temperature."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Pass:
    """The draft tokens that one pass verified, and the tokens that it gave."""

    draft: list[int]
    parents: list[int]  # indices into `draft`; -1 is the root
    kept: list[int]


@dataclass(frozen=True)
class JuryTrace:
    draft_text: str  # with [-an overruled token-](the member that objected most)
    final_text: str  # with {+its replacement+}(that member)
    votes: list[dict[str, float]]  # for each token, each member's probability of it


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    seed: int
    stats: Stats
    logprobs: list[Logprob] | None = None
    trace: list[Pass] | None = None
    abstention: str | None = None  # why
    jury: JuryTrace | None = None
    prompt_logprobs: list[Logprob] | None = None  # from the prompt's second token on

    def to_dict(self) -> dict[str, Any]:
        """Returns the object that `--json` prints."""
        return {key: value for key, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Event:
    """One token of the reply, or a pass's likeliest draft tokens if `draft` is set.

    The other events' texts join to the reply's. Text is held back while it might be half a
    character or the start of a stop string, so it can be empty.
    """

    text: str
    token_ids: list[int]
    draft: bool = False
    accepted: bool = False  # a drafter had proposed this token
    rejected: str | None = None  # the draft token that this one replaced, if drafts are asked for
    logprob: Logprob | None = None
    votes: dict[str, float] | None = None  # each juror's probability of this token
    overruled: str | None = None  # the other token that the drafting juror would have written
    objector: str | None = None  # the juror that thought least of that, or of the rejected token
    reply: Reply | None = None  # on the last event
    prompt_logprobs: list[Logprob] | None = None  # on the first
