"""Chooses the default λ of GR00T N1.7, π0.5 and π0, and the π0 models' incoherent attention, in closed loop.

    python -m baton_sim.recipe.scale_models WORK_DIRECTORY
    python loadtests/guidance_study.py WORK_DIRECTORY

It prints one JSON line for each condition, and then the defaults. A second run resumes. Every comparison is with
λ = 0 on matched episodes. The decision rule:

1. On the tuning seeds, the candidate of a family and variant is the λ with the lowest ATV, among those that lower
   ATV and lose at most 3 points of success.
2. The π0 models share the variant whose candidates lower ATV more in sum. A tie selects the diagonal mask.
3. On the confirmation seeds, a candidate becomes the default if the 95% interval of its success difference is above
   −3 points and that of its ATV change is below 0. Otherwise the default is 0.
"""

import argparse
import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from baton_service.engine.engine import Engine
from baton_service.policies import pi0
from baton_service.policies.expert import Branches
from baton_service.settings import PolicySettings
from baton_sim.evaluation.conditions import Condition, Result
from baton_sim.evaluation.folder import Folder
from baton_sim.evaluation.summary import Episodes, compare, wilson
from baton_sim.recipe.scale_models.pi import SIZES
from baton_sim.recipe.scale_models.pi_sizes import override_pi_sizes
from engine_episodes import Episode, EpisodeRunner, EpisodeSpec

_SCALES = (0.25, 0.5, 1.0, 2.0)
_AUTHORS_STEPS = 16  # of the ACG authors' GR00T code. That sweep is for comparison, and decides nothing
_SUCCESS_MARGIN = 0.03
_FIRST_SEEDS = {"tuning": 8_000_000, "confirmation": 9_000_000}  # used for nothing else
_PI_FAMILIES = ("pi05", "pi0")
_PI_VARIANTS = ("diagonal", "identity")

Comparisons = dict[float, dict[str, Any]]
"""The output of `compare` against λ = 0, by λ."""


def choose_candidate(comparisons: Comparisons) -> float:
    """Step 1 of the rule. Returns 0 if no λ qualifies."""
    atv_changes = {
        scale: comparison["atv_change"]["value"]
        for scale, comparison in comparisons.items()
        if comparison["success_gain"]["value"] >= -_SUCCESS_MARGIN and comparison["atv_change"]["value"] < 0
    }
    return min(atv_changes, key=atv_changes.__getitem__, default=0)


def choose_variant(comparisons: dict[str, list[Comparisons]]) -> str:
    """Step 2 of the rule. `comparisons` holds each family's, by variant."""

    def sum_atv_changes(variant: str) -> float:
        candidates = [family[scale] for family in comparisons[variant] if (scale := choose_candidate(family))]
        return float(sum(candidate["atv_change"]["value"] for candidate in candidates))

    return min(_PI_VARIANTS, key=sum_atv_changes)


def is_confirmed(comparison: dict[str, Any]) -> bool:
    """Step 3 of the rule."""
    return bool(comparison["success_gain"]["low"] > -_SUCCESS_MARGIN and comparison["atv_change"]["high"] < 0)


def _use_diagonal_mask(model: Any) -> None:
    """Replaces the identity attention of a π0 model with a mask under which an action still sees the prefix."""
    visible = model.branches.single[0]
    token = torch.arange(len(visible))
    is_state = token < len(visible) - model.noise_shape[0]
    model.branches = Branches(visible, is_state | (token[:, None] == token))
    run_layer = model.run_layer

    def run_masked_layer(*arguments: Any) -> Any:
        with mock.patch.object(pi0, "apply_identity_attention"):
            return run_layer(*arguments)

    model.run_layer = run_masked_layer


def _make_result(episode: Episode, first_seed: int) -> Result:
    attempt = episode.attempt
    return Result(
        condition=Condition(guidance=episode.spec.guidance),
        index=episode.spec.seed - first_seed,
        task=episode.task,
        success=bool(attempt.success),
        ticks=len(attempt.actions),
        calls=attempt.calls,
        predictions=0,
        atv=attempt.atv,
        jerk=attempt.jerk,
    )


