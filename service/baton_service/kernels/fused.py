"""The operations of `plain` for a GPU: cuBLAS and cuDNN where they fit, and Triton for the rest."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from baton_service.kernels import attention, plain
from baton_service.kernels.gated import get_gated_tiling, linear_gated
from baton_service.kernels.plain import Activation, Own, Rope, Shared
from baton_service.kernels.rows import FP8, Scaled, activate, normalise, rotate
from baton_service.kernels.small_matmul import get_matmul_tiling, multiply

__all__ = [
    "activate",
    "attend",
    "linear",
    "linear_activated",
    "linear_activated_fp8",
    "linear_fp8",
    "linear_rotated",
    "linear_split",
    "normalise",
    "rotate",
]

_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if tiling := get_matmul_tiling(x, weight, bias, "none"):
        return multiply(x, weight, bias, tiling)[0]
    return functional.linear(x, weight, bias)


def linear_split(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if tiling := get_matmul_tiling(x, weight, bias, "split"):
        return multiply(x, weight, bias, tiling)
    return functional.linear(x, weight, bias)


def linear_rotated(x: Tensor, weight: Tensor, bias: Tensor | None, rope: Rope) -> tuple[Tensor, Tensor]:
    head_shape = (-1, rope.cos_sin.shape[2])
    if tiling := get_matmul_tiling(x, weight, bias, "rope"):
        heads = torch.unflatten(multiply(x, weight, bias, tiling, rope=rope)[0], -1, head_shape)
        return heads[:, :, : rope.head_count], heads[:, :, rope.head_count :]
    heads = torch.unflatten(functional.linear(x, weight, bias), -1, head_shape)
    return rotate(heads, rope.head_count, rope.cos_sin, None, 0.0)


def linear_fp8(x: Scaled, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.values.flatten(0, -2)
    product = torch._scaled_mm(rows, weight.T, x.scales, scales.T, bias, out_dtype=torch.bfloat16, use_fast_accum=True)
    return torch.unflatten(product, 0, x.values.shape[:-1])


def linear_activated_fp8(
    x: Scaled, weight: Tensor, scales: Tensor, bias: Tensor | None, activation: Activation, gated: bool
) -> Tensor | Scaled:
    if gated and bias is None and (tiling := get_gated_tiling(x.values, weight)):
        return activate(linear_gated(x.values, weight, activation, tiling, (x.scales, scales)), None, False, FP8)
    return activate(linear_fp8(x, weight, scales, bias), activation, gated, FP8)


def linear_activated(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, gated: bool) -> Any:
    if tiling := get_matmul_tiling(x, weight, bias, "gated" if gated else "activation"):
        return multiply(x, weight, bias, tiling, activation=activation, gated=gated)[0]
    if gated and bias is None and (gated_tiling := get_gated_tiling(x, weight)):
        return linear_gated(x, weight, activation, gated_tiling)
    if not gated and bias is not None and activation == "gelu_tanh" and x.dtype == torch.bfloat16:
        product = torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True)  # in cuBLAS's epilogue
        return torch.unflatten(product, 0, x.shape[:-1])
    return activate(functional.linear(x, weight, bias), activation, gated, x.dtype)


def attend(query: Tensor, shared: Shared | None, own: Own | None = None) -> Tensor:
    if shared is not None and own is None and shared.counts is None and shared.key.shape == query.shape:
        with sdpa_kernel(_FASTEST_FIRST, set_priority=True):  # a vision tower
            return plain.attend(query, shared)
    if query.dtype == torch.float32 and query.shape[3] > 64:  # its tiles would not fit in registers
        return plain.attend(query, shared, own)
    return attention.attend(query, shared, own)
