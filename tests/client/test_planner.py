"""The planner on a simulated clock. An action holds its chunk's number, and the tick that it is meant for."""

import itertools
import random
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton_client import Refusal, Schedule
from baton_client.planner import Pacing, Planner
from baton_client.timing import Timing
from tests.samples import spec

HZ, STEPS, HORIZON = 50, 8, 16


@dataclass
class Run:
    remote_s: object = lambda now: 0.025
    """Gives a latency, a Refusal, or None for a reply that never comes."""
    local_s: float = 0.03
    schedule: Schedule = field(default_factory=Schedule)
    predicts: bool = True
    seed: int = 0
    horizon: int = HORIZON
    local_horizon: int = HORIZON
    risk: object = lambda: 0.0
    pacing: Pacing = field(default_factory=lambda: Pacing(control_hz=HZ))

    def __post_init__(self):
        self.planner = Planner(
            spec(horizon=self.horizon), self.pacing, Timing(1 / HZ, random.Random(self.seed)), self.predicts
        )
        self.asks, self.coming, self.executed, self.starved, self.now = [], [], [], 0, 0.0

    def ticks(self, count, online=True):
        for _ in range(count):
            self.now += 1 / HZ
            for due, number, refusal in [answer for answer in self.coming if answer[0] <= self.now]:
                self.coming.remove((due, number, refusal))
                self._deliver(number, refusal)
            if ask := self.planner.ask(self.now, self.schedule, online=online):
                fate = self.remote_s(self.now) if ask.source == "remote" else self.local_s
                if fate is not None:
                    refusal = fate if isinstance(fate, Refusal) else None
                    self.coming.append((self.now + (0.005 if refusal else fate), len(self.asks), refusal))
                self.asks.append(ask)
            if (action := self.planner.take(self.now)) is None:
                self.starved += bool(self.executed)
            else:
                self.planner.history.append(action)
                self.executed.append((self.asks[int(action[0])], int(action[1]), self.now))
        return self

    def _deliver(self, number, refusal):
        ask = self.asks[number]
        if refusal:
            return self.planner.refuse(ask, refusal, self.now)
        length = self.horizon if ask.source == "remote" else self.local_horizon
        actions = np.array([[number, ask.tick + step, 0, 0] for step in range(length)], np.float32)
        return self.planner.receive(ask, actions, self.risk() if ask.source == "local" else None, self.now)

    @property
    def sources(self):
        return "".join("c" if decision.covers else decision.source[0] for decision in self.planner.decisions)


@given(st.integers(0, 10**6), st.sampled_from(["fixed", "risk"]), st.sampled_from([0, 0.5, 0.8, 1]), st.integers(0, 4))
def test_whatever_the_network_does_actions_are_aligned_fresh_and_covered_within_the_bound(seed, mode, share, bound):
    rng = random.Random(seed)
    fates = [None, Refusal("overloaded", ""), Refusal("over_budget", "", 5000), 0.9, 1.5, 0.3, 0.15, *[0.03] * 5]
    run = Run(
        remote_s=lambda now: rng.choice(fates),
        local_s=rng.choice([0.005, 0.03, 0.2]),
        schedule=Schedule(mode=mode, local_fraction=share),
        horizon=rng.choice([8, 16, 50]),
        local_horizon=rng.choice([8, 16]),
        risk=rng.random,
        pacing=Pacing(max_covered=bound, control_hz=HZ),
    )
    for _ in range(8):
        run.ticks(rng.randrange(100))
        run.now += rng.choice([0, 0, 0.3, 2])  # the caller stalls
    for tick, (ask, meant_for, now) in enumerate(run.executed):
        assert meant_for == tick
        assert now - (ask.at + (tick - ask.tick) / HZ) <= 1
    assert run.sources[:1] in ("r", "")
    assert all(part.count("c") <= bound and "cl" not in part for part in run.sources.split("r"))


