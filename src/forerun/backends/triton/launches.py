"""A program as a list of kernel launches, and the buffers that they read and write."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from forerun.backends.triton.kernels.table import MAX_ROWS
from forerun.backends.triton.tiles import BUCKETS


@dataclass(eq=False)
class Buffer:
    """Activations, as [parts, rows, stride]. Their value is the sum of the parts."""

    stride: int
    dtype: torch.dtype
    parts: int = 1
    tensor: torch.Tensor | None = None


@dataclass(frozen=True)
class View:
    """Some columns of a buffer."""

    buffer: Buffer
    width: int
    offset: int = 0

    @classmethod
    def new(cls, width: int, dtype: torch.dtype, parts: int = 1, multiple: int = 16) -> "View":
        return cls(Buffer(width + -width % multiple, dtype, parts), width)

    def columns(self, offset: int, width: int) -> "View":
        return replace(self, offset=self.offset + offset, width=width)

    @property
    def tensor(self) -> torch.Tensor:
        assert self.buffer.tensor is not None
        return self.buffer.tensor[0, :, self.offset : self.offset + self.width]


@dataclass(frozen=True)
class Launch:
    kernel: Any
    arguments: dict[str, Any]  # a View, or None, also fills the kernel's `NAME_layout`
    # For a bucket of rows: the grid, and the arguments and options that depend on the bucket.
    sizes: Callable[[int], tuple[tuple[int, ...], dict[str, Any]]]

    @property
    def buffers(self) -> set[Buffer]:
        return {each.buffer for each in self.arguments.values() if isinstance(each, View)}

    def run(self, bucket: int, overlap: bool, compile_only: bool = False) -> Any:
        grid, given = self.sizes(bucket)
        for name, argument in self.arguments.items():
            is_view = isinstance(argument, View)
            given[name] = argument.tensor if is_view else argument
            if f"{name}_layout" in self.kernel.arg_names:
                layout = (argument.buffer.stride, argument.buffer.parts) if is_view else None
                given[f"{name}_layout"] = layout
        given |= {"overlap": overlap, "launch_pdl": overlap, "enable_fp_fusion": False}
        # With no stated limit, ptxas may spill a few registers to fit more programs.
        given["maxnreg"] = min(255, 2048 // given.get("num_warps", 4))
        return self.kernel.run(grid=grid, warmup=compile_only, **given)


def allocate(launches: list[Launch], kept: Iterable[View], device: torch.device) -> None:
    """Gives each buffer a tensor. All but the `kept` take turns in the same memory, which then
    stays in the GPU's cache."""

    def new(buffer: Buffer) -> torch.Tensor:
        shape = buffer.parts, int(MAX_ROWS), buffer.stride
        return torch.zeros(shape, dtype=buffer.dtype, device=device)

    last_use = {buffer: index for index, each in enumerate(launches) for buffer in each.buffers}
    for view in kept:
        view.buffer.tensor, last_use[view.buffer] = new(view.buffer), len(launches)
    free = defaultdict[tuple[int, torch.dtype, int], list[torch.Tensor]](list)
    for index, launch in enumerate(launches):
        for buffer in launch.buffers:
            if buffer.tensor is None:
                alike = free[buffer.stride, buffer.dtype, buffer.parts]
                buffer.tensor = alike.pop() if alike else new(buffer)
        for buffer in launch.buffers:
            if buffer.tensor is not None and last_use[buffer] == index:
                free[buffer.stride, buffer.dtype, buffer.parts].append(buffer.tensor)


def bucket_for(rows: int) -> int:
    return next(bucket for bucket in BUCKETS if bucket >= rows)
