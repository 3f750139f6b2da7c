"""Attention over the paged KV cache, in three kernels.

A row's keys are its NEAR latest ones, its own included, and the far ones before those. Rows of a
tree differ only in their latest keys, so tiles of rows share the far ones, and each row gathers its
near ones alone. Which key is summed where depends on its position and the row's, and nothing else.

A page is [layer, keys or values, head, slot, dimension].
"""

import triton
import triton.language as tl

from forerun.backends import model
from forerun.backends.triton.kernels.common import (
    dot,
    let_next_start,
    load_value,
    wait_for_previous,
)
from forerun.backends.triton.kernels.table import (
    DEEPEST_ROW,
    FIRST_ROW,
    IN_PLACE,
    LOWEST_POSITION,
    PAGES,
    PATH,
    POSITION,
    ROW_COUNT,
    SLOT,
    TILE_COUNTS,
    count_rows,
    row_field,
    tile_field,
)

NEAR = tl.constexpr(16)
_PAGE_SLOTS = tl.constexpr(model.PAGE_SLOTS)
_LOWEST = tl.constexpr(-1e30)  # finite, so that a row that has seen no key yet makes no NaN


@triton.jit
def _slots(table: tl.tensor, rows: tl.tensor, positions: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Returns the slots that hold these positions of each row's own text."""
    beyond = positions - row_field(table, rows, IN_PLACE)
    listed = tl.load(table + row_field(table, rows, PATH) + beyond, mask & (beyond >= 0), other=0)
    return tl.where(beyond >= 0, listed.to(tl.int32), positions)


@triton.jit
def _keys_at(
    table: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    mask: tl.tensor,
    head: tl.tensor,  # counted through the layers, and through keys and values
    group: tl.tensor,
    groups: tl.constexpr,
    dim: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Returns a pointer to each slot's key."""
    entries = table + row_field(table, rows, PAGES) + slots // _PAGE_SLOTS * groups + group
    pages = tl.load(entries, mask, other=0).to(tl.pointer_type(dtype))
    # Without this hint, which must follow the cast, each load would take one element.
    pages = tl.multiple_of(pages, [16, 16])
    return pages + (head * _PAGE_SLOTS + slots % _PAGE_SLOTS) * dim


@triton.jit
def _first_seen(positions: tl.tensor, window: tl.constexpr) -> tl.tensor:
    return tl.maximum(positions - window + 1, 0) if window else positions * 0


@triton.jit
def _rotated(
    x: tl.tensor,
    layout: tl.constexpr,
    rows: tl.tensor,
    first: tl.tensor,
    dims: tl.tensor,
    mask: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    dim: tl.constexpr,
) -> tl.tensor:
    partners = tl.where(dims < dim // 2, dims + dim // 2, dims - dim // 2)
    other = load_value(x, layout, rows, first + partners, mask)
    other = tl.where(dims < dim // 2, -other, other)
    return load_value(x, layout, rows, first + dims, mask) * cos + other * sin


@triton.jit(do_not_specialize=["first_head", "group"])
def rotate_and_cache(
    table: tl.tensor,
    query: tl.tensor,
    query_layout: tl.constexpr,
    key: tl.tensor,
    key_layout: tl.constexpr,
    value: tl.tensor,
    value_layout: tl.constexpr,
    frequencies: tl.tensor,  # optional
    out: tl.tensor,  # the queries, in the cache's type
    out_layout: tl.constexpr,
    rope_scale: float,
    first_head: int,
    group: int,
    groups: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_dim: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    let_next_start(overlap)
    dtype: tl.constexpr = out.dtype.element_ty
    items = (tl.program_id(0) * tile_heads + tl.arange(0, tile_heads))[:, None]
    rows, head, dims = items // heads, items % heads, tl.arange(0, tile_dim)[None, :]
    live = rows < count_rows(table, 0)
    caches = live & (head < kv_heads)
    mask, cached = live & (dims < dim), caches & (dims < dim)
    slots = row_field(table, rows, SLOT)
    keys = _keys_at(table, rows, slots, caches, first_head + head, group, groups, dim, dtype) + dims
    if frequencies is not None:
        positions = row_field(table, rows, POSITION).to(tl.float32)
        angles = positions * tl.load(frequencies + dims % (dim // 2))
        cos, sin = tl.cos(angles) * rope_scale, tl.sin(angles) * rope_scale
        wait_for_previous(overlap)
        q = _rotated(query, query_layout, rows, head * dim, dims, mask, cos, sin, dim)
        k = _rotated(key, key_layout, rows, head * dim, dims, cached, cos, sin, dim)
    else:
        wait_for_previous(overlap)
        q = load_value(query, query_layout, rows, head * dim + dims, mask)
        k = load_value(key, key_layout, rows, head * dim + dims, cached)
    v = load_value(value, value_layout, rows, head * dim + dims, cached)
    # A row multiplies the values that it must not see by 0, which hides no NaN. Keys are masked
    # properly, so a bad value spoils its key instead.
    finite = tl.abs(v.to(dtype).to(tl.float32)) < float("inf")
    tl.store(out + rows * out_layout[0] + head * dim + dims, q, mask)
    tl.store(keys, tl.where(finite, k, float("nan")), cached)
    tl.store(keys + kv_heads * _PAGE_SLOTS * dim, tl.where(finite, v, 0.0), cached)


@triton.jit(do_not_specialize=["first_head", "group"])
def attend_far(
    table: tl.tensor,
    query: tl.tensor,
    query_layout: tl.constexpr,
    mixed: tl.tensor,  # gets [row, head, split, dimension]
    sums: tl.tensor,  # gets [row, head, split, 4]: the top score, Σ weight and Σ weight * score
    scale: float,
    first_head: int,
    group: int,
    groups: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    window: tl.constexpr,
    splits: tl.constexpr,  # block b of the keys belongs to split b % splits
    logit_rows_only: tl.constexpr,
    tile_queries: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_dim: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    let_next_start(overlap)
    dtype: tl.constexpr = query.dtype.element_ty
    sharing: tl.constexpr = heads // kv_heads
    kv_head, split, tile = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    queries, dims = tl.arange(0, tile_queries), tl.arange(0, tile_dim)[None, :]
    tiles = tl.load(table + TILE_COUNTS + logit_rows_only)
    wait_for_previous(overlap)
    while tile < tiles:
        deepest = tile_field(table, tile, DEEPEST_ROW)
        start = _first_seen(tile_field(table, tile, LOWEST_POSITION), window)
        stop = row_field(table, deepest, POSITION) - NEAR + 1
        block = start // tile_keys
        block += (split + splits - block % splits) % splits
        if block * tile_keys < stop:
            rows = tile_field(table, tile, FIRST_ROW) + queries // sharing
            head = kv_head * sharing + queries % sharing
            live = queries < tile_field(table, tile, ROW_COUNT) * sharing
            own = row_field(table, rows, POSITION)[:, None]
            mask = live[:, None] & (dims < dim)
            q = tl.load(query + (rows * query_layout[0] + head * dim)[:, None] + dims, mask, 0.0)
            top = tl.full((tile_queries,), _LOWEST, tl.float32)
            total, scored = tl.zeros_like(top), tl.zeros_like(top)
            result = tl.zeros((tile_queries, tile_dim), tl.float32)
            while block * tile_keys < stop:
                positions = block * tile_keys + tl.arange(0, tile_keys)
                read = ((positions >= start) & (positions < stop))[:, None]
                slots = _slots(table, deepest, positions[:, None], read)
                keys = _keys_at(
                    table, deepest, slots, read, first_head + kv_head, group, groups, dim, dtype
                )
                k = tl.load(keys + dims, read & (dims < dim), 0.0)
                v = tl.load(keys + kv_heads * _PAGE_SLOTS * dim + dims, read & (dims < dim), 0.0)
                scores = dot(q, tl.trans(k), tl.zeros((tile_queries, tile_keys), tl.float32))
                seen = positions[None, :] >= _first_seen(own, window)
                seen &= positions[None, :] <= own - NEAR
                scores = tl.where(seen, scores * scale, _LOWEST)
                higher = tl.maximum(top, tl.max(scores, 1))
                fading = tl.exp(top - higher)
                weights = tl.where(seen, tl.exp(scores - higher[:, None]), 0.0)
                total = total * fading + tl.sum(weights, 1)
                scored = scored * fading + tl.sum(weights * scores, 1)
                result = dot(weights.to(dtype), v, result * fading[:, None])
                top = higher
                block += splits
            places = (rows * heads + head) * splits + split
            tl.store(mixed + places[:, None] * dim + dims, result, mask)
            tl.store(sums + places * 4, top, live)
            tl.store(sums + places * 4 + 1, total, live)
            tl.store(sums + places * 4 + 2, scored, live)
        tile += tl.num_programs(2)


@triton.jit(do_not_specialize=["first_head", "group"])
def attend_near(
    table: tl.tensor,
    query: tl.tensor,
    query_layout: tl.constexpr,
    mixed: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    out_layout: tl.constexpr,
    entropies: tl.tensor,  # always written, so that asking for them changes no instruction
    entropies_layout: tl.constexpr,
    scale: float,
    first_head: int,
    group: int,
    groups: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    window: tl.constexpr,
    splits: tl.constexpr,
    logit_rows_only: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_dim: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """Attends to each row's near keys, and merges that with what `attend_far` has left."""
    let_next_start(overlap)
    dtype: tl.constexpr = query.dtype.element_ty
    items = (tl.program_id(0) * tile_heads + tl.arange(0, tile_heads))[:, None]
    rows, head, dims = items // heads, items % heads, tl.arange(0, tile_dim)[None, :]
    count = count_rows(table, logit_rows_only)
    live, own = rows < count, row_field(table, rows, POSITION)
    start, stop = _first_seen(own, window), own - NEAR + 1

    positions = stop + tl.arange(0, NEAR)[None, :]
    seen = live & (positions >= start)
    slots, kv_head = _slots(table, rows, positions, seen), head // (heads // kv_heads)
    keys = _keys_at(table, rows, slots, seen, first_head + kv_head, group, groups, dim, dtype)
    split = tl.arange(0, splits)[None, :]
    first_block = start // tile_keys
    first_block += (split + splits - first_block % splits) % splits
    filled, places = (
        live & (start < stop) & (first_block * tile_keys < stop),
        items * splits + split,
    )
    wait_for_previous(overlap)
    if tl.program_id(0) * tile_heads >= count * heads:
        return

    mask, inner = live & (dims < dim), dims[:, None, :]
    q = tl.load(query + rows * query_layout[0] + head * dim + dims, mask, 0.0).to(tl.float32)
    read = seen[:, :, None] & (inner < dim)
    k = tl.load(keys[:, :, None] + inner, read, 0.0).to(tl.float32)
    v = tl.load(keys[:, :, None] + kv_heads * _PAGE_SLOTS * dim + inner, read, 0.0).to(tl.float32)
    far = tl.load(mixed + places[:, :, None] * dim + inner, filled[:, :, None] & (inner < dim), 0.0)
    far_top = tl.load(sums + places * 4, filled, _LOWEST)
    far_total = tl.load(sums + places * 4 + 1, filled, 0.0)
    far_scored = tl.load(sums + places * 4 + 2, filled, 0.0)

    scores = tl.where(seen, tl.sum(q[:, None, :] * k, 2) * scale, _LOWEST)
    top = tl.maximum(tl.max(scores, 1), tl.max(far_top, 1))[:, None]
    weights, fading = tl.exp(scores - top), tl.exp(far_top - top)
    total = (tl.sum(weights, 1) + tl.sum(far_total * fading, 1))[:, None]
    scored = (tl.sum(weights * scores, 1) + tl.sum(far_scored * fading, 1))[:, None]
    result = tl.sum(weights[:, :, None] * v, 1) + tl.sum(fading[:, :, None] * far, 1)
    tl.store(out + rows * out_layout[0] + head * dim + dims, result / total, mask)
    bits = (top - scored / total + tl.log(total)) * 1.442695041
    tl.store(entropies + rows * entropies_layout[0] + head, bits, live)
