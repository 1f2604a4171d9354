"""Rebuilds the demo policy and its predictor: `python -m baton_sim.recipe WORK_DIR`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from baton_service.demo import POLICY, PREDICTOR, RECORDING
from baton_service.settings import PolicySettings
from baton_sim.recipe.rollouts import record_decisions
from baton_sim.recipe.stages import FIRST_ROLLOUT_SEED, Stages


def rebuild(
    work: Annotated[Path, typer.Argument(help="Keeps each finished stage, so that a second run goes on from there.")],
    out: Annotated[
        Path, typer.Option(help="Gets the policy and the predictor.", show_default="the bundled ones")
    ] = POLICY.parent,
    scale: Annotated[float, typer.Option(min=0.001, max=10, help="Scales every episode and step count.")] = 1.0,
) -> None:
    stages = Stages(work, scale)
    policy = stages.policy(10_000)
    predictor = stages.predictor(policy, "demo", horizon=8)
    shutil.copytree(policy, out / POLICY.name, dirs_exist_ok=True, copy_function=shutil.copyfile)
    shutil.copyfile(predictor, out / PREDICTOR.name)
    record_decisions(PolicySettings(checkpoint=str(policy)), predictor, FIRST_ROLLOUT_SEED - 2, out / RECORDING.name)


if __name__ == "__main__":
    typer.run(rebuild)