@pytest.mark.parametrize("share", [0, 0.75])
@pytest.mark.parametrize(("horizon", "local_horizon"), [(16, 16), (8, 16), (16, 8)])
def test_under_jitter_no_tick_starves_and_no_call_needs_cover(share, horizon, local_horizon):
    rng, schedule = random.Random(0), Schedule(local_fraction=share)
    run = Run(lambda now: rng.uniform(0.005, 0.045), schedule=schedule, horizon=horizon, local_horizon=local_horizon)
    run.ticks(2000)
    assert run.starved == 0
    assert run.sources.count("r") == pytest.approx(len(run.sources) * (1 - share), abs=2)
    assert "c" not in run.sources
    if horizon == local_horizon:  # with steps to spare, asking ahead costs no extra decision
        assert {after.tick - before.tick for before, after in itertools.pairwise(run.asks)} == {STEPS}


def test_a_call_carries_the_actions_that_will_be_executed_while_it_is_away():
    run = Run(lambda now: 0.055).ticks(100)
    assert run.asks[0].committed is None
    for ask in run.asks[1:-1]:
        executed = [[run.asks.index(source), tick] for source, tick, _ in run.executed[ask.tick : ask.tick + 3]]
        assert ask.committed[:, :2].tolist() == executed
        assert run.executed[ask.tick + 3][0] is ask
    assert all(ask.committed is None for ask in Run(pacing=Pacing(continuity=False)).ticks(100).asks)


def test_a_lost_reply_is_covered_without_a_gap_until_the_bound_and_then_only_a_call_restarts():
    run = Run(lambda now: None if 0.1 < now < 4 else 0.025).ticks(40)
    assert (run.sources[:2], run.starved) == ("rc", 0)
    run.ticks(150)
    assert run.sources == "rccc"
    assert run.starved > 50
    assert run.planner.trouble.code == "late"
    assert run.ticks(100).sources.startswith("rcccrr")


@pytest.mark.parametrize("seed", range(5))
def test_a_whole_gap_follows_a_call_that_ends_a_cover(seed):
    refusal, schedule = Refusal("overloaded", ""), Schedule(local_fraction=0.75)
    run = Run(lambda now: refusal if 2 < now < 2.7 else 0.025, schedule=schedule, seed=seed).ticks(300)
    assert "c" in run.sources
    assert run.sources.rpartition("c")[2].startswith("rlllrlllr")


def test_without_a_predictor_the_rest_of_the_chunk_is_executed_and_no_more():
    run = Run(lambda now: None if now > 0.1 else 0.025, predicts=False).ticks(100)
    assert len(run.executed) == HORIZON


def test_a_robot_that_would_never_call_again_still_stops_without_the_service():
    run = Run(lambda now: None if now > 0.1 else 0.025, schedule=Schedule(local_fraction=1)).ticks(50)
    assert set(run.sources[1:]) == {"l"}
    assert run.ticks(300, online=False).sources.endswith("lccc")
    assert run.starved > 200


def test_refused_calls_are_not_repeated_at_every_tick():
    run = Run(lambda now: Refusal("over_budget", "", 500), predicts=False).ticks(HZ * 2)
    assert len(run.asks) == 4


def test_actions_expire_when_the_caller_stalls():
    run = Run().ticks(12)
    run.now += 1.1
    assert run.planner.take(run.now) is None
    assert "expired" in run.planner.trouble.detail


@pytest.mark.parametrize("local_horizon", [8, 16])
def test_a_risky_scene_brings_a_call_forward_without_a_gap_or_a_cover(local_horizon):
    run = Run(schedule=Schedule(mode="risk", local_fraction=0.8), risk=lambda: 0.9, local_horizon=local_horizon)
    assert run.ticks(100).sources.startswith("rllrllllr")
    assert (run.starved, run.planner.decisions[3].risk) == (0, 0.9)


def test_robots_whose_fraction_is_raised_together_do_not_call_together_or_later_than_the_new_gap():
    runs = [Run(schedule=Schedule(local_fraction=0.5), seed=seed).ticks(4) for seed in range(40)]
    for run in runs:
        run.schedule = Schedule(local_fraction=0.9)
    gaps = [run.ticks(12 * STEPS).sources.index("r", 1) for run in runs]
    assert (min(gaps), max(gaps)) == (1, 10)
    assert max(map(gaps.count, gaps)) <= 8
