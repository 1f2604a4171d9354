"""Normalization statistics: state values that were constant in training, and the ranges that robots are given."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch
from lerobot.configs import FeatureType, NormalizationMode, PolicyFeature
from lerobot.datasets.compute_stats import RunningQuantileStats
from lerobot.processor import NormalizerProcessorStep, TransitionKey
from numpy.testing import assert_allclose, assert_array_equal

from baton_service.demo import POLICY
from baton_service.policies.constant_state import ConstantStateStep
from baton_service.state_bounds import compute_state_bounds
from baton_service.value_ranges import estimate_range
from tests.checkpoints import edit_tensors, save_checkpoint, save_other
from tests.oracle import EXACT, Oracle, load, request

STATE = "observation.state"
MODES = [mode for mode in NormalizationMode if mode != NormalizationMode.IDENTITY]
RNG = np.random.default_rng(0)
VARYING = RNG.uniform(-1, 1, 2000)


def compute_statistics(*columns):
    running = RunningQuantileStats()
    running.update(np.stack(columns, 1).astype(np.float32))
    return running.get_statistics()


def make_normalizers(column, mode):
    """Return LeRobot's normalizer without and with the guard, for a state of VARYING and `column`."""
    normalizer = NormalizerProcessorStep(
        {STATE: PolicyFeature(FeatureType.STATE, (2,))},
        {FeatureType.STATE: mode},
        {STATE: compute_statistics(VARYING, column)},
    )
    guard = ConstantStateStep.from_normalizer(normalizer, 2)

    def normalize(steps, state):
        transition = {TransitionKey.OBSERVATION: {STATE: torch.tensor(state, dtype=torch.float32)}}
        for step in filter(None, steps):
            transition = step(transition)
        return transition[TransitionKey.OBSERVATION][STATE].numpy()

    return lambda state: normalize([normalizer], state), lambda state: normalize([guard, normalizer], state)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("value", [0.0, 0.3, -97.3])
def test_constant_value_is_normalized_as_in_training(mode, value):
    lerobot, guarded = make_normalizers(np.full(2000, value), mode)
    assert_array_equal(guarded([[3, value + 0.001], [3, value - 0.5]]), lerobot([[3, value], [3, value]]))


@pytest.mark.parametrize("mode", MODES)
def test_nearly_constant_value_is_clamped_to_its_training_range(mode):
    column = RNG.normal(0.5, 2e-5, 2000)
    lerobot, guarded = make_normalizers(column, mode)
    assert_array_equal(guarded([[0, 0.501], [0, column[0]]]), lerobot([[0, column.max()], [0, column[0]]]))


@pytest.mark.parametrize("mode", [NormalizationMode.QUANTILES, NormalizationMode.QUANTILE10])
def test_rarely_changing_value_keeps_its_changes_but_not_its_noise(mode):
    lerobot, guarded = make_normalizers(np.where(np.arange(2000) < 10, 0.0, 1.0), mode)
    assert_array_equal(guarded([[0, 0.999], [0, 1.001], [0, 0]]), lerobot([[0, 1], [0, 1], [0, 0]]))


@pytest.mark.parametrize("mode", MODES)
def test_gripper_in_metres_is_not_clamped(mode):
    lerobot, guarded = make_normalizers(RNG.uniform(0, 0.04, 2000), mode)
    assert_array_equal(guarded([[0, 0.05]]), lerobot([[0, 0.05]]))


def set_constant_state(stats):
    for name in stats:
        if name.startswith(STATE):
            stats[name][0] = 0 if name.endswith("std") else 0.25
    return stats


@pytest.mark.usefixtures("small_pi")
@pytest.mark.parametrize("kind", ["smolvla", "pi05", "act"])
def test_noise_in_a_constant_value_does_not_change_actions(tmp_path, kind):
    checkpoint = save_other(tmp_path, kind) if kind == "act" else save_checkpoint(tmp_path, kind)
    edit_tensors(tmp_path, "*pre*.safetensors", set_constant_state)
    engine = load(checkpoint)
    exact = request(engine.policy.spec, 0, ((48, 80),) * 2)
    exact.state[0] = 0.25
    noisy = dataclasses.replace(exact, state=exact.state + np.float32([0.001, 0, 0, 0, 0, 0]))
    oracle = Oracle(checkpoint)
    get_actions = oracle.infer if kind == "act" else oracle.actions
    assert np.abs(get_actions(noisy) - get_actions(exact)).max() > 1e-3
    assert_allclose(engine.infer([noisy])[0], get_actions(exact), **EXACT)


@pytest.mark.usefixtures("small_pi")
def test_relative_actions_use_the_measured_state(tmp_path):
    checkpoint = save_checkpoint(tmp_path, "pi0", use_relative_actions=True)
    edit_tensors(tmp_path, "*pre*.safetensors", set_constant_state)
    engine = load(checkpoint)
    exact = request(engine.policy.spec, 0)
    exact.state[0] = 0.25
    moved = dataclasses.replace(exact, state=exact.state + np.float32([0.1, 0, 0, 0, 0, 0]))
    assert_allclose(engine.infer([moved])[0], Oracle(checkpoint).actions(exact) + np.eye(5)[0] / 10, **EXACT)


@pytest.mark.parametrize("names", [("mean", "std"), ("q01", "q99"), ("q10", "q90")])
def test_estimated_range_holds_the_training_values(names):
    columns = [VARYING, RNG.normal(40, 9, 2000).clip(13, 67), (np.arange(2000) < 300) * 1.0]
    stats = compute_statistics(*columns)
    low, high = np.array(estimate_range({"action": {name: stats[name] for name in names}}, "action", 3))
    assert (low <= stats["min"]).all()
    assert (high >= stats["max"]).all()
    assert (high - low < 3.5 * (stats["max"] - stats["min"])).all()


@pytest.mark.parametrize(
    ("stats", "expected"),
    [
        ({"min": -1.0, "max": 2.0}, ([-1, -1], [2, 2])),
        ({"min": [[-1, 0]], "max": [[1, 2]]}, ([-1, 0], [1, 2])),
        ({"min": [[-1, 0], [-2, 1]], "max": [[1, 2], [0, 3]]}, ([-2, 0], [1, 3])),
        ({"min": [-np.inf, 0], "max": [1, 1], "mean": [0, 1], "std": [2, 0]}, ([-9, 1], [9, 1])),
        ({"min": [0, 0, 0], "max": [1, 1, 1]}, None),
    ],
    ids=["scalar", "leading axis", "per step", "non-finite", "another size"],
)
def test_range_from_each_statistics_shape(stats, expected):
    assert estimate_range({"action": stats}, "action", 2) == expected


def test_scalar_mean_and_std_give_ranges_and_keep_the_sizes(tmp_path):
    checkpoint = shutil.copytree(POLICY, tmp_path / "policy")
    scalars = {f"{key}.{name}": value for key in (STATE, "action") for name, value in (("mean", 1.0), ("std", 2.0))}
    for pattern in ("*pre*.safetensors", "*post*.safetensors"):
        edit_tensors(checkpoint, pattern, lambda _: {name: torch.tensor(value) for name, value in scalars.items()})
    spec = load(checkpoint).policy.spec
    assert (spec.state_low, spec.action_high) == ([-8] * 4, [10] * 4)


def test_gripper_in_small_units_beside_joints_in_degrees_is_not_constant():
    interval = np.array([[0, 20, 100, 0], [300, 200, 250, 0.35]], np.float64)
    assert compute_state_bounds(interval, interval) is None
