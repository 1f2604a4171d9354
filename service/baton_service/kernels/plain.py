"""Each operation in PyTorch. Matrix products run in the serving precision; norms and sums in fp32."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Activation = Literal["gelu_tanh", "silu"]

# torch sends fp32 products to MKL, which leaves AVX-512 unused on AMD cores. oneDNN is twice as fast there,
# but costs 10 µs more a call, which one request through a small matrix does not earn back.
_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512"
# An operator of our own, because Inductor accepts oneDNN's only with weights frozen into the graph.
torch.library.define("baton::onednn_linear", "(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
torch.library.register_fake("baton::onednn_linear", functional.linear)
torch.library.impl(
    "baton::onednn_linear",
    "cpu",
    lambda x, weight, bias: torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], ""),
)


class Stream(NamedTuple):
    """A residual stream, x + gate × delta. The sum is left to the next norm, which reads it anyway."""

    x: Tensor  # (B, L, width), fp32
    delta: Tensor | None = None  # (B, L, width), or (splits, B, L, width) to be summed over the splits
    gate: Tensor | None = None  # (width,)

    def total(self) -> Tensor:
        if self.delta is None:
            return self.x
        delta = self.delta.sum(0, dtype=torch.float32) if self.delta.ndim > self.x.ndim else self.delta
        return self.x + (delta if self.gate is None else delta * self.gate)


class Rope(NamedTuple):
    """The rotary embedding of a projection's first `head_count` heads."""

    cos_sin: Tensor  # (B or 1, L, head_dim): the cosines and then the sines
    head_count: int


class Shared(NamedTuple):
    """Keys that all of a request's queries see."""

    key: Tensor  # (B, S, kv_heads, head_dim)
    value: Tensor
    counts: Tensor | None = None  # (B, 1): those past it are padding


class Own(NamedTuple):
    """The queries' own keys."""

    key: Tensor  # (B, L, kv_heads, head_dim)
    value: Tensor
    visible: Tensor  # (B or 1, L, L)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _ONEDNN and x.is_cpu and x.dtype == torch.float32 and (x.shape[0] > 1 or weight.numel() > 2**17):
        product: Tensor = torch.ops.baton.onednn_linear(x, weight, bias)
        return product
    return functional.linear(x, weight, bias)


linear_split = linear
"""For a `Stream.delta`, which another implementation may return as partial sums."""


def linear_rotated(x: Tensor, weight: Tensor, bias: Tensor | None, rope: Rope) -> tuple[Tensor, Tensor]:
    """Return the rotated heads and the remaining heads of the product, each (B, L, heads, head_dim)."""
    heads = linear(x, weight, bias).unflatten(-1, (-1, rope.cos_sin.shape[2]))
    return rotate(heads, rope.head_count, rope.cos_sin, None, 0.0)


def linear_activated(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, gated: bool) -> Tensor:
    return activate(linear(x, weight, bias), activation, gated, x.dtype)


def normalise(
    stream: Stream, scale: Tensor | None, shift: Tensor | None, eps: float, centre: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Returns the stream's total, and its LayerNorm (if `centre`) or RMSNorm."""
    x = stream.total()
    if centre:
        return x, functional.layer_norm(x, x.shape[-1:], scale, shift, eps).to(dtype)
    normed = functional.rms_norm(x, x.shape[-1:], scale, eps)
    return x, (normed if shift is None else normed + shift).to(dtype)


def activate(x: Tensor, activation: Activation, gated: bool, dtype: torch.dtype) -> Tensor:
    """If `gated`, x is a gate beside the values that it multiplies."""
    gate, *values = x.chunk(2 if gated else 1, -1)
    active = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
    return (active * values[0] if gated else active).to(dtype)


def rotate(heads: Tensor, count: int, turn: Tensor, scale: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """Splits (B, L, heads, D) after `count` heads, and applies RoPE to the first part. `heads` may be overwritten.

    turn (B or 1, L, D) holds the cosines and then the sines. With scale (count, D), each head is RMS-normed first.
    """
    x = heads[:, :, :count].float()
    if scale is not None:
        x = functional.rms_norm(x, x.shape[-1:], None, eps) * scale
    (first, second), (cos, sin) = x.chunk(2, -1), turn[:, :, None].chunk(2, -1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
    return turned.to(heads.dtype), heads[:, :, count:].contiguous()


def attend(query: Tensor, shared: Shared | None, own: Own | None = None) -> Tensor:
    """One softmax over both sets of keys. query is (B, L, heads, D), and the result (B, L, heads × D).

    Heads that share keys are laid along the query axis, so that keys and values are never repeated.
    """
    batch, length = query.shape[:2]
    key, value, visible = next(part for part in (shared, own) if part is not None)
    if shared is not None:
        order = torch.arange(key.shape[1], device=key.device)
        visible = None if shared.counts is None else (order < shared.counts)[:, None]
        if own is not None:
            key, value = torch.cat([key, own.key], 1), torch.cat([value, own.value], 1)
            visible = order >= 0 if visible is None else visible
            visible = torch.cat([part.expand(batch, length, -1) for part in (visible, own.visible)], 2)
    kv_heads = key.shape[2]
    group = query.shape[2] // kv_heads
    grouped = query.unflatten(2, (kv_heads, group)).transpose(1, 2).flatten(2, 3)  # (B, kv_heads, L × group, D)
    if visible is not None:
        visible = (visible if visible.shape[1] == 1 else visible.repeat_interleave(group, 1))[:, None]
    mixed = functional.scaled_dot_product_attention(grouped, key.transpose(1, 2), value.transpose(1, 2), visible)
    return torch.unflatten(mixed, 2, (length, group)).transpose(1, 2).flatten(2)
