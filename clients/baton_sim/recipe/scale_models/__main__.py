"""Trains the scale models for loadtests/guidance_study.py: `python -m baton_sim.recipe.scale_models WORK_DIRECTORY`."""

from pathlib import Path
from typing import Annotated

import typer

from baton_sim.recipe.stages import Stages


def train_scale_models(
    work_directory: Annotated[Path, typer.Argument(help="Receives groot/, pi05/ and pi0/. A second run resumes.")],
    scale: Annotated[float, typer.Option(min=0.001, max=10, help="Scales every episode and step count.")] = 1.0,
) -> None:
    stages = Stages(work_directory, scale, demonstration_count=75)
    for family in ("groot", "pi05", "pi0"):
        stages.train_scale_model(family, vision_steps=2000, steps=2000)


if __name__ == "__main__":
    typer.run(train_scale_models)
