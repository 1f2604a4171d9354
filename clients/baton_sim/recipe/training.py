"""The resumable training loop and the batch format that every policy of the recipe uses."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.configs import FeatureType, PolicyFeature
from rich.progress import track
from torch import Tensor, nn

from baton_sim.recipe.demonstrations import HORIZON
from baton_sim.world import CAMERAS, IMAGE_SIZE, TASKS

Dataset = dict[str, np.ndarray]
"""The columns that `load_demonstrations` returns, with one row for each frame."""

_CHECKPOINT_INTERVAL = 500


def get_common_config() -> dict[str, Any]:
    """The fields of a LeRobot policy config that describe the simulated robot."""
    image = PolicyFeature(FeatureType.VISUAL, (3, IMAGE_SIZE, IMAGE_SIZE))
    return {
        "input_features": {
            "observation.state": PolicyFeature(FeatureType.STATE, (4,)),
            **{f"observation.images.{camera}": image for camera in CAMERAS},
        },
        "output_features": {"action": PolicyFeature(FeatureType.ACTION, (4,))},
        "chunk_size": HORIZON,
        "n_action_steps": 8,
        "max_state_dim": 4,
        "max_action_dim": 4,
        "push_to_hub": False,
        "license": "apache-2.0",
    }


def compute_statistics(data: Dataset) -> dict[str, dict[str, Tensor]]:
    """The `dataset_stats` of LeRobot's processors."""
    statistics = {}
    for feature, column in (("observation.state", "state"), ("action", "actions")):
        rows = torch.from_numpy(data[column]).flatten(0, -2)
        statistics[feature] = {
            "mean": rows.mean(0),
            "std": rows.std(0),
            "min": rows.amin(0),
            "max": rows.amax(0),
            "q01": rows.quantile(0.01, 0),
            "q99": rows.quantile(0.99, 0),
        }
    return statistics


def get_images(data: Dataset, rows: Tensor) -> Tensor:
    """Returns (row, camera, 3, H, W) in 0..1."""
    return torch.from_numpy(data["images"])[rows].permute(0, 1, 4, 2, 3) / 255


def get_batch(data: Dataset, rows: Tensor) -> dict[str, Any]:
    """The input of a LeRobot preprocessor."""
    prompts, views = list(TASKS.values()), get_images(data, rows).unbind(1)
    return {
        "observation.state": torch.from_numpy(data["state"])[rows],
        "action": torch.from_numpy(data["actions"])[rows],
        "task": [prompts[task] for task in data["task"][rows.numpy()]],
        **{f"observation.images.{camera}": view for camera, view in zip(CAMERAS, views, strict=True)},
    }


def train_module(
    module: nn.Module,
    compute_losses: Callable[[Tensor], dict[str, Tensor]],
    row_count: int,
    steps: int,
    progress_file: Path,
    *,
    batch_size: int = 64,
    learning_rate: float = 1.5e-3,
) -> None:
    """Minimizes the sum of `compute_losses(rows)` on random row indices. Resumes from `progress_file` if it exists."""
    optimizer = torch.optim.AdamW(module.parameters(), betas=(0.9, 0.95), weight_decay=0.01, fused=True)
    rate = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, steps, pct_start=0.05, cycle_momentum=False)
    parts: dict[str, Any] = {"model": module, "optimizer": optimizer, "rate": rate}
    if progress_file.exists():
        for name, state in torch.load(progress_file, weights_only=True).items():
            parts[name].load_state_dict(state)

    for step in track(range(rate.last_epoch, steps), f"Training {progress_file.stem.removesuffix('-progress')}"):
        torch.manual_seed(step)
        losses = compute_losses(torch.randint(row_count, (batch_size,)))
        optimizer.zero_grad()
        torch.autograd.backward(torch.stack(list(losses.values())).sum())
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        rate.step()
        if rate.last_epoch % _CHECKPOINT_INTERVAL == 0 or rate.last_epoch == steps:
            print(f"step {step + 1}: " + ", ".join(f"{name} loss {loss.item():.3f}" for name, loss in losses.items()))
            partial_file = progress_file.with_suffix(".partial")
            torch.save({name: part.state_dict() for name, part in parts.items()}, partial_file)
            partial_file.replace(progress_file)
