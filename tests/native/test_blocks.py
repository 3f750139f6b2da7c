"""GGUF's block types against the gguf package. This file needs no torch, so it also runs under the
sanitizers."""

import contextlib

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf_files import dequantised, random_blocks
from hypothesis import given
from hypothesis import strategies as st
from programs import SETS, look_up, multiply

from forerun._native import Format, Matrix
from forerun.formats.tensors import QUANTISED_TYPES

TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
TYPES += ["IQ4_NL", "IQ4_XS", "MXFP4"]
every_type = pytest.mark.parametrize("dtype", TYPES)


def packed(kernels, dtype, stored):
    length, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[dtype]]
    matrix = Matrix(kernels, Format[dtype], len(stored), stored.shape[1] // block_bytes * length)
    assert matrix.fill(0, stored)
    return matrix


def test_these_are_all_the_types():
    assert sorted(QUANTISED_TYPES) == sorted(TYPES)


@every_type
def test_blocks_dequantise_as_the_gguf_package_does(dtype):
    stored = random_blocks(dtype, 70, 768, np.random.default_rng(0))
    expected = dequantised(stored, dtype)
    assert len(np.unique(expected)) > 20
    for kernels in SETS:
        assert np.array_equal(look_up(kernels, packed(kernels, dtype, stored), 768), expected)


@every_type
def test_packing_adds_at_most_two_percent(dtype):
    stored = random_blocks(dtype, 64, 256, np.random.default_rng(0))
    assert stored.nbytes <= packed(SETS[0], dtype, stored).bytes <= 1.02 * stored.nbytes


@every_type
def test_a_row_has_the_same_bits_among_any_number_of_rows(dtype):
    random = np.random.default_rng(1)
    inputs = 2304 if dtype.endswith(("_K", "_XS")) else 2336  # several slabs, the last one short
    stored, rows = random_blocks(dtype, 70, inputs, random), random.normal(size=(100, inputs))
    rows[:, ::300] *= 30
    exact = rows @ dequantised(stored, dtype).T.astype(np.float64)
    for kernels in SETS:
        matrix = packed(kernels, dtype, stored)
        together = multiply(kernels, matrix, np.float32(rows))
        assert (together - exact).std() < 0.015 * exact.std()
        for count in (*range(1, 15), 18, 19, 25, 36, 37):
            found = multiply(kernels, matrix, np.float32(rows[-count:]))
            assert found.tobytes() == together[-count:].tobytes()


@every_type
def test_the_largest_levels_and_inputs_overflow_no_sum(dtype):
    stored = random_blocks(dtype, 16, 256, np.random.default_rng(2))
    block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[dtype]][1]
    blocks = stored.reshape(16, -1, block_bytes)
    levels = {"Q2_K": (16, 80), "Q3_K": (0, 96), "Q6_K": (0, 192), "Q4_K": (16, None)}
    levels |= {"Q5_K": (16, None), "IQ4_XS": (8, None), "MXFP4": (1, None)}
    for output, byte in enumerate((0x00, 0xFF, 0x7F, 0x80, 0x77, 0x88)):
        blocks[output, :, slice(*levels.get(dtype, (4 if "_1" in dtype else 2, None)))] = byte
    rows = np.float32([[1] * 256, [-1] * 256, [1, 1, -1, -1] * 64] * 13)
    weights = dequantised(stored, dtype)
    for kernels in SETS:
        for count in (3, 39):
            found = multiply(kernels, packed(kernels, dtype, stored), rows[:count])
            np.testing.assert_allclose(found, rows[:count] @ weights.T, atol=1e-3)


@every_type
def test_no_bytes_can_crash_the_repacking(dtype):
    ran = []

    @given(st.sampled_from(SETS), st.integers(0, 2**32), st.data())
    def check(kernels, seed, data):
        length, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[dtype]]
        outputs, blocks = data.draw(st.integers(1, 40)), data.draw(st.integers(1, 3))
        wrong = st.sampled_from([0, 0, 0, 0, 1, -1, 16])
        matrix = Matrix(
            kernels, Format[dtype], outputs, inputs := blocks * length + data.draw(wrong)
        )
        shape = max(0, outputs + data.draw(wrong)), blocks * block_bytes + data.draw(wrong)
        stored = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
        with contextlib.suppress(ValueError):
            matrix.fill(data.draw(wrong), stored[:: data.draw(st.sampled_from([1, 1, 1, 2, -1]))])
            ran.append(shape)
        multiply(kernels, matrix, np.ones((data.draw(st.sampled_from([1, 7, 40])), inputs), "f"))
        look_up(kernels, matrix, inputs)

    check()
    assert ran


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (Format.Q4_0, np.ones((4, 32), "f")),  # floats are never rounded to a block type
        (Format.f32, np.ones((4, 18), np.uint8)),
        (Format.Q4_0, np.ones((4, 17), np.uint8)),
        (Format.Q4_0, np.ones((5, 18), np.uint8)),
        (Format.Q4_0, np.ones((4, 36), np.uint8)[:, :18]),
    ],
)
def test_weights_that_do_not_fit_are_refused(kind, values):
    with pytest.raises(ValueError, match=r"weights|blocks"):
        Matrix(SETS[0], kind, 4, 32).fill(0, values)


@every_type
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_alone(dtype, value):
    stored, rows = random_blocks(dtype, 16, 256, np.random.default_rng(3)), np.ones((13, 256), "f")
    rows[5, 40:80] = value
    for kernels in SETS:
        found = multiply(kernels, packed(kernels, dtype, stored), rows)
        assert np.isnan(found).all(axis=1).tolist() == [row == 5 for row in range(13)]
