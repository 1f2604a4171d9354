"""The real planner, queue and allocator together, on a simulated clock."""

import pytest

from baton_client import Schedule
from baton_sim.capacity.replay import Kind, Trial
from baton_sim.capacity.search import most_held, search
from baton_sim.capacity.simulation import Engine, Simulation
from loadtests.queue_study import ENGINES, FLEETS, EarliestDeadline, Fifo

ENGINE = Engine(ENGINES["pi05"])  # about 100 calls a second


@pytest.mark.parametrize("limit", [0, 1, 7, 300, 5000])
@pytest.mark.parametrize("guess", [1, 100])
def test_the_search_finds_the_limit_from_either_side(limit, guess):
    def run(count):
        return Trial(robots=count, starved=0, worst_starved=0, in_time=float(count <= limit), calls_per_s=0)

    assert 0.96 * min(limit, 1000) <= most_held(search(run, guess, 1000)) <= min(limit, 1000)


def test_a_fleet_holds_within_the_engines_rate_and_not_beyond():
    kinds = [Kind(predictor=False)]  # 3.75 calls a second each
    light, heavy = (Simulation(ENGINE, kinds, count, 10, admits=False).run() for count in (15, 35))
    assert (light.holds, light.starved, heavy.holds) == (True, 0, False)
    assert light.calls_per_s == pytest.approx(15 * 3.75, rel=0.03)
    assert Simulation(ENGINE, kinds, 35, 1).run().refused_robots > 0


def test_a_mixed_fleet_that_defeats_the_other_queues_holds():
    def holds(**options):
        return Simulation(ENGINE, FLEETS["bursts"], 65, 10, admits=False, **options).run().holds

    assert (holds(make_queue=Fifo), holds(make_queue=EarliestDeadline), holds()) == (False, False, True)


def test_at_twice_the_capacity_nobody_starves_and_the_top_priority_keeps_its_calls():
    elastic = {"local_fraction": 0.5, "max_local_fraction": 0.9}
    kinds = [Kind(weight=9, schedule=Schedule(**elastic)), Kind(schedule=Schedule(**elastic, priority=100))]
    simulation = Simulation(ENGINE, kinds, 110, 20)
    trial = simulation.run()
    assert (trial.refused_robots, trial.worst_starved) == (0, 0)
    top = Trial.of(11, [robot for robot in simulation.robots.values() if robot.kind is kinds[1]], 20)
    assert top.holds
    assert top.calls_per_s == pytest.approx(11 * 3.75 * 0.5, rel=0.03)
    assert sum(changed for now, changed in simulation.changes if now > 8) < 110 / 3


@pytest.mark.parametrize("count", [115, 140])
def test_an_overload_with_no_elastic_room_does_not_feed_itself(count):
    kinds = [
        Kind(weight=9, schedule=Schedule(local_fraction=0.75)),
        Kind(schedule=Schedule(local_fraction=0.75, priority=100)),
    ]
    simulation = Simulation(ENGINE, kinds, count, 15, admits=False)
    trial = simulation.run()
    assert trial.calls_per_s < 1.15 * count * kinds[0].calls_per_s
    assert trial.in_time * trial.calls_per_s > 90
    assert trial.starved < 0.001
    assert Trial.of(0, [robot for robot in simulation.robots.values() if robot.kind is kinds[1]], 15).in_time > 0.95


@pytest.mark.parametrize("declared", [None, 0.5])
def test_greedy_robots_cost_the_others_nothing(declared):
    """Four of them want 200 calls a second, each within 40 ms."""
    honest = Kind(weight=15, schedule=Schedule(local_fraction=0.75))
    greedy = Kind(control_hz=100, steps=2, horizon=6, predictor=False)
    simulation = Simulation(ENGINE, [honest, greedy], 64, 10, admits=False)
    for seat, robot in simulation.robots.items():
        seat.decisions_per_s = declared if robot.kind is greedy else seat.decisions_per_s
    simulation.run()
    assert Trial.of(60, [robot for robot in simulation.robots.values() if robot.kind is honest], 10).holds
