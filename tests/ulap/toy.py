"""A toy robot, and episodes whose actions each need a different input to be predicted."""

import numpy as np
import torch

from baton_ulap import Sizes, Trajectory
from tests.samples import spec

STEPS, TICKS = 4, 14
SMALL = Sizes(width=32, layers=1, heads=2, feedforward=64, motion_width=32, summary=16)
POLICY = spec(cameras={"eye": (8, 8)}, state_dim=2, action_dim=2, horizon=8, executed_steps=STEPS)


class Patches(torch.nn.Module):
    def forward(self, images):
        return torch.nn.functional.avg_pool2d(images, 4).flatten(2).transpose(1, 2)


def grey(brightness, side=8):
    return np.broadcast_to((brightness * 255).astype(np.uint8)[:, None, None, None], (len(brightness), side, side, 3))


def episode(rng, prompt):
    """One joint follows the frame's brightness, the task's way; the other keeps climbing, so it needs the history."""
    brightness = np.full(TICKS, rng.uniform())
    start = rng.uniform(90, 110)
    sign = 1 if prompt == "up" else -1
    actions = np.stack([sign * brightness * 50, start + np.arange(TICKS)], 1).astype(np.float32)
    states = rng.normal(0, 1, (TICKS, 2)).astype(np.float32)
    return Trajectory(prompt, actions, range(TICKS), {"eye": grey(brightness)}, states)


def at(trajectory, tick):
    seen = {"images": {"eye": trajectory.images["eye"][tick]}, "state": trajectory.states[tick]}
    return seen, trajectory.actions[tick - STEPS : tick], trajectory.prompt
