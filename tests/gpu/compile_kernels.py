"""Compiles a model's kernels for a GPU that need not be there, and prints a JSON line for each.

It takes the compute capability, the type of the weights, and the config as JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from forerun.backends.triton.lowering import Lowering
from forerun.backends.triton.tiles import BUCKETS
from forerun.backends.triton.weights import Weights
from forerun.formats.config import Config
from forerun.formats.tensors import Tensor, Tensors
from forerun.models.decoder import decoder_graph
from forerun.models.describe import describe


def usage_of(kernel):
    """Returns a kernel's registers, and whether it moves any to local memory."""
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder) / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
    # The cosine of a huge angle has a small array of its own.
    declared = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", kernel.asm["ptx"])))
    return registers, max(0, stack - declared - -declared % 16)


def main(capability, weights, config):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    graph, meta = decoder_graph(describe(Config("shape", json.loads(config)))), torch.device("meta")
    tensors = {
        name: Tensor("F32", shape, lambda start, stop: np.ones(stop - start, np.float32))
        for name, shape in graph.tensor_shapes().items()
    }
    loaded = Weights(graph.matrices, Tensors("shape", tensors), weights, meta)
    table = torch.zeros(1, dtype=torch.int64, device=meta)
    lowered = Lowering(graph, loaded, table, hopper=capability == "90")
    for index, launch in enumerate(lowered.launches):
        for bucket in BUCKETS:
            kernel = launch.run(bucket, overlap=int(capability) >= 90, compile_only=True)
            ptx, (registers, spilled) = kernel.asm["ptx"], usage_of(kernel)
            found = {"launch": index, "name": kernel.name, "bucket": bucket}
            found |= {"registers": registers, "spilled": spilled, "shared": kernel.metadata.shared}
            found["instructions"] = sorted(
                set(re.findall(r"\b(?:wgmma\.mma_async|mma)\.sync\S*", ptx))
            )
            found["narrow_loads"] = len(re.findall(r"ld\.global\.b16", ptx))
            print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
