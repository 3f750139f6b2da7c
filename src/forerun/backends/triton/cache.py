"""The KV cache's pages on a GPU. A page's number is its address, so kernels need no lookup."""

import math

import torch

from forerun.backends.model import PAGE_SLOTS
from forerun.models.operations import CacheSpec


class DevicePages:
    def __init__(
        self, spec: CacheSpec, layers: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._shape = layers * 2 * spec.kv_heads, PAGE_SLOTS, spec.head_dim
        self._dtype, self._device = dtype, device
        self._pages: dict[int, torch.Tensor] = {}
        self.page_bytes = math.prod(self._shape) * dtype.itemsize

    @torch.inference_mode(False)  # or only a thread in that mode could write to the page
    def allocate(self) -> int:
        page = torch.empty(self._shape, dtype=self._dtype, device=self._device)
        self._pages[page.data_ptr()] = page
        return page.data_ptr()

    def release(self, page: int) -> None:
        del self._pages[page]

    def fill(self, page: int, byte: int) -> None:
        self._pages[page].view(torch.uint8).fill_(byte)

    def copy(self, source: int, destination: int) -> None:
        self._pages[destination].copy_(self._pages[source])

    def move_slots(self, pages: list[int], sources: list[int], first: int) -> None:
        def at(slot: int) -> torch.Tensor:
            return self._pages[pages[slot // PAGE_SLOTS]].select(1, slot % PAGE_SLOTS)

        for destination, source in enumerate(sources, first):
            at(destination).copy_(at(source))
