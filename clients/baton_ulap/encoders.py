"""Frozen vision encoders: any timm model, or Theia's weights in timm's ViT."""

import re
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from baton_client.messages import Size
from baton_ulap.errors import TrainingError

DEFAULT_ENCODER = "mobilenetv3_small_100.lamb_in1k"
_THEIA, _THEIA_TINY = "theia", "theaiinstitute/theia-tiny-patch16-224-cdiv"
_GRID = 7

# From the names in a transformers ViT's file to timm's.
_VIT_NAMES = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layernorm": "norm",
    "attention.output.dense": "attn.proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}


class Encoder(nn.Module):
    """Images (N, 3, *image_size) in 0..1 to (N, tokens, width): the last feature map, pooled to at most 7 by 7."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, model: Any, image_size: Size) -> None:
        super().__init__()
        self.name, self.model, self.image_size = name, model.eval().requires_grad_(False), image_size
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, torch.tensor(model.pretrained_cfg[statistic])[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        maps = self.model.forward_features((images - self.mean) / self.std)
        if maps.ndim == 3:
            patches = maps[:, getattr(self.model, "num_prefix_tokens", 0) :]
            maps = patches.transpose(1, 2).unflatten(2, (round(patches.shape[1] ** 0.5), -1))
        elif getattr(self.model, "output_fmt", None) == "NHWC":
            maps = maps.permute(0, 3, 1, 2)
        grid = (min(_GRID, maps.shape[2]), min(_GRID, maps.shape[3]))
        return functional.adaptive_avg_pool2d(maps, grid).flatten(2).transpose(1, 2)


def load_encoder(name: str = DEFAULT_ENCODER, side: int | None = None) -> Encoder:
    """`name` is timm's, `theia`, or `theia:` and a folder or hub id. `side` replaces its own input size."""
    try:
        kind, _, source = name.partition(":")
        model: Any = _theia(source or _THEIA_TINY) if kind == _THEIA else timm.create_model(name, True, num_classes=0)
        size = (side, side) if side else model.pretrained_cfg["input_size"][1:]
        if side and hasattr(model, "set_input_size"):
            model.set_input_size(size)
        encoder = Encoder(name, model, (size[0], size[1]))
        encoder(torch.zeros(1, 3, *size))
    except Exception as error:  # timm, the hub and safetensors each raise their own
        raise TrainingError(f"encoder: cannot use {name!r}: {error}") from error
    return encoder


def _theia(source: str) -> nn.Module:
    """Reads only the backbone's tensors, so none of the repository's code runs."""
    folder, start = Path(source).expanduser(), "backbone.model."
    file = folder / "model.safetensors" if folder.is_dir() else hf_hub_download(source, "model.safetensors")
    theirs = re.compile("|".join(map(re.escape, _VIT_NAMES)))
    weights = {
        theirs.sub(lambda found: _VIT_NAMES[found[0]], name.removeprefix(start)): tensor
        for name, tensor in load_file(file).items()
        if name.startswith(start) and ".pooler." not in name
    }
    for name in [name for name in weights if ".query." in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)
    if "cls_token" not in weights:
        raise ValueError(f"it has no ViT under {start}")
    width = weights["cls_token"].shape[-1]
    model: nn.Module = timm.create_model(
        "vit_tiny_patch16_224",
        num_classes=0,
        embed_dim=width,
        num_heads=width // 64,
        norm_layer=lambda size, **placement: nn.LayerNorm(size, 1e-12, **placement),
        pretrained_cfg_overlay={"mean": (0.5,) * 3, "std": (0.5,) * 3},
    )
    model.load_state_dict(weights)
    return model
