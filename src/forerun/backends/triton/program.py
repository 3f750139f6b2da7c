"""Runs a graph's launches. On a GPU they are captured once, and a pass is one replay."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from functools import partial
from typing import Any

import numpy as np
import torch
import triton

from forerun.backends.logits import Floats, Ids, Logits
from forerun.backends.model import NO_LOGITS, ForwardInput, Output, split_outputs
from forerun.backends.resources import usable_cores
from forerun.backends.torch.device import wait_for
from forerun.backends.torch.logits import CANDIDATES, TensorLogits, ids_of, pick_candidates
from forerun.backends.triton.kernels.table import MAX_ROWS
from forerun.backends.triton.launches import bucket_for
from forerun.backends.triton.layout import TABLE_SIZE, lay_out
from forerun.backends.triton.lowering import Lowering
from forerun.backends.triton.tiles import BUCKETS
from forerun.backends.triton.weights import Weights
from forerun.models.graph import Graph
from forerun.models.operations import Embed

# Engines may share a program's buffers, and torch captures one graph at a time.
_LOCK = threading.Lock()
_HOPPER = 9  # its compute capability


class TritonProgram:
    @torch.inference_mode(False)  # or only a thread in that mode could write to the buffers
    def __init__(self, graph: Graph, weights: Weights) -> None:
        self._device = device = weights.device
        self._table = torch.zeros(TABLE_SIZE, dtype=torch.int64, device=device)
        on_gpu = device.type == "cuda"
        generation = torch.cuda.get_device_capability(device)[0] if on_gpu else 0
        self._lowered = lowered = Lowering(
            graph, weights, self._table, hopper=generation == _HOPPER
        )
        tables = (s.operation for s in graph.steps if isinstance(s.operation, Embed))
        self._entries = [(each.by_position, each.matrix.outputs) for each in tables]

        # The GPU copies to and from pinned memory by itself.
        rows = int(MAX_ROWS)
        pinned: Any = partial(torch.zeros, dtype=torch.float32, device="cpu", pin_memory=on_gpu)
        self._host_table = pinned(TABLE_SIZE, dtype=torch.int64)
        self._host_input = pinned(rows, lowered.input.width if lowered.input else 0)
        self._host_states = {n: pinned(rows, view.width) for n, view in lowered.states.items()}
        self._picked = pinned(rows, CANDIDATES), pinned(rows, CANDIDATES, dtype=torch.int64)
        if lowered.logits and lowered.logits.buffer.tensor is not None:
            self._padded_logits = lowered.logits.buffer.tensor[0].fill_(-math.inf)

        self._overlap = generation >= _HOPPER
        self._replays: dict[int, Callable[[], None]] = {
            n: partial(self._launch, n) for n in BUCKETS
        }
        if on_gpu:
            with self._on_device():
                copy_context().run(self._compile)  # a failure leaves Triton's mode switched on
                with _LOCK:
                    self._replays = {bucket: self._captured(bucket) for bucket in BUCKETS}

    def run(self, batch: list[ForwardInput]) -> list[Output]:
        self._check_entries(batch)
        lowered, rows = self._lowered, sum(len(entry.tokens) for entry in batch)
        given = [entry.vectors for entry in batch if entry.vectors is not None]
        vectors = np.concatenate(given) if lowered.input else NO_LOGITS
        states = {n: np.empty((rows, v.width), np.float32) for n, v in lowered.states.items()}
        scored: list[tuple[torch.Tensor, Floats, Ids]] = []
        with _LOCK, self._on_device():
            for layout in lay_out(batch):
                order, count = [*layout.numbers[0], *layout.numbers[1]], len(layout.numbers[0])
                used = layout.write(self._host_table.numpy(), lowered.rows_per_tile)
                self._table[:used].copy_(self._host_table[:used], non_blocking=True)
                if lowered.input:
                    self._host_input.numpy()[: len(order)] = vectors[order]
                    part = self._host_input[: len(order)]
                    lowered.input.tensor[: len(order)].copy_(part, non_blocking=True)
                self._replays[bucket_for(len(order))]()
                logits = lowered.logits.tensor[:count].clone() if lowered.logits and count else None
                wait_for(self._device)
                for layer, host in self._host_states.items():
                    states[layer][order] = host.numpy()[: len(order)]
                if logits is not None:
                    values, quotients = (host.numpy()[:count] for host in self._picked)
                    scored.append((logits, values.copy(), ids_of(quotients)))
        return split_outputs(batch, _joined(scored), states)

    def _check_entries(self, batch: list[ForwardInput]) -> None:
        """Refuses a read outside an embedding, which would leave this process without its GPU."""
        for by_position, entries in self._entries:
            for rows in batch:
                if by_position:
                    depths: list[int] = []
                    for parent in rows.sequence.parents + rows.parents:
                        depths.append(depths[parent] + 1 if parent >= 0 else 0)
                    fits = len(rows.sequence.tokens) + max(depths) < entries
                else:
                    fits = min(rows.tokens) >= 0 and max(rows.tokens) < entries
                if not fits:
                    raise ValueError(f"a {'position' if by_position else 'token'} is out of range")

    def _launch(self, bucket: int) -> None:
        lowered = self._lowered
        for launch in lowered.launches:
            launch.run(bucket, self._overlap)
        results = [(self._host_states[n], view.tensor) for n, view in lowered.states.items()]
        if lowered.logits:
            results += zip(self._picked, pick_candidates(self._padded_logits[:bucket]), strict=True)
        for host, result in results:
            host[:bucket].copy_(result[:bucket], non_blocking=True)

    def _compile(self) -> None:
        """Compiles the kernels that Triton's cache lacks, side by side."""
        with ThreadPoolExecutor(usable_cores()) as threads, triton.AsyncCompileMode(threads):
            for launch in self._lowered.launches:
                for bucket in BUCKETS:
                    launch.run(bucket, self._overlap, compile_only=True)

    def _captured(self, bucket: int) -> Callable[[], None]:
        self._launch(bucket)  # with no rows, to load the kernels
        wait_for(self._device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._launch(bucket)
            finally:
                graph.capture_end()
        graph.replay()  # the first is slow
        return graph.replay

    def _on_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


def _joined(scored: list[tuple[torch.Tensor, Floats, Ids]]) -> Logits:
    if len(scored) < 2:
        return TensorLogits(scored[0][0], scored[0][1:]) if scored else NO_LOGITS
    tensors, values, ids = zip(*scored, strict=True)
    return TensorLogits(torch.cat(tensors), (np.concatenate(values), np.concatenate(ids)))
