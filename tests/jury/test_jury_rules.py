"""What each rule guarantees against members that may say anything."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from support import eager

from forerun.api.loading import Loaded
from forerun.backends.callables import Caller
from forerun.backends.function import FunctionModel
from forerun.drafters.lookup import LookupDrafter
from forerun.engine.target import Abstention
from forerun.jury.ensemble import EnsembleModel, EnsembleOutput, Member
from forerun.jury.target import Jury, Rule
from forerun.sampling.generation_config import GenerationConfig

SIZE = 5
honest = st.lists(st.floats(-25, 0), min_size=SIZE, max_size=SIZE)
anything = st.floats(-40, 40) | st.floats(width=32, allow_nan=False, allow_infinity=False)
hostile = st.lists(anything, min_size=SIZE, max_size=SIZE)
hostile |= st.lists(
    anything | st.sampled_from([np.nan, np.inf, -np.inf]), min_size=SIZE, max_size=SIZE
)
juries = st.tuples(honest, st.lists(hostile, min_size=1, max_size=4), st.integers(0, 4))


def constant(logits):
    model = FunctionModel(lambda tokens: np.float32([logits] * len(tokens)), None, Caller())
    model.vocab_size = len(logits)
    return model


def jury_of(members, rule):
    parts = [(constant(logits), [Member(f"member {i}")]) for i, logits in enumerate(members)]
    jury = Jury(EnsembleModel(parts), [member for _, (member,) in parts], rule)
    return Loaded(jury.model, "", None, None, GenerationConfig(), None, jury=jury)


def distribution(members, rule):
    loaded = jury_of(members, rule)
    logits = {f"member {i}": np.float32([own]) for i, own in enumerate(members)}
    output = EnsembleOutput(None, members=logits)
    return softmax(loaded.jury.score(output, 0, None, None).penalised)


def test_veto_never_emits_a_vetoed_token():
    seen = Counter()
    options = st.fixed_dictionaries(
        {
            "temperature": st.sampled_from([0, 1, 100]),
            "top_k": st.sampled_from([0, 4]),
            "top_p": st.sampled_from([0.9, 1]),
            "repetition_penalty": st.sampled_from([1, 0.01, 100]),
            "frequency_penalty": st.sampled_from([0, 100]),
            "accept": st.sampled_from(["exact", "rejection"]),
            "seed": st.integers(0, 9),
        }
    )

    @settings(max_examples=400)
    @given(juries, options, st.sampled_from([None, 0.001, 1]))
    def check(jury, options, beta):
        truth, others, place = jury
        vetoed = np.flatnonzero(softmax(truth) < 0.999e-4).tolist()
        loaded = jury_of([*others[:place], truth, *others[place:]], Rule("veto", beta))
        llm, bias = eager(loaded, LookupDrafter()), dict.fromkeys(vetoed, 1e9)
        reply = llm.generate([*range(SIZE)] * 2, max_tokens=6, logit_bias=bias, **options)
        assert not set(reply.token_ids) & set(vetoed)
        assert (reply.finish_reason == "abstain") == bool(reply.abstention)
        seen[reply.finish_reason] += bool(vetoed)

    check()
    assert min(seen["abstain"], seen["length"]) > 10


def test_min_keeps_its_bound():
    seen = Counter()

    @settings(max_examples=400)
    @given(juries, st.sampled_from([0.001, 0.05, 0.5]))
    def check(jury, floor):
        truth, others, place = jury
        try:
            found = distribution(
                [*others[:place], truth, *others[place:]], Rule("min", abstain_below=floor)
            )
        except Abstention:
            seen["abstained"] += 1
        else:
            assert (found <= softmax(truth) / floor * 1.0001).all()
            seen["spoke"] += 1

    check()
    assert min(seen["abstained"], seen["spoke"]) > 10


def test_two_poisoned_members_overrule_an_honest_one_under_product():
    members = np.log([[1e-6, 1 - 1e-6], [0.9999, 1e-4], [0.9999, 1e-4]]).tolist()
    assert distribution(members, Rule("product", 1))[0] == pytest.approx(0.990, abs=1e-3)
    assert distribution(members, Rule("product"))[0] == pytest.approx(0.823, abs=1e-3)
    assert distribution(members, Rule("veto", veto_below=1e-5))[0] == 0
    with pytest.raises(Abstention, match=r"below 0\.05; member 0 agrees least"):
        distribution(members, Rule("min"))


def test_the_default_exponent_keeps_the_temperature():
    members = [np.log([0.6, 0.3, 0.1]).tolist()] * 3
    assert distribution(members, Rule()) == pytest.approx([0.6, 0.3, 0.1], abs=1e-6)
    assert distribution(members, Rule(beta=1)) == pytest.approx([0.885, 0.111, 0.004], abs=1e-3)


def test_the_penalty_applies_to_each_member_and_not_to_vetoes():
    # Each member's penalty takes token 0 from 3 to 1.5 and from -1 to -2, which lets token 1 win.
    llm = eager(jury_of([[3, 0, -30], [-1, 0, -30]], Rule()))
    assert llm.generate([0], temperature=0, max_tokens=1).token_ids == [0]
    assert llm.generate([0], temperature=0, max_tokens=1, repetition_penalty=2).token_ids == [1]
    # The penalty would take token 0 below the veto, and the bias then makes it win.
    llm = eager(jury_of([[-5, 0], [-5, 0]], Rule("veto")))
    options = {"max_tokens": 1, "repetition_penalty": 4, "logit_bias": {0: 99}}
    assert llm.generate([0], **options).token_ids == [0]


def test_by_default_one_honest_member_is_enough(caplog):
    members = [np.log([1 - 6e-7, 6e-7]), [-40, 0]]
    poisoned = {rule: eager(jury_of(members, Rule.of(rule))) for rule in (None, "product")}
    counts = {
        rule: sum(llm.generate([0], seed=seed, max_tokens=1).token_ids == [1] for seed in range(50))
        for rule, llm in poisoned.items()
    }
    assert counts == {None: 0, "product": 50}
    assert caplog.text.count("lets one poisoned member") == 1
