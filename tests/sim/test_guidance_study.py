"""The decision rule of the guidance study, and the training loop of its scale models."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from baton_sim.recipe import training

LOADTESTS = Path(__file__).parents[2] / "loadtests"


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(LOADTESTS)
    return importlib.import_module("guidance_study")


def make_comparison(success_gain, atv_change, half_width=0.02):
    values = {"success_gain": success_gain, "atv_change": atv_change}
    return {name: {"value": x, "low": x - half_width, "high": x + half_width} for name, x in values.items()}


def test_candidate_has_lowest_atv_within_success_margin(study):
    comparisons = {0.5: make_comparison(0.02, -0.1), 1: make_comparison(-0.02, -0.2), 2: make_comparison(-0.04, -0.3)}
    assert study.choose_candidate(comparisons) == 1


def test_candidate_is_zero_when_atv_rises(study):
    assert study.choose_candidate({0.5: make_comparison(0.1, 0.01)}) == 0


@pytest.mark.parametrize(("identity_success_gain", "expected"), [(0, "identity"), (-0.1, "diagonal")])
def test_variant_is_chosen_from_candidates_only(study, identity_success_gain, expected):
    comparisons = {
        "diagonal": [{1: make_comparison(0, -0.1)}],
        "identity": [{1: make_comparison(identity_success_gain, -0.2)}],
    }
    assert study.choose_variant(comparisons) == expected


@pytest.mark.parametrize(
    ("success_gain", "atv_change", "expected"), [(0, -0.1, True), (-0.02, -0.1, False), (0, -0.01, False)]
)
def test_confirmation_uses_interval_bounds(study, success_gain, atv_change, expected):
    assert study.is_confirmed(make_comparison(success_gain, atv_change)) is expected


def test_interrupted_training_resumes_to_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_CHECKPOINT_INTERVAL", 10)

    def train_weight(progress_file, max_step_count):
        torch.manual_seed(0)
        module, step_budget = torch.nn.Linear(1, 1), iter(range(max_step_count))

        def compute_losses(rows):
            next(step_budget)
            return {"square": (module(rows[:, None].float()) - 1).square().mean()}

        training.train_module(module, compute_losses, 8, 40, progress_file)
        return module.weight

    with pytest.raises(StopIteration):
        train_weight(tmp_path / "interrupted.pt", 25)
    assert torch.equal(train_weight(tmp_path / "interrupted.pt", 20), train_weight(tmp_path / "complete.pt", 40))


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_study_runs_on_the_models_that_the_recipe_builds(tmp_path):
    subprocess.check_call([sys.executable, "-m", "baton_sim.recipe.scale_models", tmp_path, "--scale", "0.002"])
    counts = ["--tuning-episodes", "1", "--confirmation-episodes", "1"]
    output = subprocess.check_output([sys.executable, LOADTESTS / "guidance_study.py", tmp_path, *counts])
    *comparisons, decision = map(json.loads, output.splitlines())
    assert decision["default_guidance"].keys() == {"groot", "pi05", "pi0"}
    atv_changes = [line["atv_change"]["value"] for line in comparisons if line["phase"] == "tuning"]
    assert len(set(atv_changes)) == 24  # every model, variant and λ takes effect
