"""The SigLIP vision tower of SmolVLM and PaliGemma."""

from typing import Any

from torch import Tensor, nn

from baton_service.kernels.plain import Stream
from baton_service.policies.blocks import Block, Parts
from baton_service.policies.layers import Compute, Norm, Projection


def _parts(layer: Any) -> Parts:
    attention, mlp = layer.self_attn, layer.mlp
    return Parts(
        norms=(layer.layer_norm1, layer.layer_norm2),
        qkv=[attention.q_proj, attention.k_proj, attention.v_proj],
        out=attention.out_proj,
        up=[mlp.fc1],
        down=mlp.fc2,
        activation=mlp.config.hidden_act,
        head_dim=attention.head_dim,
    )


class SigLIP(nn.Module):
    positions: Tensor

    def __init__(self, compute: Compute, tower: Any, positions: Tensor) -> None:
        """positions (patches, width) are those of the image size that is served."""
        super().__init__()
        self.patch, self.dtype = tower.embeddings.patch_size, compute.dtype
        self.embed = Projection(compute.unquantised(), tower.embeddings.patch_embedding)
        self.register_buffer("positions", positions.float())
        self.layers = nn.Sequential(*(Block(compute, _parts(layer)) for layer in tower.encoder.layers))
        self.norm = Norm(compute, tower.post_layernorm)

    def forward(self, images: Tensor) -> Tensor:
        """(N, 3, H, W) in 0..1 to (N, patches, width)."""
        pixels = (images * 2 - 1).to(self.dtype)
        patches = pixels.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        x = self.embed(patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)) + self.positions
        features: Tensor = self.norm(self.layers(Stream(x)), self.dtype)[1]
        return features
