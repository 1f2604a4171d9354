"""Builds what docs/evaluation.md needs besides the bundled models: `python -m baton_sim.recipe.studies WORK_DIR`."""

from pathlib import Path

import typer

from baton_service.demo import POLICY
from baton_sim.recipe.stages import Stages


def build(work: Path) -> None:
    """Makes middle.ulap, moving.ulap and a jerky policy in WORK. Run again, it goes on where it stopped."""
    stages = Stages(work, jerky=True)
    stages.predictor(POLICY, "middle")
    Stages(work, scale=0.6, jerky=True).predictor(POLICY, "moving")
    stages.policy(2000, start=POLICY)


if __name__ == "__main__":
    typer.run(build)
