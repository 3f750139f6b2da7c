"""Trees, prefill in any pieces and forks leave recurrent layers the bits of plain decoding."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import VOCABULARY, held_pages, logits_of, random_ids, save_tiny
from tiny_families import HYBRIDS

from forerun import _native
from forerun.api.loading import load_target
from forerun.backends.model import ForwardInput

PIECE = 16
tokens = st.integers(0, VOCABULARY - 1)


@pytest.fixture(scope="module", params=["qwen3.5", "lfm2"])
def folder(request, tmp_path_factory):
    family, settings = HYBRIDS[request.param]
    return save_tiny(tmp_path_factory.mktemp("hybrid"), family, **settings)


@cache
def model_of(folder, threads=3):
    model = load_target(folder, threads=threads).model
    model.prefill_rows = PIECE
    return model


def state_of(model, sequence):
    """Returns the state after the committed tokens, which the next pass brings about."""
    fork = sequence.fork(len(sequence.tokens))
    model.forward([ForwardInput.chain(fork, [0], 1)])
    state = model.state_pools.states.cache.read(fork.state)
    fork.release()
    return state


def plainly(model, text):
    """Returns the last logits and the state, from a token at a time."""
    sequence = model.new_sequence()
    for token in text:
        (output,) = model.forward([ForwardInput.chain(sequence, [token], 1)])
        sequence.commit([0])
    results = output.logits[0].tobytes(), state_of(model, sequence)
    sequence.release()
    return results


def path_to(parents, row):
    return [] if row < 0 else [*path_to(parents, parents[row]), row]


@given(st.data())
def test_each_node_equals_its_path_and_each_commit_leaves_plain_decodings_state(folder, data):
    model, plain = model_of(folder, 4), model_of(folder, 1)
    held = held_pages(model)  # by examples that were cut short
    sequence, other = model.new_sequence(), model.new_sequence()
    model.prefill(sequence, data.draw(st.lists(tokens, max_size=20)))
    for _ in range(3):
        # A draft model grows its tree over several passes.
        for _ in range(data.draw(st.integers(1, 2))):
            first, own = len(sequence.pending), data.draw(st.lists(tokens, min_size=1, max_size=5))
            parents = [data.draw(st.integers(-1, first + i - 1)) for i in range(len(own))]
            beside = ForwardInput.chain(other, random_ids(3), 1)
            _, output = model.forward([beside, ForwardInput(sequence, own, parents, len(own))])
            other.commit([0, 1, 2])
            for row, logits in enumerate(output.logits, first):
                path = [sequence.pending[at] for at in path_to(sequence.parents, row)]
                assert logits.tobytes() == logits_of(plain, sequence.tokens + path)[-1].tobytes()
        sequence.commit(
            path_to(sequence.parents, data.draw(st.integers(0, len(sequence.pending) - 1)))
        )
        assert state_of(model, sequence) == plainly(plain, sequence.tokens)[1]
    sequence.release()
    other.release()
    assert held_pages(model) == held


@pytest.mark.parametrize("kernels", _native.instruction_sets())
def test_a_prompt_may_end_just_past_a_piece_of_prefill(folder, kernels, monkeypatch):
    monkeypatch.setenv("FORERUN_KERNELS", kernels)
    model, states = model_of.__wrapped__(folder), set()
    for extra in range(1, 11):
        text, sequence = random_ids(2 * PIECE + extra), model.new_sequence()
        model.prefill(sequence, text[: 2 * PIECE])
        (output,) = model.forward([ForwardInput.chain(sequence, text[2 * PIECE :], 1)])
        sequence.commit(list(range(extra)))
        assert (output.logits[0].tobytes(), state_of(model, sequence)) == plainly(model, text)
        states.add(state_of(model, sequence))
    assert len(states) == 10


def test_a_fork_starts_at_a_snapshot_or_within_the_last_pass(folder):
    model, text = model_of(folder), random_ids(50)
    sequence = model.new_sequence()
    sequence.snapshot_points = {1, PIECE, 23}
    model.prefill(sequence, text[:45])
    model.forward([ForwardInput.chain(sequence, text[45:], 5)])
    sequence.commit(list(range(5)))
    forkable = [n for n in range(51) if sequence.longest_fork(n) == n]
    assert forkable == [0, 1, PIECE, 23, *range(45, 51)]
    assert sequence.longest_fork(44) == 23
    with pytest.raises(ValueError, match="cannot go back"):
        sequence.fork(24)
    before = state_of(model, sequence)
    for length in forkable:
        model.prefill(fork := sequence.fork(length), [7, 8])
        assert state_of(model, fork) == plainly(model, [*text[:length], 7, 8])[1]
        fork.release()
    assert state_of(model, sequence) == before
    sequence.release()
    assert held_pages(model) == 0


def test_spare_snapshots_are_few_and_go_first(folder, monkeypatch):
    monkeypatch.setattr("forerun.backends.native.states.SNAPSHOT_GAP", 30)
    model = model_of(folder)
    sequence = model.new_sequence()
    sequence.snapshot_points = {5}
    model.prefill(sequence, random_ids(400))
    assert len(sequence.snapshots) == 4
    assert max(np.diff([*sorted(sequence.snapshots), 400])) < 200
    size = sum(sequence.pages().values())
    sequence.narrow()
    assert [*sequence.snapshots] == [5]
    assert size - sum(sequence.pages().values()) == 3 * model.state_pools.states.page_bytes
    sequence.release()


def test_a_sequence_whose_prompt_rows_were_dropped_goes_on_only_through_a_fork(folder):
    model, text = model_of(folder), random_ids(12)
    sequence = model.new_sequence()
    sequence.snapshot_points = {4, 10}
    model.prefill(sequence, text[:8])
    model.forward([ForwardInput.chain(sequence, text[8:], 1)])
    with pytest.raises(ValueError, match="branches off"):
        model.forward([ForwardInput(sequence, [1], [0], 1)])
    sequence.commit([])
    with pytest.raises(ValueError, match="dropped"):
        model.prefill(sequence, [1])
    assert ([*sequence.snapshots], sequence.longest_fork(8)) == ([4], 4)
    sequence.release()
    assert held_pages(model) == 0


def test_a_pass_that_is_refused_changes_nothing(folder):
    model, text = model_of(folder), random_ids(6)
    sequence = model.new_sequence()
    sequence.snapshot_points = {7}
    model.forward([ForwardInput.chain(sequence, text, 6)])
    sequence.commit(list(range(6)))
    with pytest.raises(ValueError, match="vocabulary"):
        model.prefill(sequence, [1, VOCABULARY])
    assert state_of(model, sequence) == plainly(model, text)[1]
    sequence.release()
    assert held_pages(model) == 0
