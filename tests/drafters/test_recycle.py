"""What `recycle` takes from the last pass. Each test's last token, 2, has never had a row."""

import numpy as np
import pytest

import forerun
from forerun.backends.logits import by_token, logits_at
from forerun.drafters.recycle import RecycleDrafter
from forerun.engine.drafter import Outcome
from forerun.engine.request import Request, RequestState
from forerun.sampling.options import Options


def row(rest=-14.0, **logits):
    values = np.full(32, rest, np.float32)
    values[[int(name[1:]) for name in logits]] = list(logits.values())
    return values


def proposed_after(root_row, rejected_row, **options):
    """The root 1 has given 2, in place of the draft token 3. Returns the next confidences."""
    req, drafter = RequestState(Request([1], Options(**options)), print, 99), RecycleDrafter()
    req.context.tokens.append(2)
    drafter.observe(req.context, Outcome([1, 3], [-1, 0], np.stack([root_row, rejected_row]), [0]))
    draft = forerun.Draft(req, None, 32, 4)
    draft.frontier = [0]
    drafter.propose([draft])
    return draft._tree.nodes[0].confidences[0]


def test_the_successors_of_a_rejected_token_are_proposed_for_its_replacement():
    assert proposed_after(row(t2=0), row(t20=0))[20] > 0.2


@pytest.mark.parametrize(("likelier", "other"), [(20, 21), (21, 20)])
def test_the_last_row_decides_between_equal_successors(likelier, other):
    confidences = proposed_after(row(t2=0, **{f"t{likelier}": -7}), row(t20=0, t21=0))
    assert confidences[likelier] > 2 * confidences[other] > 0


def test_a_token_that_a_function_leaves_out_is_not_ruled_out():
    assert proposed_after(row(-np.inf, t2=0), row(t20=0))[20] > 0.2


def test_an_isolated_request_takes_nothing_that_a_preemption_would_lose():
    assert 20 not in proposed_after(row(t2=0), row(t20=0), accept="typical")


def test_a_token_that_is_no_candidate_gets_the_lowest_logit():
    candidates = by_token(np.array([7, 3], np.int32), np.array([2, -1], np.float32), 32)
    assert logits_at(candidates, [3, 5, 7]) == [-1, -1, 2]
