import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
# A page table per cache, committed positions, all pending rows' parents, new tokens, num_logits.
_Segment = tuple[list[list[int]], int, list[int], list[int], int]
# See StatePages in csrc/lineage.h.
_StatePages = tuple[int, list[int], int, list[int], list[tuple[int, int]]]

PANEL: int
GROUP: int
MAX_CHOSEN: int
MAX_TAPS: int
STATE_STRIP: int
PAGE_SLOTS: int
MAX_TOP_K: int
MAX_THREADS: int

class Format(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    compressed_bf16 = 3
    int8 = 4
    int4 = 5
    # and a member for each of GGUF's block types, such as Q4_K

class Matrix:
    def __init__(self, kernels: str, format: Format, outputs: int, inputs: int, /) -> None: ...
    @property
    def bytes(self) -> int: ...
    @property
    def outputs(self) -> int: ...
    def fill(self, first: int, values: NDArray[Any], /) -> bool: ...

class CacheType(enum.Enum):
    f32 = 0
    f16 = 1
    int8 = 2

class PageStore:
    def __init__(self, page_bytes: int, /) -> None: ...
    @property
    def page_bytes(self) -> int: ...
    def allocate(self) -> int: ...
    def release(self, page: int, /) -> None: ...
    def copy(self, source: int, to: int, /) -> None: ...
    def fill(self, page: int, byte: int, /) -> None: ...
    def read(self, page: int, /) -> bytes: ...

class Cache(PageStore):
    def __init__(
        self, layers: int, heads: int, head_dim: int, window: int, type: CacheType, /
    ) -> None: ...
    def move_slots(self, pages: list[int], slots: list[int], to: int, /) -> None: ...

class ThreadPool:
    def __init__(self, threads: int, /) -> None: ...
    @property
    def size(self) -> int: ...

class Work(enum.Enum):
    rows = 0
    matmul = 1
    attention = 2

class Region:
    work: Work
    items: int

class View:
    def __init__(self, register: int, offset: int, width: int, /) -> None: ...

class Program:
    def __init__(
        self,
        kernels: str,
        pool: ThreadPool,
        caches: list[Cache],
        /,
        states: PageStore | None = None,
        records: PageStore | None = None,
    ) -> None: ...
    def seconds(self, work: Work, /) -> float: ...
    def regions(self) -> list[Region]: ...
    def experts_read(self) -> int: ...
    def add_register(self, width: int, logit_rows_only: bool, /) -> int: ...
    def add(
        self,
        name: str,
        out: View,
        /,
        operands: Sequence[View] = (),
        numbers: Sequence[float] = (),
        vectors: Sequence[_Floats] = (),
        matrices: Sequence[Matrix] = (),
    ) -> None: ...
    def run(
        self,
        segments: list[_Segment],
        inputs: list[_Floats],
        /,
        clamped: list[int] | None = None,
        states: Sequence[_StatePages] = (),
    ) -> list[_Floats]: ...

def instruction_sets() -> list[str]: ...
def is_intel() -> bool: ...
def read_bandwidth(pool: ThreadPool, /) -> float: ...
def peak_arithmetic(kernels: str, format: Format, pool: ThreadPool, /) -> float: ...
def top_k(logits: _Floats, k: int, /) -> tuple[NDArray[np.int32], _Floats]: ...
def log_sum_exp(logits: _Floats, /) -> float: ...
def gumbel(seed: int, position: int, tokens: NDArray[np.int32], /) -> NDArray[np.float64]: ...
def gumbel_argmax(seed: int, position: int, logits: _Floats, temperature: float, /) -> int: ...
