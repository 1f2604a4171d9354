"""A load test's results, as JSON and as one page."""

import json
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from baton_report import PLOT_STYLE, image, page, table
from baton_sim.capacity.replay import LEAST_IN_TIME, MOST_STARVED
from fleet_load.scenarios import Stage, held

_HEADINGS = ("Robots", "Refused", "Calls/s", "Of", "In time", "Starved", "Worst robot", "Errors", "MB", "Generator lag")
_KEPT = ("errors", "away_s", "memory_bytes", "capacity")


def save_report(path: Path, about: dict[str, Any], done: list[Stage], code: int, faults: list[str]) -> None:
    rows = [{**s.trial.model_dump(), **{name: getattr(s, name) for name in _KEPT}} for s in done]
    result = {**about, "exit_code": code, "faults": faults, "robots_held": held(done), "stages": rows}
    path.with_suffix(".json").write_text(json.dumps(result, indent=2))
    facts = {name.replace("_", " ").capitalize(): value for name, value in about.items()}
    facts["Result"] = "; ".join(faults) or "Passed"
    if about["scenario"] == "ramp":
        facts["Robots held"] = held(done)
    if about["scenario"] == "reconnect":
        facts["All back within"] = f"{done[0].away_s:.1f} s"
    with rc_context(PLOT_STYLE):
        plot = image(_curves(done, over_time=about["scenario"] == "soak"))
    body = f"{table(facts.items())}<p>{plot}</p>{table(map(_cells, done), _HEADINGS)}"
    path.write_text(page("Baton load test", body), "utf-8")


def _cells(stage: Stage) -> list[object]:
    trial = stage.trial
    shares = (f"{share:.2%}" for share in (trial.in_time, trial.starved, trial.worst_starved))
    costs = (stage.errors.total(), f"{stage.memory_bytes / 1e6:.0f}", f"{trial.generator_lag_ms:.0f} ms")
    return [trial.robots, trial.refused_robots, f"{trial.calls_per_s:.0f}", f"{stage.capacity:.0f}", *shares, *costs]


def _curves(done: list[Stage], *, over_time: bool) -> Figure:
    figure = Figure((10, 3.4), layout="constrained", label="Starved ticks, and late calls")
    axes: Any = figure.subplots(1, 2 + over_time)
    trials = [stage.trial for stage in done]
    x = range(1, len(done) + 1) if over_time else [trial.robots for trial in trials]
    axes[0].plot(x, [trial.starved for trial in trials], marker="o", label="the fleet", clip_on=False)
    axes[0].plot(x, [trial.worst_starved for trial in trials], marker="o", label="the worst robot", clip_on=False)
    axes[1].plot(x, [1 - trial.in_time for trial in trials], marker="o", clip_on=False)
    for axis, title, limit in zip(
        axes, ("Starved ticks", "Late calls"), (MOST_STARVED, 1 - LEAST_IN_TIME), strict=False
    ):
        axis.axhline(limit, color="0.5", linestyle="--", linewidth=1, label="the limit")
        axis.set(title=title, ylim=(0, max(2 * limit, axis.get_ylim()[1])))
        axis.yaxis.set_major_formatter(PercentFormatter(1))
    axes[0].legend(frameon=False)
    if over_time:
        megabytes = [stage.memory_bytes / 1e6 for stage in done]
        axes[2].plot(x, megabytes, marker="o")
        axes[2].set(title="Replicas' memory, MB", ylim=(0, 1.2 * max(megabytes) or 1))
    for axis in axes:
        axis.set_xlabel("Twentieth of the run" if over_time else "Robots")
        axis.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return figure
