"""Projections and norms, in the precision that a policy is served in."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from baton_service.kernels import plain
from baton_service.kernels.plain import Activation, Rope, Stream


@dataclass(frozen=True)
class Compute:
    dtype: torch.dtype
    ops: Any = plain
    """`kernels.plain` or `kernels.fused`."""
    quantised: Literal["fp8", "int8"] | None = None

    def unquantised(self) -> Self:
        return replace(self, quantised=None)

    def exact(self) -> Self:
        """For the small matrices that actions and states pass through."""
        return replace(self, dtype=torch.float32, quantised=None)


class Affine(NamedTuple):
    """Stands for a linear layer."""

    weight: Tensor  # (outputs, inputs)
    bias: Tensor | None = None


class Projection(nn.Module):
    """One or more linear layers over the same input, as one matrix product."""

    weight: Tensor
    bias: Tensor | None
    scales: Tensor

    def __init__(self, compute: Compute, *layers: Any) -> None:
        super().__init__()
        self.ops, self.quantised = compute.ops, compute.quantised
        self.takes = torch.float8_e4m3fn if compute.quantised == "fp8" else compute.dtype
        weights = [layer.weight.detach().flatten(1).to(compute.dtype) for layer in layers]
        biases = [layer.bias for layer in layers if layer.bias is not None]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0].contiguous()
        if compute.quantised:
            from torchao import quantization

            if compute.quantised == "fp8":
                rows = quantization.Float8Tensor.from_hp(weight, granularity=quantization.PerRow())
                weight = rows.qdata
                self.register_buffer("scales", rows.scale)
            else:
                holder = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
                holder.weight = nn.Parameter(weight, requires_grad=False)
                quantization.quantize_(holder, quantization.Int8DynamicActivationInt8WeightConfig())
                weight = holder.weight
        self.register_buffer("weight", weight)
        self.register_buffer("bias", torch.cat(biases).to(compute.dtype) if biases else None)

    def forward(
        self,
        x: Any,
        *,
        activation: Activation | None = None,
        gated: bool = False,
        rope: Rope | None = None,
        split: bool = False,
    ) -> Any:
        """In FP8, x is what `normalise` or an `activation` returned for the dtype `takes`.

        With `rope`, which needs unquantized weights, returns the rotated heads and the remaining heads.
        With `split`, the result may be partial sums, and is valid only as a `Stream.delta`.
        """
        ops, weight, bias = self.ops, self.weight, self.bias
        if self.quantised == "fp8":
            if activation:
                return ops.linear_activated_fp8(x, weight, self.scales, bias, activation, gated)
            return ops.linear_fp8(x, weight, self.scales, bias)
        if self.quantised:
            product = functional.linear(x, weight, bias)
            return ops.activate(product, activation, gated, self.takes) if activation else product
        x = x.to(self.takes)
        if activation:
            return ops.linear_activated(x, weight, bias, activation, gated)
        if rope is not None:
            return ops.linear_rotated(x, weight, bias, rope)
        return ops.linear_split(x, weight, bias) if split else ops.linear(x, weight, bias)


class Norm(nn.Module):
    """A LayerNorm, or any family's RMSNorm. An adaptive one has no weights: its scale and shift come with the call."""

    scale: Tensor | None
    shift: Tensor | None

    def __init__(self, compute: Compute, source: Any, *, offset: float = 0) -> None:
        """Gemma scales by 1 + weight, which is an `offset` of 1."""
        super().__init__()
        self.ops, self.centre = compute.ops, isinstance(source, nn.LayerNorm)
        self.eps = source.eps if hasattr(source, "eps") else source.variance_epsilon
        weight, bias = getattr(source, "weight", None), getattr(source, "bias", None)
        self.register_buffer("scale", None if weight is None else weight.float() + offset)
        self.register_buffer("shift", None if bias is None else bias.float())

    def forward(self, stream: Stream, dtype: torch.dtype, adapted: Tensor | None = None) -> tuple[Tensor, Any]:
        """Returns the stream's total and its norm. adapted (2 or more, width) starts with a scale and a shift."""
        scale, shift = (self.scale, self.shift) if adapted is None else (adapted[0], adapted[1])
        result: tuple[Tensor, Any] = self.ops.normalise(stream, scale, shift, self.eps, self.centre, dtype)
        return result


def rotation(positions: Tensor, head_dim: int, base: float) -> Tensor:
    """RoPE's cosines and then its sines, for positions (..., L), as (..., L, head_dim)."""
    exponents = torch.arange(head_dim // 2, device=positions.device) * (2 / head_dim)
    angles = positions[..., None] / base**exponents
    return torch.cat([angles.cos(), angles.sin()], -1)


def apply(layer: Any, x: Tensor) -> Tensor:
    """A linear layer in fp32, for the tables that are worked out at load."""
    return functional.linear(x.float(), layer.weight.float(), layer.bias.float())
