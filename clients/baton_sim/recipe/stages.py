"""The recipe's stages. Each keeps its output in the work folder, so that a second run goes on from there."""

import functools
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save_file

from baton_service.settings import PolicySettings
from baton_sim.recipe.demonstrations import load_demonstrations, record_demonstrations
from baton_sim.recipe.encoder import Encoder, train_encoder
from baton_sim.recipe.policy import train_policy
from baton_sim.recipe.rollouts import load_rollouts, record_rollouts
from baton_sim.recipe.scale_models.groot import train_groot
from baton_sim.recipe.scale_models.pi import train_pi
from baton_sim.suites import SUITES
from baton_sim.world import TASKS
from baton_ulap import Recipe, Sizes, Variant, build_bundle

_PREDICTOR_SIZES = Sizes(width=96, layers=2, heads=4, feedforward=256, motion_width=256, summary=64)
FIRST_ROLLOUT_SEED = 10_000  # after the demonstrations' seeds, and below the demo's


@dataclass(frozen=True)
class Stages:
    work: Path
    scale: float = 1
    """Of every episode and step count."""
    jerky: bool = False
    """Whether the demonstrations are."""
    demonstration_count: int = 300
    """Episodes for each task."""

    def policy(self, steps: int, start: Path | None = None) -> Path:
        progress, steps = self.work / "policy-progress.pt", self._scaled(steps)
        return self._once("policy", lambda path: train_policy(self._demonstrations(), path, progress, steps, start))

    def train_scale_model(self, family: str, vision_steps: int, steps: int) -> Path:
        """`family` is "groot", "pi05" or "pi0"."""
        train = train_groot if family == "groot" else functools.partial(train_pi, family)
        counts = (self._scaled(vision_steps), self._scaled(steps))
        return self._once(family, lambda path: train(self._demonstrations(), path, *counts))

    def predictor(self, policy: Path, suite: str, horizon: int | None = None) -> Path:
        """Trained on the policy's successful episodes of that suite."""

        def train(path: Path) -> None:
            encoder, (spec, trajectories) = self._encoder(), load_rollouts(self.rollouts(policy, suite))
            recipe, variant = Recipe(epochs=self._scaled(40), learning_rate=1.5e-3), Variant(horizon=horizon)
            build_bundle(trajectories, spec, encoder, _PREDICTOR_SIZES, recipe, variant, int8_error=0).save(path)

        return self._once(f"{suite}.ulap", train)

    def rollouts(self, policy: Path, suite: str) -> Path:
        seeds = range(FIRST_ROLLOUT_SEED, FIRST_ROLLOUT_SEED + self._scaled(200) * len(SUITES[suite]))
        settings = PolicySettings(checkpoint=str(policy))
        return self._once(f"{suite}-rollouts", lambda folder: record_rollouts(settings, seeds, folder, suite))

    def _encoder(self) -> Encoder:
        def train(path: Path) -> None:
            save_file(train_encoder(self._demonstrations(), self._scaled(5000)).state_dict(), path)

        weights, encoder = load_file(self._once("encoder.safetensors", train)), Encoder()
        encoder.load_state_dict(weights)
        return encoder

    def _demonstrations(self) -> dict[str, np.ndarray]:
        seeds = range(self._scaled(self.demonstration_count))
        for task in TASKS:
            self._once(
                f"demonstrations/{task}.npz",
                lambda path, task=task: record_demonstrations(task, seeds, path, jerky=self.jerky),
            )
        return load_demonstrations(self.work / "demonstrations")

    def _scaled(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def _once(self, name: str, make: Callable[..., object]) -> Path:
        """Makes the output under another name, so that an interrupted stage is never taken for a finished one."""
        if not (path := self.work.resolve() / name).exists():
            print(f"Making {name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f"partial-{path.name}")
            shutil.rmtree(partial, ignore_errors=True)
            make(partial)
            partial.rename(path)
        return path
