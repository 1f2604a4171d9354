"""What the families' action experts share."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from baton_service.policies.layers import Affine, Compute, Projection, apply


class ActionEmbedding(nn.Module):
    """mlp_out(silu(mlp_in([action_in(x), time]))). mlp_in is linear in x and in time, so it folds into one small
    matrix and one constant for each step."""

    constants: Tensor  # (steps, width)

    def __init__(self, compute: Compute, action_in: Any, mlp_in: Any, mlp_out: Any, times: Tensor) -> None:
        """times (steps, width) is each step's encoded time."""
        super().__init__()
        at_rest = torch.cat([action_in.bias.float().expand(len(times), -1), times.float()], 1)
        self.register_buffer("constants", apply(mlp_in, at_rest))
        folded = mlp_in.weight[:, : times.shape[1]].float() @ action_in.weight.float()
        self.first = Projection(compute.exact(), Affine(folded))
        self.second = Projection(compute.unquantised(), mlp_out)

    def forward(self, actions: Tensor, constant: Tensor) -> Tensor:
        hidden: Tensor = self.second(functional.silu(self.first(actions) + constant))
        return hidden.float()


def apply_identity_attention(attended: Tensor, value: Tensor, action_count: int) -> None:
    """Overwrites the attention output of the last `action_count` tokens with their own values, as in the ACG paper.

    `attended` is (B, L, heads × head_dim), and `value` is (B, L, kv_heads, head_dim). A mask cannot do this in a
    layer that also attends to the prefix, because masks cover only the expert's tokens.
    """
    kv_heads, head_dim = value.shape[2:]
    attended.unflatten(2, (kv_heads, -1, head_dim))[:, -action_count:] = value[:, -action_count:, :, None]


class Branches(nn.Module):
    """Which of the expert's tokens see which. ACG's two branches lie end to end on the token axis, and so share
    one copy of the prefix; these masks keep them apart."""

    single: Tensor
    coherent: Tensor
    incoherent: Tensor

    def __init__(self, usual: Tensor, isolated: Tensor) -> None:
        """Both are (L, L). `isolated` takes the place of `usual` for the second branch of an incoherent layer."""
        super().__init__()
        self.register_buffer("single", usual[None].contiguous())
        self.register_buffer("coherent", torch.block_diag(usual, usual)[None])
        self.register_buffer("incoherent", torch.block_diag(usual, isolated)[None])

    def visible(self, tokens: int, incoherent: bool) -> Tensor:
        if tokens == self.single.shape[1]:
            return self.single
        return self.incoherent if incoherent else self.coherent
