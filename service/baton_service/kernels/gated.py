"""A gated MLP's first half in one kernel, for Hopper. Its two products, a model's widest tensors, are never stored."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from baton_service.kernels.launching import await_inputs, chip
from baton_service.kernels.plain import Activation
from baton_service.kernels.rows import activated
from baton_service.kernels.tiling_table import TILING_TABLE, get_row_bucket

_BAND = tl.constexpr(16)  # of row tiles, which go through the weights together and so share them in the cache


class GatedSite(NamedTuple):
    kernel: str
    rows: int
    inputs: int
    outputs: int
    element_size: int


class GatedTiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int
    warps: int = 4
    programs_per_processor: int = 1


@triton.jit(do_not_specialize=["rows"])
def _gated(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, row_scales: tl.tensor, weight_scales: tl.tensor, rows: tl.tensor,
    SILU: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(OUTPUTS, COLUMNS)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        band = tile // (_BAND * across) * _BAND
        height, within = tl.minimum(down - band, _BAND), tile % (_BAND * across)
        row, column = (band + within % height) * ROWS, within // height * COLUMNS
        both = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        for depth in range(0, INPUTS, DEPTH):
            both = tl.dot(x.load([row, depth]), weight.load([0, column, depth]).reshape(2 * COLUMNS, DEPTH).T, both)
        gate, values = both.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        if row_scales is not None:
            row_scale = tl.load(row_scales + tl.minimum(row + tl.arange(0, ROWS), rows - 1))[:, None]
            outputs = tl.minimum(column + tl.arange(0, COLUMNS), OUTPUTS - 1)
            gate *= row_scale * tl.load(weight_scales + outputs)[None, :]
            values *= row_scale * tl.load(weight_scales + OUTPUTS + outputs)[None, :]
        out.store([row, column], (activated(gate, SILU, True) * values).to(tl.bfloat16))


def get_gated_tiling(x: Tensor, weight: Tensor) -> GatedTiling | None:
    """Return None if the kernel does not apply. It needs the tensor memory accelerator, and 16-byte-aligned rows."""
    if not chip(x.device).is_hopper or x.shape[-1] * x.element_size() % 16 or len(weight) % 16:
        return None
    row_count = x.shape[:-1].numel()
    site = GatedSite("gated", get_row_bucket(row_count), x.shape[-1], len(weight), x.element_size())
    if tuned := TILING_TABLE.get_tiling(site, x):
        return GatedTiling(*tuned)
    if x.element_size() != 2:
        return None
    return GatedTiling(64, 64, 128, 4) if row_count <= 256 else GatedTiling(128, 64, 64, 5)


def linear_gated(
    x: Tensor,
    weight: Tensor,
    activation: Activation,
    tiling: GatedTiling,
    scales: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
) -> Tensor:
    """Return bf16. FP8 inputs need `scales`: one for each row of `x`, and one for each row of `weight`."""
    flat, inputs, outputs = x.flatten(0, -2).contiguous(), x.shape[-1], len(weight) // 2
    rows, columns, depth = tiling[:3]
    out, gpu = flat.new_empty(len(flat), outputs, dtype=torch.bfloat16), chip(x.device)
    tile_count = triton.cdiv(len(flat), rows) * triton.cdiv(outputs, columns)
    _gated[(min(tile_count, gpu.processors * tiling.programs_per_processor),)](
        TensorDescriptor.from_tensor(flat, [rows, depth]),
        TensorDescriptor.from_tensor(weight.view(2, outputs, inputs), [2, columns, depth]),
        TensorDescriptor.from_tensor(out, [rows, columns]),
        *scales, len(flat), activation == "silu", inputs, outputs, rows, columns, depth,
        num_warps=tiling.warps, num_stages=tiling.stages, **gpu.launch,
    )  # fmt: skip
    return out.view(*x.shape[:-1], outputs)
