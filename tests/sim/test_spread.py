"""A live fleet in several processes, against the real service."""

import pytest

from baton_client import Refusal
from baton_sim.capacity.live import LiveFleet
from baton_sim.capacity.replay import Kind
from baton_sim.capacity.scenes import Scenes
from baton_sim.capacity.spread import spread_trial


def run(service, keys):
    policy, kinds = service.policy(), [Kind(control_hz=10, steps=4), Kind(control_hz=5, steps=4)]
    fleet = LiveFleet(service.settings.url, keys, kinds, Scenes.load(policy, None))
    return spread_trial(fleet, policy.executed_steps, 2, processes=2)


def test_every_robot_runs_once_and_as_its_kind(service, enrol):
    trial = run(service, [enrol()[1] for _ in range(5)])
    assert (trial.robots, trial.refused_robots) == (5, 0)
    assert trial.calls_per_s == pytest.approx(3 * 2.5 + 2 * 1.25, abs=2)


def test_a_refusal_in_one_process_ends_them_all_and_is_raised_whole(service, enrol):
    with pytest.raises(Refusal) as refused:
        run(service, [enrol()[1], "no-such-key"])
    assert refused.value.code == "unauthorized"
