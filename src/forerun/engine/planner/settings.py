"""The planner's constants. `python -m benchmarks planner` shows what each one is worth."""

from dataclasses import dataclass

Average = tuple[float, float, float]  # a DecayingRatio's prior, the prior's weight, and its memory


@dataclass(frozen=True)
class Settings:
    # A probability. It bounds the tree, and so Python's time, where rows are nearly free.
    min_path_prob: float = 0.02
    # Rows. The price of one more row is its least mean over this many, since costs rise in steps.
    rows_ahead: int = 8
    # Rows. A lone request's larger plan is priced again at its own speed, which shortens a gamble.
    long_draft: int = 12

    # Passes. If a batch's rows or its plan are dear and drafting gains little, these follow with no
    # planning, whose own time grows with the batch.
    rest: int = 15
    # Tokens for each request and pass. Less is little: it mostly just ends one reply early.
    least_batch_gain: float = 0.1
    # Passes, and a speed-up. A lone request rests only briefly, since `lookup` may soon find a
    # match, and only while planning itself slows it, as it can where a pass takes a millisecond.
    lone_rest: int = 5
    losing: float = 0.95
    # Tokens for each pass. If plans that no drafter has asked for lose more, as where rows are
    # dear, a lone request takes the longer rest, which ends as soon as a drafter is promising.
    least_loss: float = 0.01

    # A share of decoding time. An idle drafter's exploration budget grows at this rate.
    exploration_share: float = 0.012

    # Tokens. A drafter prefills a backlog this small within its first call.
    small_backlog: int = 8
    # Tokens for each pass. A longer backlog is prefilled in parts, so that text keeps flowing.
    catch_up_tokens: int = 256
    # Passes. Prefilling a backlog must pay within these, since most replies end before their limit.
    horizon: float = 64
    # A share of the tokens that a reply may still have, for the same reason.
    expected_share: float = 0.5
    # Tokens for each request and pass that a drafter could gain if rows were free.
    max_profit: float = 2

    # A multiple of a drafter's usual time. A slower call counts as this, since it is a hiccup.
    outlier: float = 3
    # Calls. A drafter's times are averaged over about this many, since the machine's speed drifts.
    timing_memory: float = 12
    # The priors are hopeful, so a drafter is tried before it is judged. Memories count updates.
    speedup: Average = (1.3, 3, 16)
    usual_min_path_prob: Average = (0.1, 1, 4)
    efficiency: Average = (0.8, 1, 12)
    profit: Average = (1, 2, 64)
    blind_profit: Average = (0.1, 2, 24)
