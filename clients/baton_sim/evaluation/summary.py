"""Rates and comparisons, each with its 95% interval."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binomtest

from baton_sim.evaluation.conditions import WITH_PREDICTOR, Condition, Result

Episodes = Mapping[int, Result]
_RESAMPLES = 2000


def summarise(results: Mapping[Condition, Episodes], about: dict[str, Any], keep: float) -> dict[str, Any]:
    """`about` holds `call_s` and `prediction_s`, and `keep` is the share of success that must remain."""
    order = sorted(
        results, key=lambda c: (c.delay, not c.continuity, c.method != "vla", c.series, c.local_fraction, c.guidance)
    )
    points = [_point(condition, results, about) for condition in order]
    return {**about, "keep_success": keep, "recommendation": _recommend(points, keep), "points": points}


def _point(condition: Condition, results: Mapping[Condition, Episodes], about: dict[str, Any]) -> dict[str, Any]:
    episodes = list(results[condition].values())
    point = {
        "name": str(condition),
        "series": condition.series,
        **condition.model_dump(),
        "risk": dict(condition.risk),
        "episodes": len(episodes),
        "success": wilson([episode.success for episode in episodes]),
        **{name: float(np.mean([getattr(e, name) for e in episodes])) for name in ("calls", "ticks", "atv", "jerk")},
        "inference_s": _inference_s(results[condition], about),
        "tasks": {
            task: float(np.mean([episode.success for episode in episodes if episode.task == task]))
            for task in sorted({episode.task for episode in episodes})
        },
    }
    fixed = [c for c in results if c.method == "fixed" and c.alone == condition.alone] * (condition.method == "risk")
    others = {
        "against_vla": condition.alone,
        "against_unguided": condition.model_copy(update={"guidance": 0}),
        "against_fixed": min(fixed, key=lambda c: abs(_mean_calls(results[c]) - point["calls"]), default=condition),
    }
    for name, other in others.items():
        if other != condition and results.get(other, {}).keys() & results[condition].keys():
            theirs = _inference_s(results[other], about)
            speed_up = theirs / point["inference_s"] if theirs and point["inference_s"] else None
            point[name] = {"name": str(other), **compare(results[condition], results[other]), "speed_up": speed_up}
    return point


def wilson(successes: list[bool]) -> dict[str, float]:
    test = binomtest(sum(successes), len(successes))
    low, high = test.proportion_ci(method="wilson")
    return {"value": float(test.statistic), "low": float(low), "high": float(high)}


def compare(ours: Episodes, theirs: Episodes) -> dict[str, Any]:
    """On the episodes that both have, by a bootstrap over those pairs. Failed episodes count, as in the ULAP paper."""
    shared = sorted(ours.keys() & theirs.keys())
    draws = np.random.default_rng(0).multinomial(len(shared), np.full(len(shared), 1 / len(shared)), _RESAMPLES)
    weights = np.vstack([np.ones(len(shared)), draws]) / len(shared)

    def estimate(field: str, of: Callable[..., NDArray[np.float64]]) -> dict[str, float] | None:
        with np.errstate(all="ignore"):
            values = of(*(weights @ [getattr(side[index], field) for index in shared] for side in (ours, theirs)))
        if not np.isfinite(values[0]):
            return None
        low, high = np.percentile(values[np.isfinite(values)], (2.5, 97.5))
        return {"value": float(values[0]), "low": float(low), "high": float(high)}

    return {
        "pairs": len(shared),
        "success_gain": estimate("success", np.subtract),
        "success_kept": estimate("success", np.divide),
        "call_reduction": estimate("calls", lambda one, other: 1 - one / other),
        "atv_change": estimate("atv", lambda one, other: one / other - 1),
        "jerk_change": estimate("jerk", lambda one, other: one / other - 1),
    }


def _mean_calls(episodes: Episodes) -> float:
    return float(np.mean([episode.calls for episode in episodes.values()]))


def _inference_s(episodes: Episodes, about: dict[str, Any]) -> float | None:
    """The paper's estimate: each path's count times its time, over the successful episodes."""
    call_s, prediction_s = about["call_s"], about["prediction_s"] or 0
    times = [e.calls * call_s + e.predictions * prediction_s for e in episodes.values() if e.success]
    return float(np.mean(times)) if times else None


def _recommend(points: list[dict[str, Any]], keep: float) -> dict[str, Any] | None:
    """Only among those with the longest delay, which a real robot is nearest to."""
    tried = [p for p in points if p["method"] in WITH_PREDICTOR and p.get("against_vla", {}).get("success_kept")]
    good = [
        point
        for point in tried
        if point["delay"] == max(p["delay"] for p in tried) and point["against_vla"]["success_kept"]["value"] >= keep
    ]
    if not good:
        return None
    best = max(good, key=lambda point: (point["local_fraction"], point["against_vla"]["call_reduction"]["value"]))
    # With no failure on either side a bootstrap sees no doubt, so the rule of three bounds what was not seen.
    against = best["against_vla"]
    return {
        "name": best["name"],
        "schedule": {"mode": best["method"], "local_fraction": best["local_fraction"], **best["risk"]},
        "success_kept": against["success_kept"],
        "call_reduction": against["call_reduction"],
        "is_certain": min(against["success_kept"]["low"], 1 - 3 / against["pairs"]) >= keep,
    }
