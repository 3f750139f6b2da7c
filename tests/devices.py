"""The devices to test on. `make gpu-check` runs the cases that have the mark `gpu`."""

import os

import pytest
import torch

from forerun.api.loading import load_target

HAS_GPU = torch.cuda.is_available()
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="no GPU")

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=[pytest.mark.gpu, needs_a_gpu]),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.mps.is_available(), reason="no GPU")),
]


def on_triton(*values, slow=True):
    """A case for the Triton back end. Its interpreter is slow, so few run in `make test`."""
    return pytest.param(*values, marks=[pytest.mark.gpu, *[pytest.mark.slow] * slow])


def load_on(place, folder, weights="stored", **options):
    """Loads on "native", on "triton", or on one of torch's devices."""
    if place not in ("native", "triton"):
        return load_target(folder, weights, backend="torch", device=place, **options)
    loaded = load_target(folder, weights, backend=place, **options)
    assert loaded.model.backend.startswith(place)  # and not what it fell back to
    return loaded
