import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton_client import Refusal, Schedule
from baton_client.messages import Urgency
from baton_fleet.floor import Floor
from baton_fleet.latency import LatencyTable
from baton_fleet.queue import PATIENCE_S, Call, DeadlineQueue

SECONDS = {size: 0.01 + 0.01 * size for size in (1, 2, 3, 4, 6, 8, 12, 16)}


def make_queue(largest=16):
    return DeadlineQueue(LatencyTable({size: s for size, s in SECONDS.items() if size <= largest}))


def drain(queue, now):
    batches = []
    while queue:
        batch, refused = queue.take(now)
        assert not refused
        batches.append([call.robot for call in batch])
        now = queue.free_at
    return batches


@given(st.integers(0, 10**6), st.sampled_from([20, 80, 300]))
def test_each_call_leaves_once_none_is_answered_after_its_deadline_and_none_waits_for_ever(seed, per_s):
    rng, queue, now, fates, calls = random.Random(seed), make_queue(), 0.0, {}, []

    def settle(outcomes):
        for call, fate in outcomes:
            assert call not in fates
            fates[call] = fate

    def run_until(end):
        while queue and (start := max(now, queue.free_at)) < end:
            batch, refused = queue.take(start)
            settle([*refused, *((call, queue.free_at) for call in batch)])

    for _ in range(200):
        slack_s = rng.choice([None, 0.005, 0.05, 0.1, 0.3])
        expires = now + rng.choice([slack_s or math.inf, 1, math.inf])
        calls.append(Call(rng.randrange(40), now, slack_s, expires, rng.randrange(3), covered=rng.random() < 0.3))
        settle(queue.push(calls[-1], now))
        run_until(later := now + rng.expovariate(per_s))
        now = later
    run_until(math.inf)
    assert fates.keys() == set(calls)
    for call, fate in fates.items():
        if isinstance(fate, str):
            assert fate == "superseded" or call.covered or call.expires < math.inf
        else:
            assert fate <= min(call.expires + 1e-9, call.waiting_since + PATIENCE_S + 41 * SECONDS[1])


def test_the_earliest_deadline_goes_first_in_a_batch_that_is_short_enough_for_it():
    queue = make_queue()
    for robot in range(12):
        queue.push(Call(robot, 0), 0)
    queue.push(Call("urgent", 0, 0.045), 0)
    first, *_ = drain(queue, 0)
    assert first[0] == "urgent"
    assert queue.table(len(first)) <= 0.045


def test_what_cannot_make_it_is_refused_as_it_arrives():
    queue = make_queue()
    queue.push(Call("long", 0), 0)
    queue.take(0)
    hopeless, possible = (Call(seconds, 0, seconds, seconds) for seconds in (0.035, 0.045))
    assert queue.push(hopeless, 0) == [(hopeless, "late")]
    assert queue.push(possible, 0) == []


def test_a_newer_call_replaces_the_older_even_if_that_is_decoded_later():
    queue = make_queue()
    older, newer, slow = Call("arm", 0.1), Call("arm", 0.2), Call("arm", 0.15)
    assert [queue.push(call, 0.2) for call in (older, newer, slow)] == [
        [],
        [(older, "superseded")],
        [(slow, "superseded")],
    ]
    assert queue.take(0.2)[0] == [newer]


def test_the_table_follows_the_engine_at_sizes_it_has_not_run_and_shrugs_off_one_stall():
    table = LatencyTable(SECONDS)
    table.observe(4, 30)
    assert table(4) < 1.2 * SECONDS[4]
    for _ in range(100):
        table.observe(5, 2 * SECONDS[6])
    assert table(5) == pytest.approx(2 * SECONDS[6], rel=0.01)
    assert table(16) > 1.4 * SECONDS[16]


@pytest.mark.parametrize("seed", range(3))
def test_a_long_light_load_with_noisy_times_leaves_the_large_sizes_as_they_were(seed):
    table, rng = LatencyTable(SECONDS), random.Random(seed)
    for size in rng.choices([1, 2, 3], [20, 4, 1], k=30_000):
        table.observe(size, SECONDS[size] * rng.uniform(0.6, 1.4))
    assert table(16) / table(1) == pytest.approx(SECONDS[16] / SECONDS[1], rel=0.25)


def offer(floor, robot, now=0, schedule=None, **urgency):
    seat = floor.sit(robot, schedule or Schedule(), now)
    return [(call.robot, code) for call, code in floor.queue.push(floor.call(seat, Urgency(**urgency), now), now)]


COVERED = {"due_ms": 300, "deadline_ms": 300, "covered": True}


def test_starts_and_robots_without_a_predictor_go_before_calls_that_can_be_covered():
    floor = Floor(make_queue(1))
    offer(floor, "familiar", **COVERED, risk=0)
    offer(floor, "risky", **COVERED, risk=1)
    offer(floor, "favoured", schedule=Schedule(priority=50), **COVERED, risk=0)
    offer(floor, "starting", deadline_ms=1000)
    offer(floor, "uncovered", due_ms=400, deadline_ms=1000)
    assert drain(floor.queue, 0) == [["uncovered"], ["starting"], ["favoured"], ["risky"], ["familiar"]]


def test_when_not_all_fit_the_least_important_covered_call_gives_way_at_once():
    floor, tight = Floor(make_queue(1)), {"due_ms": 45, "deadline_ms": 45}
    assert offer(floor, "low", schedule=Schedule(priority=-1), **tight, covered=True) == []
    assert offer(floor, "usual", **tight, covered=True) == []
    assert offer(floor, "uncovered", **tight) == [("low", "overloaded")]
    assert offer(floor, "lower", schedule=Schedule(priority=-2), **tight, covered=True) == [("lower", "late")]


def test_beyond_its_fair_share_a_robots_deadline_and_risk_count_for_nothing():
    floor = Floor(make_queue(1))
    for _ in range(5):
        offer(floor, "greedy", due_ms=25, risk=1)
    offer(floor, "honest", **COVERED)
    assert drain(floor.queue, 0) == [["honest"], ["greedy"]]


def test_a_robot_that_cannot_fit_even_at_its_ceiling_is_refused_and_one_that_leaves_makes_room():
    floor = Floor(make_queue(1))  # 50 calls a second
    seats = [floor.sit(robot, Schedule(), 0, 12) for robot in range(4)]
    with pytest.raises(Refusal, match="needs at least 12 calls a second, but others hold 48 of the replica's 50"):
        floor.sit("fifth", Schedule(), 0, 12)
    floor.leave(floor.sit("elastic", Schedule(max_local_fraction=0.9), 0, 12))
    floor.leave(floor.sit(0, Schedule(), 0, 12))  # its second socket
    floor.leave(seats[1])
    assert floor.sit("fifth", Schedule(), 0, 12).holders == 1
