"""The pre-norm transformer block that every tower, backbone and expert here is a stack of."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from baton_service.errors import Untuned
from baton_service.kernels.plain import Activation, Own, Rope, Shared, Stream
from baton_service.policies.layers import Compute, Norm, Projection

_ACTIVATIONS: dict[str, Activation] = {
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu-approximate": "gelu_tanh",
    "silu": "silu",
}


class Parts(NamedTuple):
    """Where a block's weights are in the module that it replaces."""

    norms: tuple[Any, Any]
    qkv: Sequence[Any]
    """The query alone, in a block that takes its keys and values from elsewhere."""
    out: Any
    up: Sequence[Any]
    """Two layers for a gated MLP: the gate first."""
    down: Any
    activation: str
    head_dim: int
    head_norms: tuple[Any, Any] | None = None


def decoder_parts(layer: Any, *, cross: bool = False) -> Parts:
    """Of a Llama, Gemma or Qwen layer."""
    attention, mlp = layer.self_attn, layer.mlp
    return Parts(
        norms=(layer.input_layernorm, layer.post_attention_layernorm),
        qkv=[attention.q_proj] if cross else [attention.q_proj, attention.k_proj, attention.v_proj],
        out=attention.o_proj,
        up=[mlp.gate_proj, mlp.up_proj],
        down=mlp.down_proj,
        activation=mlp.config.hidden_act,
        head_dim=attention.head_dim,
        head_norms=(attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None,
    )


class Attention(nn.Module):
    """A module, so that the benchmark can count its work."""

    def __init__(self, compute: Compute) -> None:
        super().__init__()
        self.ops = compute.ops

    def forward(self, query: Tensor, shared: Shared | None, own: Own | None = None) -> Tensor:
        attended: Tensor = self.ops.attend(query, shared, own)
        return attended


class Block(nn.Module):
    """A family calls `project`, `attend` and `finish` in turn, and decides in between what sees what.

    `adapted` is for adaptive norms: (2 norms, scale and shift and perhaps a gate, width).
    """

    head_scale: Tensor | None

    def __init__(self, compute: Compute, parts: Parts, *, norm_offset: float = 0) -> None:
        super().__init__()
        if parts.activation not in _ACTIVATIONS:
            raise Untuned(f"its activation is {parts.activation}")
        self.ops, self.head_dim = compute.ops, parts.head_dim
        self.attention_norm, self.mlp_norm = (Norm(compute, norm, offset=norm_offset) for norm in parts.norms)
        self.qkv, self.attend = Projection(compute, *parts.qkv), Attention(compute)
        # No kernel reads attention's output whole, as scaling it to FP8 would need.
        self.out = Projection(compute.unquantised() if compute.quantised == "fp8" else compute, parts.out)
        self.up, self.down = Projection(compute, *parts.up), Projection(compute, parts.down)
        self.activation, self.gated = _ACTIVATIONS[parts.activation], len(parts.up) == 2

        self.heads = parts.out.weight.shape[1] // parts.head_dim
        self.kv_heads = (len(self.qkv.weight) // parts.head_dim - self.heads) // 2
        head_scale, self.head_eps = None, 0.0
        if parts.head_norms:
            query, key = parts.head_norms
            head_scale = torch.stack([query.weight] * self.heads + [key.weight] * self.kv_heads).float()
            self.head_eps = query.variance_epsilon
        self.register_buffer("head_scale", head_scale)

    def project(
        self, stream: Stream, turn: Tensor | None = None, adapted: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the stream's total, then the query, key and value: (B, L, heads, head_dim)."""
        x, normed = self.attention_norm(stream, self.qkv.takes, None if adapted is None else adapted[0])
        count = self.heads + self.kv_heads
        if turn is not None and self.head_scale is None and not self.qkv.quantised:
            heads, value = self.qkv(normed, rope=Rope(turn, count))
        else:
            heads = self.qkv(normed).unflatten(-1, (-1, self.head_dim))
            value = heads[:, :, count:]
            if turn is not None:
                heads, value = self.ops.rotate(heads, count, turn, self.head_scale, self.head_eps)
        return x, heads[:, :, : self.heads], heads[:, :, self.heads : count], value

    def finish(self, x: Tensor, attended: Tensor, adapted: Tensor | None = None) -> Stream:
        gates = (None, None) if adapted is None or adapted.shape[1] == 2 else adapted[:, 2]
        stream = Stream(x, self.out(attended, split=True), gates[0])
        x, normed = self.mlp_norm(stream, self.up.takes, None if adapted is None else adapted[1])
        hidden = self.up(normed, activation=self.activation, gated=self.gated)
        return Stream(x, self.down(hidden, split=True), gates[1])

    def forward(self, stream: Stream, turn: Tensor | None = None, counts: Tensor | None = None) -> Stream:
        """The whole block, where every token sees all but the padding past `counts`."""
        x, query, key, value = self.project(stream, turn)
        return self.finish(x, self.attend(query, Shared(key, value, counts)))
