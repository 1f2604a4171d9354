"""What precision and continuity do to the demo policy in closed loop, on matched Meta-World episodes.

    python loadtests/sampler_study.py --episodes 400

It prints one JSON line for each condition. It drives the engine directly.
"""

import argparse
import contextlib
import functools
import json
from statistics import fmean
from typing import NamedTuple

from baton_service.demo import policy_settings
from baton_service.engine.engine import Engine
from engine_episodes import EpisodeRunner, EpisodeSpec

_FIRST_SEED = 7_000_000  # used for nothing else


class Condition(NamedTuple):
    """`delay` and `sent` are those of `EpisodeSpec`."""

    precision: str = "fp32"
    delay: int = 0
    sent: int = 0


_CONDITIONS = [Condition(), Condition("int8"), *(Condition(delay=3, sent=sent) for sent in (0, 3, 8))]


def _measure_condition(runner: EpisodeRunner, engine: Engine, condition: Condition, count: int) -> dict[str, float]:
    guidance, seeds = engine.policy.spec.guidance, range(_FIRST_SEED, _FIRST_SEED + count)
    specs = [EpisodeSpec(seed, guidance, condition.delay, condition.sent) for seed in seeds]
    episodes = list(runner.run_episodes(engine, specs))
    return {
        "success": fmean(bool(episode.attempt.success) for episode in episodes),
        "atv": fmean(episode.attempt.atv for episode in episodes),
        "seam": fmean(seam for episode in episodes for seam in episode.seams),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--episodes", type=int, default=400)
    episode_count = parser.parse_args().episodes
    engine = functools.cache(lambda precision: Engine(policy_settings("demo", precision=precision, compile=False)))
    with contextlib.closing(EpisodeRunner()) as runner:
        for condition in _CONDITIONS:
            figures = _measure_condition(runner, engine(condition.precision), condition, episode_count)
            print(json.dumps({**condition._asdict(), **figures}), flush=True)


if __name__ == "__main__":
    main()
