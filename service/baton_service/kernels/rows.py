"""Triton kernels that read each token once: the residual sum with its norm, the activation, and RoPE."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_service.kernels.launching import await_inputs, chip
from baton_service.kernels.plain import Activation, Stream

FP8 = torch.float8_e4m3fn


class Scaled(NamedTuple):
    """FP8 rows. Each has a scale of its own, so that no request's rounding depends on another's values."""

    values: Tensor  # (..., width)
    scales: Tensor  # (rows, 1)


def _output(like: Tensor, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    values = like.new_empty((*like.shape[:-1], width), dtype=dtype)
    return values, like.new_empty((values.numel() // width, 1), dtype=torch.float32) if dtype == FP8 else None


@triton.jit
def _store(
    out: tl.tensor, scales: tl.tensor, row: tl.tensor, columns: tl.tensor, y: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(y)), 1e-12) / 448  # FP8's largest value
        tl.store(scales + row, scale)
        y *= 1 / scale
    tl.store(out + row * WIDTH + columns, y.to(out.dtype.element_ty), columns < WIDTH)


@triton.jit
def _normalise(
    source: tl.tensor, delta: tl.tensor, gate: tl.tensor, scale: tl.tensor, shift: tl.tensor, total: tl.tensor,
    out: tl.tensor, scales: tl.tensor, eps: tl.tensor,
    SPLITS: tl.constexpr, CENTRE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, at = columns < WIDTH, row * WIDTH + columns
    x = tl.load(source + at, inside, 0.0)
    if delta is not None:
        change = tl.load(delta + at, inside, 0.0).to(tl.float32)
        for split in tl.static_range(1, SPLITS):
            change += tl.load(delta + split * tl.num_programs(0) * WIDTH + at, inside, 0.0).to(tl.float32)
        if gate is not None:
            change *= tl.load(gate + columns, inside, 0.0)
        x += change
        tl.store(total + at, x, inside)
    if CENTRE:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    if scale is not None:
        x *= tl.load(scale + columns, inside, 0.0)
    if shift is not None:
        x += tl.load(shift + columns, inside, 0.0)
    _store(out, scales, row, columns, x, WIDTH)


def normalise(
    stream: Stream, scale: Tensor | None, shift: Tensor | None, eps: float, centre: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor | Scaled]:
    x, width = stream.x.contiguous(), stream.x.shape[-1]
    delta = None if stream.delta is None else stream.delta.contiguous()
    total = x if delta is None else torch.empty_like(x)
    out, scales = _output(x, width, dtype)
    block = triton.next_power_of_2(width)
    split_count = 1 if delta is None else delta.numel() // x.numel()
    _normalise[(x.numel() // width,)](
        x, delta, stream.gate, scale, shift, total, out, scales, eps, split_count, centre, width, block,
        num_warps=min(max(block // 256, 1), 8), **chip(x.device).launch,
    )  # fmt: skip
    return total, out if scales is None else Scaled(out, scales)


@triton.jit
def activated(x: tl.tensor, SILU: tl.constexpr, ROUGH: tl.constexpr) -> tl.tensor:
    """Both activations are x(1 + tanh(u)) / 2. The GPU's own tanh is good to 11 bits, which is more than bf16 has."""
    u = 0.5 * x if SILU else 0.7978845608028654 * (x + 0.044715 * x * x * x)
    if ROUGH:
        share = 0.5 + 0.5 * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [u], tl.float32, True, 1)
    else:
        share = tl.sigmoid(2 * u)
    return x * share


@triton.jit
def _activate(
    source: tl.tensor, out: tl.tensor, scales: tl.tensor,
    SILU: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row, columns = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    at = source + row * (2 * WIDTH if GATED else WIDTH) + columns
    x = tl.load(at, columns < WIDTH, 0.0).to(tl.float32)
    if SILU is not None:
        x = activated(x, SILU, out.dtype.element_ty != tl.float32)
    if GATED:
        x *= tl.load(at + WIDTH, columns < WIDTH, 0.0).to(tl.float32)
    _store(out, scales, row, columns, x, WIDTH)


def activate(x: Tensor, activation: Activation | None, gated: bool, dtype: torch.dtype) -> Tensor | Scaled:
    """With no `activation`, this only converts to `dtype`."""
    width = x.shape[-1] // (2 if gated else 1)
    out, scales = _output(x, width, dtype)
    block = 2048 if scales is None else triton.next_power_of_2(width)  # a scale needs the whole row
    _activate[(out.numel() // width * triton.cdiv(width, block),)](
        x.contiguous(), out, scales, None if activation is None else activation == "silu", gated, width, block,
        num_warps=min(max(block // 512, 1), 16), **chip(x.device).launch,
    )  # fmt: skip
    return out if scales is None else Scaled(out, scales)


@triton.jit(do_not_specialize=["turns"])
def _rotate(
    source: tl.tensor, turn: tl.tensor, scale: tl.tensor, turns: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, COUNT: tl.constexpr, HALF: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    row, heads, columns = tl.program_id(0), tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inside, within = (heads < COUNT) & (columns < HALF), heads * 2 * HALF + columns
    at, angles = source + row.to(tl.int64) * HEADS * 2 * HALF + within, turn + row % turns * 2 * HALF + columns
    first, second = tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + HALF, inside, 0.0).to(tl.float32)
    cos, sin = tl.load(angles, columns < HALF, 0.0), tl.load(angles + HALF, columns < HALF, 0.0)
    if scale is not None:
        unit = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)
        first *= unit * tl.load(scale + within, inside, 0.0)
        second *= unit * tl.load(scale + within + HALF, inside, 0.0)
    tl.store(at, (first * cos - second * sin).to(source.dtype.element_ty), inside)
    tl.store(at + HALF, (second * cos + first * sin).to(source.dtype.element_ty), inside)


def rotate(heads: Tensor, count: int, turn: Tensor, scale: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    heads = heads.contiguous()
    batch, length, held, size = heads.shape
    head_block, block = triton.next_power_of_2(count), triton.next_power_of_2(size // 2)
    _rotate[(batch * length,)](
        heads, turn.contiguous(), scale, len(turn) * length, eps, held, count, size // 2, head_block, block,
        num_warps=min(max(head_block * block // 256, 1), 8), **chip(heads.device).launch,
    )  # fmt: skip
    return heads[:, :, :count], heads[:, :, count:]
