"""A GGUF file that is damaged, or is no model, gets one line, quickly and in little memory. This
file needs no torch, so it also runs under the sanitizers."""

import contextlib
import os
import struct
import time
import tracemalloc

import numpy as np
import pytest
from gguf_files import random_blocks, write_gguf
from hypothesis import given, settings
from hypothesis import strategies as st
from support import logits_of

from forerun import ForerunError
from forerun.api.loading import load_target
from forerun.formats.gguf import MAX_STRINGS

SIZES = {"block_count": 1, "context_length": 64, "embedding_length": 32, "feed_forward_length": 256}
KEYS = {f"llama.{key}": size for key, size in (SIZES | {"attention.head_count": 2}).items()}
KEYS |= {"general.architecture": "llama", "general.tags": ["a", "b"], "general.numbers": [1, 2]}
MATRICES = {
    "token_embd": ("Q8_0", 20, 32),
    **{f"blk.0.attn_{part}": ("Q4_0", 32, 32) for part in ("q", "k", "v", "output")},
    **{f"blk.0.ffn_{part}": ("IQ4_NL", 256, 32) for part in ("gate", "up")},
    "blk.0.ffn_down": ("Q4_K", 32, 256),
}


def save(path, keys=None, **writing):
    random = np.random.default_rng(0)
    tensors = {f"{n}.weight": (random_blocks(*how, random), how[0]) for n, how in MATRICES.items()}
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[f"{name}.weight"] = np.ones(32, "f")
    return write_gguf(path, KEYS | (keys or {}), tensors, **writing)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    path = save(tmp_path_factory.mktemp("sound") / "m.gguf")
    assert np.isfinite(logits_of(load_target(path).model, [1, 2])).all()
    return path.read_bytes()


def refusal(path):
    """Returns the error's text. Time is the processor's, which a busy machine does not stretch."""
    started = time.process_time()
    with pytest.raises(ForerunError) as raised:
        load_target(path)
    assert time.process_time() - started < 1
    assert len(str(raised.value).splitlines()) == 1
    return str(raised.value)


def patched(data, after, offset, code, value):
    at = data.index(after) + len(after) + offset
    return data[:at] + struct.pack(code, value) + data[at + struct.calcsize(code) :]


@pytest.mark.parametrize(
    ("after", "offset", "code", "value", "named"),
    [
        (b"GGUF", -4, "<4s", b"ggjt", "not a GGUF file"),
        (b"GGUF", 0, "<I", 1, "version 1"),
        (b"GGUF", 0, ">I", 3, "big-endian"),
        (b"GGUF", 4, "<Q", 2**60, "claims"),
        (b"GGUF", 12, "<Q", 2**60, "claims"),
        (b"GGUF", 20, "<Q", 2**60, "runs past"),  # the first key's length
        (b"GGUF", 20, "<Q", 2**31, "runs past"),
        (b"general.tags", 8, "<Q", 2**40, "strings"),
        (b"general.tags", 4, "<I", 9, "neither numbers nor strings"),
        (b"general.tags", 0, "<I", 13, "unknown type"),
        (b"general.numbers", 8, "<Q", 2**29, "runs past"),
        (b"attn_k.weight", 0, "<I", 2**30, "dimensions"),
        (b"attn_k.weight", 4, "<Q", 33, "whole blocks"),
        (b"attn_k.weight", 12, "<Q", 2**62, "overlap"),
        (b"attn_k.weight", 20, "<I", 212, "type 212"),
        (b"attn_k.weight", 24, "<Q", 32, "overlap"),
        (b"attn_k.weight", 24, "<Q", 2**63, "tensors need"),
        (b"attn_k", -1, "<c", b"q", "occurs twice"),
    ],
)
def test_a_damaged_header_is_refused(sound, tmp_path, after, offset, code, value, named):
    (path := tmp_path / "m.gguf").write_bytes(patched(sound, after, offset, code, value))
    os.truncate(path, 3 << 30)  # a large file makes large counts plausible
    tracemalloc.start()
    try:
        assert named in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_the_most_strings_that_a_file_may_claim_are_refused_in_time(sound, tmp_path):
    start = sound[: sound.index(b"general.tags") + 28]
    (path := tmp_path / "m.gguf").write_bytes(patched(start, b"tags", 8, "<Q", MAX_STRINGS - 20))
    os.truncate(path, 3 << 30)
    assert "damaged" in refusal(path)


def test_a_file_that_is_cut_anywhere_is_refused(sound, tmp_path):
    for length in (*range(0, 1000, 7), len(sound) // 2, len(sound) - 1):
        (path := tmp_path / "m.gguf").write_bytes(sound[:length])
        assert ("cut short" if length >= 4 else "not a GGUF file") in refusal(path)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"general.architecture": "clip"}, "vision projector"),
        ({"general.type": "mmproj"}, "vision projector"),
        ({"general.type": "adapter", "adapter.type": "lora"}, "LoRA"),
        ({"general.alignment": 0}, "alignment"),
        ({"split.count": 2}, "must keep names"),
        ({"split.count": 2**30}, "split.count"),
    ],
)
def test_what_is_no_whole_model_is_named(tmp_path, keys, named):
    assert named in refusal(save(tmp_path / "m.gguf", keys))


def test_a_split_file_needs_all_of_its_own_parts(tmp_path):
    save(tmp_path / "m.gguf", split_max_tensors=4)
    first, second, third = sorted(tmp_path.iterdir())
    assert f"give {first.name}" in refusal(second)
    third.write_bytes(second.read_bytes())
    assert "is not part 3" in refusal(first)
    third.unlink()
    assert f"{third} is missing" in refusal(first)


def test_no_change_to_a_header_gives_another_kind_of_error(sound, tmp_path):
    ran, header_bytes = [], sound.index(b"ffn_norm.weight") + 40
    values = st.sampled_from([0, 1, 2, 3, 5, 8, 9, 12, 14, 32, 64, 128, 255])

    @settings(max_examples=600)
    @given(st.lists(st.tuples(st.integers(4, header_bytes), values), min_size=1, max_size=3))
    def check(changes):
        data = bytearray(sound)
        for at, value in changes:
            data[at] = value
        (path := tmp_path / "m.gguf").write_bytes(data)
        with contextlib.suppress(ForerunError):
            ran.append(logits_of(load_target(path, threads=1).model, [0]))

    check()
    assert 0 < len(ran) < 500