class Study:
    def __init__(self, work_directory: Path, runner: EpisodeRunner, episode_counts: dict[str, int]) -> None:
        """`episode_counts` is by phase."""
        self._work_directory, self._runner, self._episode_counts = work_directory, runner, episode_counts

    def compare_scales(
        self, phase: str, family: str, variant: str, scales: Sequence[float], steps: int | None = None
    ) -> Comparisons:
        """Runs the episodes that are not yet stored, and prints each comparison. `steps` overrides the checkpoint's."""
        unguided = self._get_results(phase, family, "unguided", [0], steps)[0]
        comparisons = {}
        for scale, results in self._get_results(phase, family, variant, scales, steps).items():
            comparisons[scale] = comparison = compare(results, unguided)
            line = {
                "phase": phase,
                "family": family,
                "variant": variant,
                "steps": steps,
                "guidance": scale,
                "success": wilson([result.success for result in results.values()]),
                "unguided_success": wilson([result.success for result in unguided.values()]),
                **{name: comparison[name] for name in ("pairs", "success_gain", "atv_change", "jerk_change")},
            }
            print(json.dumps(line), flush=True)
        return comparisons

    def _load_engine(self, family: str, variant: str, steps: int | None) -> Engine:
        checkpoint = str(self._work_directory / family)
        with override_pi_sizes(SIZES):
            engine = Engine(
                PolicySettings(checkpoint=checkpoint, steps=steps, precision="fp32", compile=False, threads=1)
            )
        if variant == "diagonal":
            _use_diagonal_mask(engine.policy.model)
        return engine

    def _get_results(
        self, phase: str, family: str, variant: str, scales: Sequence[float], steps: int | None
    ) -> dict[float, Episodes]:
        engine = self._load_engine(family, variant, steps)
        first_seed, count = _FIRST_SEEDS[phase], self._episode_counts[phase]
        name = f"{phase}-{family}-{variant}" + (f"-{steps}-steps" if steps else "")
        conditions = {scale: Condition(guidance=scale) for scale in scales}
        with Folder.opened(self._work_directory / "results" / name) as store:
            store.claim({"policy": engine.policy.spec.fingerprint, "first_seed": first_seed})
            missing = [
                EpisodeSpec(first_seed + index, scale)
                for index in range(count)
                for scale, condition in conditions.items()
                if index not in store.results.get(condition, {})
            ]
            for episode in self._runner.run_episodes(engine, missing):
                store.add(_make_result(episode, first_seed))
        return {
            scale: {index: store.results[condition][index] for index in range(count)}
            for scale, condition in conditions.items()
        }


def choose_defaults(study: Study) -> dict[str, Any]:
    """Confirms the candidates of both variants, so that the variants can also be compared on fresh seeds."""
    models = [("groot", "identity"), *((family, variant) for variant in _PI_VARIANTS for family in _PI_FAMILIES)]
    tuning = {model: study.compare_scales("tuning", *model, _SCALES) for model in models}
    pi_variant = choose_variant(
        {variant: [tuning[family, variant] for family in _PI_FAMILIES] for variant in _PI_VARIANTS}
    )

    defaults = {family: 0.0 for family, _ in models}
    for (family, variant), comparisons in tuning.items():
        if scale := choose_candidate(comparisons):
            confirmation = study.compare_scales("confirmation", family, variant, [scale])
            if is_confirmed(confirmation[scale]) and (family not in _PI_FAMILIES or variant == pi_variant):
                defaults[family] = scale
    return {"pi_variant_on_tuning_seeds": pi_variant, "default_guidance": defaults}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--tuning-episodes", type=int, default=128)
    parser.add_argument("--confirmation-episodes", type=int, default=1000)
    arguments = parser.parse_args()
    episode_counts = {"tuning": arguments.tuning_episodes, "confirmation": arguments.confirmation_episodes}
    with contextlib.closing(EpisodeRunner()) as runner:
        study = Study(arguments.work_directory, runner, episode_counts)
        defaults = choose_defaults(study)
        study.compare_scales("tuning", "groot", "identity", _SCALES, _AUTHORS_STEPS)
    print(json.dumps(defaults))


if __name__ == "__main__":
    main()
