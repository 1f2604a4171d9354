"""Compares frozen encoders by the held-out error of a paper-size predictor on top of each.

    python loadtests/encoder_study.py WORK_DIR

It learns from Meta-World's scripted experts at 224 pixels, and prints one JSON line for each encoder.
"""

import argparse
import contextlib
import json
from pathlib import Path

import numpy as np
import torch

from baton_client import Predictor
from baton_service.demo import policy_settings
from baton_service.policies.loading import load_policy
from baton_sim.world import CAMERAS, MAX_STEPS, World
from baton_ulap import Recipe, Trajectory, build_bundle, load_encoder
from baton_ulap.episode import STRIDE

_TASKS, _SEEDS, _SIDE = ("pick-place-v3", "plate-slide-v3"), range(9_000_000, 9_000_080), 224
_ENCODERS = (
    "deit_tiny_patch16_224.fb_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "resnet18.a1_in1k",
    "mobilenetv3_small_100.lamb_in1k",
)


class _Blind(torch.nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images[:, :1, 0, :2] * 0


def _demonstrate(world: World, seed: int) -> Trajectory:
    world.reset(seed)
    actions, frames = [], {}
    for tick in range(MAX_STEPS):
        if tick % STRIDE == 0:
            frames[tick] = world.observe()
        actions.append(world.expert_action())
        if world.step(actions[-1]):
            break
    images = {camera: np.stack([frame.images[camera] for frame in frames.values()]) for camera in CAMERAS}
    states = np.stack([frame.state for frame in frames.values()])
    return Trajectory(world.prompt, np.stack(actions), list(frames), images, states, source=f"{world.prompt} {seed}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--encoders", nargs="+", default=[*_ENCODERS, "none"])
    options = parser.parse_args()
    policy = load_policy(policy_settings("demo", compile=False)).spec
    trajectories = []
    for task in _TASKS:
        with contextlib.closing(World(task, _SIDE)) as world:
            trajectories += [_demonstrate(world, seed) for seed in _SEEDS]
    for name in options.encoders:
        encoder, recipe = _Blind() if name == "none" else load_encoder(name), Recipe(options.epochs, seed=options.seed)
        bundle = build_bundle(trajectories, policy, encoder, recipe=recipe, work=options.work)
        bundle.save(path := options.work / f"{name}.ulap")
        figures = {key: bundle.manifest.training[key] for key in ("frozen_parameters", "error", "int8")}
        print(json.dumps({"encoder": name, **figures, "ms": Predictor(path).latency_s * 1000}), flush=True)


if __name__ == "__main__":
    main()
