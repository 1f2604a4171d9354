"""What a real-time robot does by default at the start of an episode, with a wrong state, and after a stop."""

import math

import numpy as np
import pytest

from baton_client import Limits, Robot, RobotStop
from baton_client.state_checks import describe_unit_error, find_position_indices
from tests.client.mock import chunk
from tests.samples import PROMPT, observation, spec

# Joint positions in degrees, with nothing declared. At 30 Hz a step is at most a sixth of a range.
JOINT_RANGES = {
    "action_type": None,
    "action_low": [-60, -100, 20, -30],
    "action_high": [60, 20, 80, 90],
    "state_low": [-58, -99, 22, -30],
    "state_high": [59, 18, 80, 85],
}
REST_POSE = [0, -90, 70, 10]


def get_first_action(server, state=REST_POSE, **options):
    with Robot(server.url, timeout_s=10, **options) as robot, robot.episode(PROMPT):
        return robot.act(observation(state=state)).tolist()


def test_first_action_starts_from_the_measured_position(server):
    server.policy |= JOINT_RANGES
    server.usual = [60, 20, 20, 90]
    assert get_first_action(server) == pytest.approx([20, -70, 60, 30])


@pytest.mark.parametrize(
    "changes",
    [
        {"state_low": [0] * 4, "state_high": [1] * 4},
        {"state_low": None, "state_high": None},
        {"state_dim": 5, "state_low": [*JOINT_RANGES["state_low"], 0], "state_high": [*JOINT_RANGES["state_high"], 1]},
        {"action_low": [-1] * 4, "action_high": [1] * 4, "state_low": [-1] * 4, "state_high": [1] * 4},
        {"action_type": "velocity"},
        {"joint_names": list("abcd"), "state_names": list("wxyz")},
    ],
)
def test_position_is_not_derived_where_it_is_ambiguous(changes):
    assert find_position_indices(spec(**JOINT_RANGES | changes)) is None


def test_unknown_start_position_names_the_setting(server):
    server.policy["action_type"] = None
    with pytest.raises(RobotStop, match="--action-type"):
        get_first_action(server)
    assert not server.calls


def test_lifted_step_limit_needs_no_start_position(server):
    server.policy["action_type"] = None
    assert get_first_action(server, limits=Limits(step=math.inf)) == [0.5] * 4


def test_sent_provides_the_start_position(server):
    server.policy["action_type"] = "absolute"
    with Robot(server.url, timeout_s=10, limits=Limits(step=1)) as robot, robot.episode(PROMPT):
        robot.sent([5, 5, -5, 0])
        assert robot.act(observation()).tolist() == [4, 4, -4, 0.5]


@pytest.fixture
def turning_joints(server):
    """Four joints between 0° and 360°. At 30 Hz a step is at most 60°."""
    server.policy |= {"action_type": "absolute", "joint_names": list("abcd"), "state_names": list("abcd")}
    server.policy |= {"action_low": [0] * 4, "action_high": [360] * 4}
    server.usual = [1, 100, 359, 260]
    return server


def test_wrapping_joint_moves_the_shorter_way(turning_joints):
    actions = get_first_action(turning_joints, [359, 350, 1, 10], limits=Limits(period=360))
    assert actions == pytest.approx([1, 50, 359, 310])


def test_joint_declared_not_to_wrap_moves_through_its_range(turning_joints):
    actions = get_first_action(turning_joints, [359, 350, 1, 10], limits=Limits(period=math.inf))
    assert actions == pytest.approx([299, 290, 61, 70])


def test_undeclared_wrap_stops_the_robot(turning_joints):
    with pytest.raises(RobotStop, match=r"limits\.period: joint c goes from 1 to 359"):
        get_first_action(turning_joints, [359, 100, 1, 260], limits=Limits(period={"a": 360}))


@pytest.mark.parametrize(
    ("state", "expected"),
    [(np.degrees(REST_POSE), r"state\.1 is -5157.*check units"), (np.radians(REST_POSE), r"state\.2 is 1\.2.*radians")],
)
def test_wrong_units_stop_a_real_time_robot(server, state, expected):
    server.policy |= JOINT_RANGES
    with pytest.raises(RobotStop, match=expected):
        get_first_action(server, state)


def test_joint_that_never_moved_has_a_margin_in_the_units_of_the_others():
    policy = spec(state_low=[-60, -100, 20, 90], state_high=[60, 20, 80, 90])
    assert not describe_unit_error(np.array([0, -90, 70, 85]), policy)
    assert describe_unit_error(np.array([0, -90, 70, 0]), policy)


def test_states_within_the_training_range_are_never_a_unit_error():
    rng = np.random.default_rng(0)
    for _ in range(500):
        low, high = np.sort(rng.normal(0, 10 ** rng.uniform(-2, 2.5), (2, 4)), axis=0)
        state = np.clip(rng.choice([0, 1]) * rng.uniform(low, high), low, high)  # half are the pose nearest to zero
        assert not describe_unit_error(state, spec(state_low=low.tolist(), state_high=high.tolist()))


@pytest.mark.parametrize("stepped", [True, False])
def test_permanent_stop_lasts_until_the_episode_ends(server, stepped):
    server.script = [lambda call: [chunk(call, np.nan)]]
    with Robot(server.url, stepped=stepped, timeout_s=10) as robot:
        with robot.episode(PROMPT):
            for number in range(3):
                with pytest.raises(RobotStop, match="finite"):
                    robot.act(observation(number))
        assert len(server.calls) == 1
        with robot.episode(PROMPT):
            assert robot.act(observation(3))[0] == 0.5
