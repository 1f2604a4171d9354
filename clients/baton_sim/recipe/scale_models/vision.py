"""Pretrains a vision tower on the simulator's positions, in place of a real VLA's pretrained one, and caches it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from baton_sim.recipe.training import Dataset, get_images, train_module

_CACHE_BATCH_SIZE = 128
_PCA_ROW_COUNT = 1024


@torch.no_grad()
def fit_patch_embedding(convolution: Any, data: Dataset) -> None:
    """Sets `convolution` to the whitened principal components of the image patches, and freezes it.

    On raw pixels, which are mostly a static background, a tower needs many more steps to converge.
    """
    torch.manual_seed(0)
    images = get_images(data, torch.randint(len(data["state"]), (_PCA_ROW_COUNT,))).flatten(0, 1) * 2 - 1
    patch_size = convolution.kernel_size[-1]
    patches = nn.functional.unfold(images, patch_size, stride=patch_size).transpose(1, 2).flatten(0, 1)
    _, singular_values, components = torch.pca_lowrank(patches, convolution.out_channels)
    weight = (components / singular_values).T * len(patches) ** 0.5
    convolution.weight.copy_(weight.reshape_as(convolution.weight))
    convolution.bias.copy_(-weight @ patches.mean(0))
    convolution.requires_grad_(False)


def pretrain_vision(
    tower: nn.Module, encode_rows: Callable[[Tensor], Tensor], data: Dataset, steps: int, progress_file: Path
) -> None:
    """Regresses the landmarks and the state from the mean of `encode_rows(rows)`: (row, token, width).

    The head is linear, so that one attention layer can read the positions. Freezes `tower` afterwards.
    """
    targets = torch.from_numpy(np.concatenate([data["landmarks"], data["state"]], 1)) * 10  # decimetres
    targets -= targets.mean(0)
    head = nn.Linear(encode_rows(torch.arange(1)).shape[2], targets.shape[1])

    def compute_losses(rows: Tensor) -> dict[str, Tensor]:
        tokens = encode_rows(rows)
        predicted = head(nn.functional.layer_norm(tokens, tokens.shape[2:]).mean(1))
        return {"landmark": nn.functional.smooth_l1_loss(predicted, targets[rows], beta=0.1)}

    train_module(nn.ModuleList([tower, head]), compute_losses, len(targets), steps, progress_file, learning_rate=3e-3)
    tower.requires_grad_(False)


@torch.no_grad()
def cache_columns(compute_columns: Callable[[Tensor], Mapping[str, Tensor]], row_count: int) -> dict[str, Tensor]:
    """Concatenates `compute_columns(rows)` over all rows."""
    batches = [compute_columns(rows) for rows in torch.arange(row_count).split(_CACHE_BATCH_SIZE)]
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
