"""A dataset in other units or conventions than the policy's is rejected, unless it is converted."""

import numpy as np
import pytest

from baton_ulap import TrainingError
from baton_ulap.episode import Episode
from baton_ulap.units import Dimension, Rescale, check_agreement, check_ranges, rescale_episode
from tests.ulap.toy import POLICY

TICK_COUNT = 200
RAMP = np.linspace(0, 1, TICK_COUNT)
BINARY_GRIPPER = (RAMP < 0.6) * 1.0
RARELY_CLOSED_GRIPPER = (RAMP < 0.98) * 1.0


def make_episode(actions=RAMP, states=RAMP):
    """Column 0 always spans 0..1. The arguments are column 1."""
    actions, states = (np.float32(np.stack([RAMP, values], 1)) for values in (actions, states))
    return Episode(None, 30, {}, "up", states, actions, None)


def make_policy(feature, low, high):
    return POLICY.model_copy(
        update={"action_low": None, "state_low": None, f"{feature}_low": [0, low], f"{feature}_high": [1, high]}
    )


@pytest.mark.parametrize("feature", ["action", "state"])
@pytest.mark.parametrize(
    ("values", "low", "high"),
    [
        pytest.param(BINARY_GRIPPER, -1, 1, id="0..1 for -1..1"),
        pytest.param(2 * RARELY_CLOSED_GRIPPER - 1, 0, 1, id="-1..1 for 0..1"),
        pytest.param(BINARY_GRIPPER, 0, 100, id="fraction for percent"),
        pytest.param(100 * RAMP, 0, 1, id="percent for fraction"),
        pytest.param(np.radians(150 * RAMP - 70), -90, 90, id="radians for degrees"),
        pytest.param(150 * RAMP - 70, -1.6, 1.6, id="degrees for radians"),
        pytest.param(0.08 * RAMP, 0, 85, id="metres for millimetres"),
        pytest.param(360 * RAMP, -180, 180, id="0..360 for -180..180"),
        pytest.param(0.02 * RAMP - 0.01, 0.3, 0.7, id="deltas for positions"),
    ],
)
def test_range_in_other_unit_is_rejected(feature, values, low, high):
    with pytest.raises(TrainingError, match=rf"\n  {feature}\.1: expected about {low} to {high},.*\nConvert"):
        check_ranges([make_episode(values, values)], make_policy(feature, low, high))


@pytest.mark.parametrize(
    ("values", "low", "high"),
    [
        pytest.param(2 * BINARY_GRIPPER - 1, -1, 1, id="same gripper"),
        pytest.param(BINARY_GRIPPER, -0.9, 2.1, id="range from mean and std"),
        pytest.param(0.5 * RAMP + 0.3, -1, 1, id="part of the range"),
        pytest.param(40 + RAMP, -90, 90, id="idle joint"),
        pytest.param(np.ones(TICK_COUNT), -1, 1, id="gripper never opens"),
        pytest.param(np.where(RAMP > 0.98, 3, RAMP), 0, 1, id="outliers beyond quantiles"),
    ],
)
def test_range_in_same_unit_is_accepted(values, low, high):
    check_ranges([make_episode(values)], make_policy("action", low, high))


def test_state_that_was_constant_in_training_is_accepted():
    check_ranges([make_episode(states=0.01 * RAMP)], make_policy("state", 0, 0))


def test_mostly_narrow_dimensions_are_rejected():
    policy = POLICY.model_copy(update={"action_low": [-900, -900], "action_high": [9000, 9000]})
    with pytest.raises(TrainingError, match=r"action\.0: .*\n  action\.1: "):
        check_ranges([make_episode()], policy)


def test_exempt_dimension_is_accepted():
    check_ranges([make_episode(BINARY_GRIPPER)], make_policy("action", -1, 1), {Dimension("action", 1)})


def test_rescale_converts_libero_gripper_to_lerobot_convention():
    episode = rescale_episode(make_episode(BINARY_GRIPPER), {Dimension("action", 1): Rescale(-2, 1)})
    assert episode.actions[:, 1].tolist() == (-np.sign(2 * BINARY_GRIPPER - 1)).tolist()
    assert episode.actions[:, 0] == pytest.approx(RAMP)
    assert episode.states[:, 1] == pytest.approx(RAMP)


def make_infer(outputs, noise):
    rng = np.random.default_rng(0)
    return lambda _, tick: np.array([[RAMP[tick], outputs[tick]]]) + rng.normal(0, noise, (1, 2))


@pytest.mark.parametrize(
    ("outputs", "conversion"),
    [(1 - BINARY_GRIPPER, r"-1 \* recorded \+1"), (2 * BINARY_GRIPPER - 1, r"2 \* recorded -1")],
)
def test_action_that_the_policy_outputs_in_another_convention_is_rejected(outputs, conversion):
    with pytest.raises(TrainingError, match=rf"policy's\.\n  action\.1: .* got {conversion} "):
        check_agreement([make_episode(BINARY_GRIPPER)], POLICY, make_infer(outputs, noise=0.001))


@pytest.mark.parametrize("noise", [0, 0.2, 1, 10])
def test_inaccurate_policy_does_not_reject_matching_dataset(noise):
    check_agreement([make_episode(BINARY_GRIPPER)], POLICY, make_infer(BINARY_GRIPPER, noise))


def test_constant_action_that_the_policy_outputs_reversed_is_rejected():
    open_gripper = np.ones(TICK_COUNT)
    with pytest.raises(TrainingError, match=r"action\.1: .* got 1 \* recorded -2 "):
        check_agreement([make_episode(open_gripper)], make_policy("action", -1, 1), make_infer(-open_gripper, 0.01))
