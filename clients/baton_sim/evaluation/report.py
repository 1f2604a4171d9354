"""A summary in words, tables and plots."""

import html
import itertools
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from baton_report import PLOT_STYLE, image, page, table

Estimate = dict[str, float] | None
_COMPARISONS = {
    "against_vla": "Against the VLA alone",
    "against_fixed": "Risk-aware against the fixed schedule that is nearest in calls",
    "against_unguided": "Against no guidance",
}


def share(estimate: Estimate, sign: str = "") -> str:
    if not estimate:
        return "-"
    value, low, high = (f"{100 * estimate[part]:{sign}z.1f}" for part in ("value", "low", "high"))
    return f"{value}% ({low} to {high})"


def verdict(summary: dict[str, Any]) -> str:
    keep = f"{summary['keep_success']:.0%} of the VLA's success"
    if not (best := summary["recommendation"]):
        tried = any(point["method"] in ("fixed", "risk") for point in summary["points"])
        return f"No local fraction that was tried keeps {keep}." if tried else "No predictor was evaluated."
    fields = " ".join(f"{field}={value}" for field, value in best["schedule"].items())
    doubt = "" if best["is_certain"] else " That could be luck: run more episodes before you rely on it."
    return (
        f"The highest local fraction that keeps {keep}: {fields}. It keeps {share(best['success_kept'])}, "
        f"with {share(best['call_reduction'])} fewer calls.{doubt}"
    )


def save_report(summary: dict[str, Any], folder: Path) -> None:
    points = summary["points"]
    (folder / "report.json").write_text(json.dumps(summary, indent=2))
    body = f"<p>{html.escape(verdict(summary))}<p>Ranges are 95% intervals."
    with matplotlib.rc_context(PLOT_STYLE):
        for name, figure in (("success", _sparing(points)), ("guidance", _guidance(points))):
            if figure:
                figure.savefig(folder / f"{name}.png", dpi=130)
                body += image(figure)
    rows = [
        (
            p["name"],
            p["episodes"],
            share(p["success"]),
            *(f"{p[k]:.3g}" for k in ("calls", "atv", "jerk")),
            _ms(p["inference_s"]),
        )
        for p in points
    ]
    body += "<h2>Conditions</h2>" + table(rows, ("", "Episodes", "Success", "Calls", "ATV", "JerkRMS", "Inference"))
    body += (
        f"<p>Calls are for each episode. Inference is the time that a successful one is estimated to spend in it, at "
        f"{_ms(summary['call_s'])} a call and {_ms(summary['prediction_s'])} a prediction."
    )
    for field, title in _COMPARISONS.items():
        if compared := [_comparison(point["name"], point[field]) for point in points if field in point]:
            headings = ("", "Pairs", "Success kept", "Success gained", "Fewer calls", "ATV", "JerkRMS", "Speed-up")
            body += f"<h2>{title}</h2>{table(compared, headings)}"
    tasks = [
        (p["name"], *(f"{p['tasks'][t]:.0%}" if t in p["tasks"] else "-" for t in summary["tasks"])) for p in points
    ]
    body += "<h2>Success by task</h2>" + table(tasks, ("", *summary["tasks"]))
    facts = [(field, value) for field, value in summary.items() if field not in ("points", "recommendation", "tasks")]
    body += "<h2>What was evaluated</h2>" + table(fact for fact in facts if fact[1])
    title = f"Evaluation of {summary['policy']} on {summary['env']}"
    (folder / "report.html").write_text(page(title, body), encoding="utf-8")


def _ms(seconds: float | None) -> str:
    return f"{seconds * 1000:,.1f} ms" if seconds else "-"


def _comparison(name: str, against: dict[str, Any]) -> tuple[object, ...]:
    return (
        name,
        against["pairs"],
        share(against["success_kept"]),
        share(against["success_gain"], "+"),
        share(against["call_reduction"]),
        share(against["atv_change"], "+"),
        share(against["jerk_change"], "+"),
        f"{against['speed_up']:.1f}×" if against["speed_up"] else "-",
    )


def _draw(axes: Axes, places: list[float], estimates: list[dict[str, float]], **style: Any) -> None:
    style.setdefault("marker", "o")
    errors = [[abs(estimate[end] - estimate["value"]) for estimate in estimates] for end in ("low", "high")]
    axes.errorbar(places, [estimate["value"] for estimate in estimates], errors, capsize=2, **style)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _sparing(points: list[dict[str, Any]]) -> Figure | None:
    if not (sparing := [point for point in points if "against_vla" in point]):
        return None
    figure = Figure((7.5, 4.2), layout="constrained")
    figure.set_label("Success against the share of calls removed")
    axes, references = figure.subplots(), {point["against_vla"]["name"] for point in sparing}
    for alone, colour in zip([p for p in points if p["name"] in references], itertools.cycle("kmcy")):
        _draw(axes, [0], [alone["success"]], marker="*", markersize=11, color=colour, label=alone["series"], ls="")
        axes.axhline(alone["success"]["value"], color=colour, linewidth=0.7, linestyle="--")
    for series, group in itertools.groupby(sparing, lambda point: point["series"]):
        line = list(group)
        places = [point["against_vla"]["call_reduction"]["value"] for point in line]
        _draw(axes, places, [point["success"] for point in line], label=series)
    axes.set(xlabel="Fewer VLA calls", ylabel="Success")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, fontsize="small")
    return figure


def _guidance(points: list[dict[str, Any]]) -> Figure | None:
    if not any(point["method"] == "vla" and "against_unguided" in point for point in points):
        return None
    figure, none = Figure((9, 3), layout="constrained"), dict.fromkeys(("value", "low", "high"), 0.0)
    figure.set_label("Success and smoothness against guidance")
    success, atv, jerk = figure.subplots(1, 3)
    for _, group in itertools.groupby((p for p in points if p["method"] == "vla"), lambda point: point["series"]):
        line = [point for point in group if "against_unguided" in point or not point["guidance"]]
        scales = [point["guidance"] for point in line]
        _draw(success, scales, [point["success"] for point in line])
        for axes, field in ((atv, "atv_change"), (jerk, "jerk_change")):
            _draw(axes, scales, [point.get("against_unguided", {}).get(field) or none for point in line])
    for axes, title in ((success, "Success"), (atv, "Change in ATV"), (jerk, "Change in JerkRMS")):
        axes.set(xlabel="λ", title=title)
    return figure
