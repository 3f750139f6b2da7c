"""Phi's RoPE factors follow the context length."""

import numpy as np
import pytest
from references import IDS, edited, expected_logits
from support import (
    logits_of,
    save_tiny,
    tiny_model,
)
from tiny_families import long_rope

import forerun
from forerun.api.loading import load_target


@pytest.mark.parametrize("spelling", [None, "su", "yarn"])
def test_phis_rope_follows_the_context_length(tmp_path, spelling):
    reference = tiny_model("phi3", **long_rope(6, original=64))
    reference.save_pretrained(folder := tmp_path / "saved")
    if spelling:  # as the first checkpoints have it
        factors = {
            k: v for k, v in long_rope(6)["rope_parameters"].items() if "t_f" in k or "g_f" in k
        }
        old = {"rope_parameters": None, "rope_theta": 5000, "rope_scaling": {"type": spelling}}
        old["rope_scaling"] |= factors
        old["auto_map"] = {"AutoModelForCausalLM": "microsoft/Phi--modeling_phi3.Phi3ForCausalLM"}
        old["auto_map"] |= {"AutoConfig": "configuration_phi3.Phi3Config", "AutoTokenizer": "a/b"}
        folder = edited(folder, tmp_path, **old)
    short, long = expected_logits(reference, IDS[:60]), expected_logits(reference)
    assert np.abs(short - long[:60]).max() > 0.1
    for given, length, expected in ((None, 64, short), (62, 62, short), (200, 200, long)):
        model = load_target(folder, backend="native", context_length=given).model
        assert model.context_length == length
        np.testing.assert_allclose(logits_of(model, IDS[: len(expected)]), expected, atol=1e-4)
    with pytest.raises(forerun.ForerunError, match="context_length of up to 512"):
        forerun.load(folder).generate(IDS)
    with pytest.raises(forerun.ForerunError, match="made for 512"):
        load_target(folder, context_length=513)


def test_a_jury_of_phis_has_one_context_length(tmp_path):
    first, second = (save_tiny(tmp_path / f"{n}", "phi3", n, **long_rope(6)) for n in (0, 1))
    assert forerun.load(first, jurors=[second], context_length=300).context_length == 300
