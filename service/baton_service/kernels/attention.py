"""Flash attention over two sets of keys, read in place, with masks.

cuDNN and FlashAttention take neither two sets nor an arbitrary mask, so they would need the prefix copied next to
the actions in every layer of every step. And one request is a few hundred queries: too few to fill a GPU, unless
the keys are shared out among its processors too.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from baton_service.kernels.launching import Chip, await_inputs, chip, prefetch_rows
from baton_service.kernels.plain import Own, Shared
from baton_service.kernels.tiling_table import TILING_TABLE, get_row_bucket

_HIDDEN = tl.constexpr(-1e30)  # finite, so that a tile with nothing visible gives no NaN


class AttentionSite(NamedTuple):
    kernel: str
    rows: int
    """An eighth of the queries of all heads and requests, which is the scale of a matrix product's rows."""
    head_size: int
    group: int
    shared_keys: int
    """Rounded up to a power of two."""
    has_own_keys: bool


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    splits: int
    unmasked_keys: int = 0
    """The tile size of a first pass over complete tiles of shared keys, which needs no mask. 0 skips that pass."""
    uses_descriptors: bool = False
    """Whether that pass loads with the tensor memory accelerator."""
    prefetch: bool = False


def _tiling(gpu: Chip, groups: int, queries: int, keys: int, row_bytes: int) -> Tiling:
    """`groups` of `queries` each read `keys` shared keys, whose padded rows take `row_bytes`."""
    rows, columns, stages = 64, 64, 2
    if row_bytes > 256:  # such a tile fills a processor's registers, so share its keys widely if there is work enough
        busy = groups * triton.cdiv(queries, 128) >= 0.7 * gpu.processors
        rows, columns, stages = 128 if busy else 64, 32, 3
    while (rows + 2 * stages * columns) * row_bytes > 0.9 * gpu.shared_bytes:
        rows, columns = max(rows // 2, 16), max(columns // 2, 16)
        stages -= columns == 16
    room = min(gpu.processors // (groups * triton.cdiv(queries, rows)), 8)
    return Tiling(rows, columns, 8 if rows == 128 else 4, stages, room if keys >= 512 and room > 1 else 1)


@triton.jit
def _accumulate_softmax(
    scores: tl.tensor, values: tl.tensor, peak: tl.tensor, total: tl.tensor, mixed: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
    return new_peak, total, mixed


@triton.jit
def _absorb(
    query: tl.tensor, peak: tl.tensor, total: tl.tensor, mixed: tl.tensor, key: tl.tensor, value: tl.tensor,
    visible: tl.tensor, start: tl.tensor, stop: tl.tensor, scale: tl.tensor,
    KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Adds keys start..stop to a running softmax. `visible` (queries, 1) points at each query's mask."""
    columns = tl.arange(0, BLOCK_D)[None, :]
    for first in range(start, stop, KEYS):
        tokens = first + tl.arange(0, KEYS)
        inside = (tokens[:, None] < stop) & (columns < D)
        keys = tl.load(key + tokens[:, None] * KEY_STRIDE + columns, inside, 0.0)
        values = tl.load(value + tokens[:, None] * VALUE_STRIDE + columns, inside, 0.0)
        seen = tokens[None, :] < stop
        if visible is not None:
            seen = tl.load(visible + tokens[None, :], seen, 0) != 0
        scores = tl.where(seen, tl.dot(query, tl.trans(keys), input_precision="ieee") * scale, _HIDDEN)
        peak, total, mixed = _accumulate_softmax(scores, values, peak, total, mixed)
    return peak, total, mixed


@triton.jit
def _prefetch_shared_keys(
    key: tl.tensor, value: tl.tensor, count: tl.tensor, share: tl.tensor,
    KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    """The first query tile of each request, head and split prefetches for all of its query tiles."""
    request, column = (tl.program_id(1) // KV_HEADS).to(tl.int64), tl.program_id(1) % KV_HEADS * D
    start = tl.program_id(2) * share
    if tl.program_id(0) == 0:
        for first in range(start, tl.minimum(start + share, count), 128):
            tokens = request * count + tl.minimum(first + tl.arange(0, 128), count - 1)
            prefetch_rows(key + tokens * KEY_STRIDE + column, D)
            prefetch_rows(value + tokens * VALUE_STRIDE + column, D)


@triton.jit(do_not_specialize=["length", "count", "share", "own_mask_stride"])
def _attend(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, counts: tl.tensor, own_key: tl.tensor, own_value: tl.tensor,
    own_visible: tl.tensor, out: tl.tensor, logs: tl.tensor, length: tl.tensor, count: tl.tensor, share: tl.tensor,
    own_mask_stride: tl.tensor, scale: tl.tensor, key_descriptor: tl.tensor, value_descriptor: tl.tensor,
    QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr, OWN_KEY_STRIDE: tl.constexpr,
    OWN_VALUE_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    BLOCK_D: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, UNMASKED_KEYS: tl.constexpr,
    PREFETCH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    if PREFETCH:
        _prefetch_shared_keys(key, value, count, share, KEY_STRIDE, VALUE_STRIDE, KV_HEADS, D)
    await_inputs(OVERLAP)
    request, kv_head, split = (tl.program_id(1) // KV_HEADS).to(tl.int64), tl.program_id(1) % KV_HEADS, tl.program_id(2)
    rows, columns = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, BLOCK_D)[None, :]
    token, head = tl.minimum(rows // GROUP, length - 1), kv_head * GROUP + rows % GROUP
    query += request * length * QUERY_STRIDE
    q = tl.load(query + (token * QUERY_STRIDE + head * D)[:, None] + columns, columns < D, 0.0)
    peak, total = tl.full([QUERIES], _HIDDEN, tl.float32), tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, BLOCK_D], tl.float32)

    if key is not None:
        key += request * count * KEY_STRIDE + kv_head * D
        value += request * count * VALUE_STRIDE + kv_head * D
        first_row = request.to(tl.int32) * count
        if counts is not None:
            count = tl.load(counts + request).to(tl.int32)
        start, stop = split * share, tl.minimum(split * share + share, count)
        if UNMASKED_KEYS:
            unmasked_stop = start + tl.maximum(stop - start, 0) // UNMASKED_KEYS * UNMASKED_KEYS
            for first in range(start, unmasked_stop, UNMASKED_KEYS):
                if key_descriptor is None:
                    tokens = (first + tl.arange(0, UNMASKED_KEYS))[:, None]
                    keys = tl.load(key + tokens * KEY_STRIDE + columns, columns < D, 0.0)
                    values = tl.load(value + tokens * VALUE_STRIDE + columns, columns < D, 0.0)
                else:
                    keys = key_descriptor.load([first_row + first, kv_head * D])
                    values = value_descriptor.load([first_row + first, kv_head * D])
                scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
                peak, total, mixed = _accumulate_softmax(scores, values, peak, total, mixed)
            start = unmasked_stop
        peak, total, mixed = _absorb(
            q, peak, total, mixed, key, value, None, start, stop, scale, KEY_STRIDE, VALUE_STRIDE, D, BLOCK_D, KEYS
        )
    if own_key is not None:
        own_key += request * length * OWN_KEY_STRIDE + kv_head * D
        own_value += request * length * OWN_VALUE_STRIDE + kv_head * D
        own_visible += request * own_mask_stride + token[:, None] * length
        own_stop = tl.where(split == tl.num_programs(2) - 1, length, 0)
        peak, total, mixed = _absorb(
            q, peak, total, mixed, own_key, own_value, own_visible, 0, own_stop, scale,
            OWN_KEY_STRIDE, OWN_VALUE_STRIDE, D, BLOCK_D, KEYS,
        )  # fmt: skip

    total = tl.maximum(total, 1e-30)  # a split may be left with no keys
    at = ((split * (tl.num_programs(1) // KV_HEADS) + request) * length + token) * KV_HEADS * GROUP + head
    real = rows < length * GROUP
    mixed *= (1 / total)[:, None]
    tl.store(out + at[:, None] * D + columns, mixed.to(out.dtype.element_ty), real[:, None] & (columns < D))
    if logs is not None:
        tl.store(logs + at, peak + tl.log2(total), real)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor, logs: tl.tensor, out: tl.tensor, splits: tl.tensor,
    D: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Weighs each split's result by its share of the softmax."""
    await_inputs(OVERLAP)
    row, split, columns = tl.program_id(0), tl.arange(0, 8), tl.arange(0, BLOCK_D)
    at, real = split * tl.num_programs(0) + row, split < splits
    log = tl.load(logs + at, real, _HIDDEN)
    found = tl.load(parts + at[:, None] * D + columns[None, :], real[:, None] & (columns[None, :] < D), 0.0)
    weights = tl.exp2(log - tl.max(log))
    merged = tl.sum(found * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + row * D + columns, merged.to(out.dtype.element_ty), columns < D)


def attend(query: Tensor, shared: Shared | None, own: Own | None = None) -> Tensor:
    """Every tensor may be a slice, by heads, of a contiguous (B, tokens, heads, D)."""
    batch, length, heads, size = query.shape
    kv_heads, count = next(keys for keys in (shared, own) if keys).key.shape[2], shared.key.shape[1] if shared else 0
    group, block, gpu = heads // kv_heads, max(triton.next_power_of_2(size), 16), chip(query.device)
    row_bucket = get_row_bucket(batch * length * heads // 8)
    site = AttentionSite("attention", row_bucket, size, group, count and triton.next_power_of_2(count), bool(own))
    if tuned := TILING_TABLE.get_tiling(site, query):
        tiling = Tiling(*tuned)
    else:
        tiling = _tiling(gpu, batch * kv_heads, length * group, count, block * query.element_size())
    share = triton.cdiv(count + (length if own else 0), tiling.keys * tiling.splits) * tiling.keys
    out = query.new_empty(batch, length, heads * size)
    parts, logs = out, None
    if tiling.splits > 1:
        parts = query.new_empty(tiling.splits, *out.shape)
        logs = query.new_empty(tiling.splits, batch * length * heads, dtype=torch.float32)

    key, value, counts = shared or (None, None, None)
    own_key, own_value, own_visible = own or (None, None, None)
    own_visible = None if own_visible is None else own_visible.contiguous().view(torch.uint8)
    own_mask_stride = 0 if own_visible is None or len(own_visible) == 1 else length * length
    descriptors: list[TensorDescriptor | None] = [None, None]
    if shared and tiling.uses_descriptors:
        tile_shape = [tiling.unmasked_keys, size]
        descriptors = [TensorDescriptor.from_tensor(part.flatten(2).flatten(0, 1), tile_shape) for part in shared[:2]]
    _attend[(triton.cdiv(length * group, tiling.queries), batch * kv_heads, tiling.splits)](
        query, key, value, counts, own_key, own_value, own_visible, parts, logs,
        length, count, share, own_mask_stride, math.log2(math.e) / math.sqrt(size), *descriptors,
        *(0 if tensor is None else tensor.stride(1) for tensor in (query, key, value, own_key, own_value)),
        kv_heads, group, size, block, tiling.queries, tiling.keys, tiling.unmasked_keys, tiling.prefetch,
        num_warps=tiling.warps, num_stages=tiling.stages, **gpu.launch,
    )  # fmt: skip
    if logs is not None:
        _merge[(batch * length * heads,)](parts, logs, out, tiling.splits, size, block, num_warps=1, **gpu.launch)
    return out
