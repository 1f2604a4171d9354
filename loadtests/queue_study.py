"""The robots that each queue holds, in simulation, on mixed fleets and on the latency tables of an H100.

    python loadtests/queue_study.py

It prints one JSON line for each engine and fleet. Every queue has the default largest batch, 32.
"""

import argparse
import json
import statistics
from collections.abc import Callable

from baton_client import Schedule
from baton_fleet.latency import LatencyTable
from baton_fleet.queue import Call, DeadlineQueue, Refused
from baton_service.engine.shapes import batch_sizes
from baton_sim.capacity.measure import guess
from baton_sim.capacity.replay import Kind, Trial
from baton_sim.capacity.search import most_held, search
from baton_sim.capacity.simulation import Engine, Simulation


def _line(one_ms: float, size: int, size_ms: float) -> dict[int, float]:
    """Through two of the measured points in docs/performance.md."""
    return {count: (one_ms + (count - 1) * (size_ms - one_ms) / (size - 1)) / 1000 for count in batch_sizes(32)}


ENGINES = {"pi05": _line(20.4, 16, 152), "groot": _line(10.9, 64, 118)}
_ULAP = Schedule(local_fraction=0.75)
FLEETS = {
    "alike": [Kind(schedule=_ULAP)],
    "rates": [Kind(control_hz=50, schedule=_ULAP), Kind(schedule=_ULAP), Kind(control_hz=10, predictor=False)],
    "horizons": [
        Kind(horizon=12, schedule=_ULAP),
        Kind(weight=2, steps=25, horizon=50, predictor=False),
        Kind(steps=16, horizon=40, schedule=Schedule(local_fraction=0.5)),
    ],
    "priorities": [
        Kind(control_hz=50, predictor=False, schedule=Schedule(priority=50)),
        Kind(weight=4, control_hz=15, schedule=Schedule(mode="risk", local_fraction=0.75)),
        Kind(weight=3, steps=25, horizon=50, schedule=Schedule(local_fraction=0.5, priority=-50)),
    ],
    "bursts": [
        Kind(weight=2, schedule=_ULAP),
        Kind(control_hz=50, schedule=_ULAP),
        Kind(weight=2, steps=25, horizon=50, predictor=False, together=True, episode_s=10),
    ],
}
FLEETS["all"] = [kind for name, kinds in FLEETS.items() if name != "alike" for kind in kinds]


class EarliestDeadline(DeadlineQueue):
    """Takes all that it can, in order, and drops what has expired."""

    def _triage(self, now: float) -> Refused:
        return []

    def take(self, now: float) -> tuple[list[Call], Refused]:
        expired = [call for call in self._calls if call.expires <= now]
        batch = [call for call in self._calls if call.expires > now][: self.table.sizes[-1]]
        for call in expired + batch:
            self.remove(call)
        return batch, [(call, "late") for call in expired]


class Fifo(EarliestDeadline):
    def push(self, call: Call, now: float) -> Refused:
        call.due = call.arrived
        return super().push(call, now)


def held(
    seconds: dict[int, float], kinds: list[Kind], queue: Callable[[LatencyTable], DeadlineQueue], seed: int
) -> int:
    def run(count: int) -> Trial:
        return Simulation(Engine(seconds), kinds, count, 20, seed=seed, make_queue=queue, admits=False).run()

    return most_held(search(run, guess(Engine(seconds), kinds), 10**5, 0.03))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    parser.add_argument("--engines", nargs="+", default=list(ENGINES))
    parser.add_argument("--fleets", nargs="+", default=list(FLEETS))
    options = parser.parse_args()
    queues = {"fifo": Fifo, "edf": EarliestDeadline, "baton": DeadlineQueue}
    for engine in options.engines:
        for fleet in options.fleets:
            robots = {
                name: statistics.mean(held(ENGINES[engine], FLEETS[fleet], queue, seed) for seed in options.seeds)
                for name, queue in queues.items()
            }
            print(json.dumps({"engine": engine, "fleet": fleet, **robots}), flush=True)


if __name__ == "__main__":
    main()
