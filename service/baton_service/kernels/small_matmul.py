"""Matrix products with few rows, as in the action expert of a small batch.

Such a product takes a few microseconds, so launch latency and the first read of its weights dominate. This kernel
prefetches its weights into L2 while the preceding kernel runs, applies the activation or RoPE in its epilogue, and can
split the reduction axis so that a narrow output still occupies every multiprocessor.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton_service.kernels.launching import await_inputs, chip, prefetch_rows
from baton_service.kernels.plain import Activation, Rope
from baton_service.kernels.rows import activated
from baton_service.kernels.tiling_table import TILING_TABLE, get_row_bucket


class MatmulSite(NamedTuple):
    kernel: str
    rows: int
    inputs: int
    outputs: int
    epilogue: str
    has_bias: bool


class MatmulTiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int
    warps: int = 4
    splits: int = 1


@triton.jit
def _get_weight_rows(columns: tl.tensor, PAIR_DISTANCE: tl.constexpr) -> tl.tensor:
    """Interleave outputs that are PAIR_DISTANCE apart, so that one thread holds both members of each pair."""
    if PAIR_DISTANCE:
        pairs = columns // 2
        columns = (pairs // PAIR_DISTANCE * 2 + columns % 2) * PAIR_DISTANCE + pairs % PAIR_DISTANCE
    return columns


@triton.jit(do_not_specialize=["row_count", "position_count"])
def _multiply(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, cos_sin: tl.tensor, out: tl.tensor,
    row_count: tl.tensor, position_count: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, PAIR_DISTANCE: tl.constexpr,
    ROTATED_PAIRS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    SPLIT_DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Rows and columns past the end wrap around when read, and are masked when written."""
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, depths = tl.program_id(2) * SPLIT_DEPTH, tl.arange(0, DEPTH)
    depth_count = tl.minimum(INPUTS - start, SPLIT_DEPTH)
    weight_rows = _get_weight_rows(columns % OUTPUTS, PAIR_DISTANCE)
    weight += weight_rows * INPUTS + start
    if OVERLAP:  # noqa: SIM102 (the outer condition is resolved at compile time)
        if tl.program_id(0) == 0:
            prefetch_rows(weight, depth_count)
    product = tl.zeros((ROWS, COLUMNS), tl.float32)
    if bias is not None:
        bias_values = tl.where(tl.program_id(2) == 0, tl.load(bias + weight_rows).to(tl.float32), 0.0)
    await_inputs(OVERLAP)

    pairs = tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
    if cos_sin is not None:
        angles = cos_sin + rows[:, None] % position_count * 2 * PAIR_DISTANCE + pairs % PAIR_DISTANCE
        cos, sin = tl.load(angles), tl.load(angles + PAIR_DISTANCE)
    x += (rows % row_count * INPUTS + start)[:, None] + depths[None, :]
    weight = weight[None, :] + depths[:, None]
    for depth in range(0, SPLIT_DEPTH, DEPTH):
        if INPUTS % SPLIT_DEPTH == 0:
            x_tile, weight_tile = tl.load(x + depth), tl.load(weight + depth)
        else:
            inside = start + depth + depths < INPUTS
            x_tile = tl.load(x + depth, inside[None, :], 0.0)
            weight_tile = tl.load(weight + depth, inside[:, None], 0.0)
        product = tl.dot(x_tile, weight_tile, product, input_precision="ieee")
    if bias is not None:
        product += bias_values[None, :]

    dtype: tl.constexpr = out.dtype.element_ty
    is_row = rows[:, None] < row_count
    if PAIR_DISTANCE:
        first, second = product.reshape(ROWS, COLUMNS // 2, 2).split()
        is_inside = is_row & (pairs < OUTPUTS // 2)
        if cos_sin is None:
            gated = activated(first, ACTIVATION == "silu", dtype != tl.float32) * second
            tl.store(out + rows[:, None] * (OUTPUTS // 2) + pairs, gated.to(dtype), is_inside)
        else:
            is_rotated = pairs < ROTATED_PAIRS
            out += rows[:, None] * OUTPUTS + pairs // PAIR_DISTANCE * 2 * PAIR_DISTANCE + pairs % PAIR_DISTANCE
            tl.store(out, tl.where(is_rotated, first * cos - second * sin, first).to(dtype), is_inside)
            tl.store(out + PAIR_DISTANCE, tl.where(is_rotated, second * cos + first * sin, second).to(dtype), is_inside)
    else:
        if ACTIVATION is not None:
            product = activated(product, ACTIVATION == "silu", dtype != tl.float32)
        out += (tl.program_id(2) * row_count + rows[:, None]) * OUTPUTS + columns[None, :]
        tl.store(out, product.to(dtype), is_row & (columns[None, :] < OUTPUTS))


def multiply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tiling: MatmulTiling,
    *,
    activation: Activation | None = None,
    gated: bool = False,
    rope: Rope | None = None,
) -> Tensor:
    """Return x (..., inputs) times weight (outputs, inputs) as (splits, ..., outputs), to be summed over the splits.

    `tiling.splits` must be 1 with an `activation` or `rope`. `gated` halves the outputs.
    """
    output_count, input_count = weight.shape
    row_count = x.numel() // input_count
    split_depth = triton.cdiv(input_count, tiling.splits * tiling.depth) * tiling.depth
    split_count = triton.cdiv(input_count, split_depth)
    out = x.new_empty(split_count, *x.shape[:-1], output_count // 2 if gated else output_count)
    cos_sin, position_count, pair_distance, rotated_pairs = None, 0, output_count // 2 if gated else 0, 0
    if rope is not None:
        cos_sin = rope.cos_sin.contiguous()
        position_count, pair_distance = cos_sin.shape[:2].numel(), cos_sin.shape[2] // 2
        rotated_pairs = rope.head_count * pair_distance
    _multiply[(triton.cdiv(row_count, tiling.rows), triton.cdiv(output_count, tiling.columns), split_count)](
        x.contiguous(), weight, bias, cos_sin, out, row_count, position_count,
        input_count, output_count, activation, pair_distance, rotated_pairs,
        tiling.rows, tiling.columns, tiling.depth, split_depth,
        num_warps=tiling.warps, num_stages=tiling.stages, **chip(x.device).launch,
    )  # fmt: skip
    return out


def get_matmul_tiling(x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: str) -> MatmulTiling | None:
    """Return None unless `multiply` was measured to be the fastest for this call site."""
    row_bucket = get_row_bucket(x.shape[:-1].numel())
    site = MatmulSite("matmul", row_bucket, weight.shape[1], len(weight), epilogue, bias is not None)
    tuned = TILING_TABLE.get_tiling(site, x)
    return MatmulTiling(*tuned) if tuned else None
