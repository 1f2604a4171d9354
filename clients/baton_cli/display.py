"""Progress goes to standard error, and results to standard output."""

from pathlib import Path
from typing import Any

import rich
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

console = Console(stderr=True)


def progress() -> Progress:
    """Each task needs a `note` field."""
    columns = (SpinnerColumn(finished_text="✓"), TextColumn("{task.description}"), BarColumn(20), TimeElapsedColumn())
    return Progress(*columns, TextColumn("{task.fields[note]}"), console=console, refresh_per_second=4)


def show_demo(result: dict[str, Any]) -> None:
    alone, mixed = result["vla_only"], result["vla_ulap"]
    figures = [
        Column(f"{run}\n{what}", justify="right") for what in ("success", "calls") for run in ("VLA only", "VLA+ULAP")
    ]
    table = Table("Task", *figures, title=f"{result['robots']} robots, {result['episodes']} episodes a run")
    rows = [(task, alone["tasks"][task], mixed["tasks"][task]) for task in alone["tasks"]]
    for index, (task, *runs) in enumerate([*rows, ("all", alone, mixed)], 1):
        successes = [f"{run['success_rate']:.0%}" for run in runs]
        table.add_row(task, *successes, *(str(run["calls"]) for run in runs), end_section=index == len(rows))
    rich.print(table)
    print(f"ULAP removed {result['call_reduction']:.0%} of the VLA calls. The fleet on film: {result['gif']}")
    print("This policy is a scale model: it shows behaviour, not compute saved.")


def show_evaluation(summary: dict[str, Any], report: Path) -> None:
    from baton_sim.evaluation.report import share, verdict

    names = ("Episodes", "Success", "Kept", "Fewer calls", "ATV")
    table = Table("Condition", *(Column(name, justify="right") for name in names))
    for point in summary["points"]:
        against = (point.get("against_vla", {}).get(field) for field in ("success_kept", "call_reduction"))
        cells = (f"{estimate['value']:.1%}" if estimate else "" for estimate in against)
        table.add_row(point["name"], str(point["episodes"]), share(point["success"]), *cells, f"{point['atv']:.3g}")
    rich.print(table)
    print(f"{verdict(summary)}\nReport: {report}")


def show_check(result: dict[str, Any]) -> None:
    spec = result["policy"]
    rows = [("Family", result["family"]), ("Fingerprint", spec["fingerprint"][:16])]
    fitting = "any size of that aspect ratio" if spec["fixed_aspect"] else "any size"
    for camera, (height, width) in spec["cameras"].items():
        optional = "; optional" * (camera in spec["optional_cameras"])
        rows.append((f"images.{camera}", f"RGB, trained at {height} high by {width} wide; {fitting}{optional}"))
    rows.append(("state", f"{spec['state_dim']} numbers, in the training data's order and units"))
    for field, name in (("frame_offsets", "Frame history"), ("state_offsets", "State history")):
        if offsets := spec.get(field):
            rows.append((name, f"a time axis of {len(offsets)}, for the tick offsets {offsets}"))
    rows.append(("prompt", f"text, at most {result['max_tokens']} tokens" if result["max_tokens"] else "text"))
    shape = "{horizon} steps of {action_dim}, of which a robot executes {executed_steps}".format(**spec)
    rows.append(("actions", shape + "; relative to the state in the model, absolute in the reply" * result["relative"]))
    if spec["action_low"]:
        ends = zip(spec["action_low"], spec["action_high"], strict=True)
        rows.append(("Training range", ", ".join(f"{low:.3g} to {high:.3g}" for low, high in ends)))
    layers = ", ".join(map(str, result["guidance_layers"]))
    guidance = f"λ = {spec['guidance']:g} in layers {layers}; a call may ask for up to {spec['max_guidance']:g}"
    rows += [("ACG", guidance if layers else "none"), ("Continuity", "yes" if spec["continuity"] else "no")]
    if result["steps"]:
        rows.append(("Denoising steps", str(result["steps"])))
    if undeclared := [
        name for name in ("control_hz", "joint_names", "state_names", "action_type") if spec[name] is None
    ]:
        rows.append(("Not declared", ", ".join(f"--{name.replace('_', '-')}" for name in undeclared)))
    rows += [("Warning", result["warning"])] if result["warning"] else []
    rows += [("Note", note) for note in spec["notes"]] + [("Saved", path) for path in result["images"].values()]
    table = Table(Column(style="bold"), Column(overflow="fold"), box=None, show_header=False)
    for row in rows:
        table.add_row(*map(Text, row))
    rich.print(table)


def show_bench(result: dict[str, Any]) -> None:
    title = "{policy} ({family}) on {hardware}, {precision}, {threads} thread(s), λ = {guidance:g}".format(**result)
    names = ("Batch", "ms", "Chunks/s", "ms, no ACG", "Host", "Prefix", "Expert", "Of limit")
    table = Table(*(Column(name, justify="right") for name in names), title=title)
    for row in result["baton"]:
        cells = [str(row["batch_size"]), f"{row['latency_ms']:.1f}", f"{row['chunks_per_s']:.4g}"]
        if "stages_ms" in row:
            cells += [f"{ms:.1f}" for ms in (row["unguided_ms"], *row["stages_ms"].values())]
            cells.append(f"{row['share_of_limit']:.0%}")
        table.add_row(*cells)
    rich.print(table)
    print(
        "LeRobot, unguided, takes {lerobot[latency_ms]:.1f} ms. Baton has {throughput_ratio:.1f}x the throughput, "
        "and is {latency_ratio:.1f}x as fast for one call.".format(**result)
    )
    if compiled := result.get("lerobot_compiled"):
        print(
            "Compiled, LeRobot takes {latency_ms:.1f} ms, and Baton is {latency_ratio:.1f}x as fast.".format(**compiled)
        )
    if error := result["action_error"]:
        print(
            "Against LeRobot in fp32, actions differ by {rms_over_spread:.2%} RMS, {max:.2g} at most.".format(**error)
        )


def show_training(result: dict[str, Any]) -> None:
    facts = result["training"]
    print(f"{result['bundle']}: {len(result['tasks'])} task(s), for the policy {result['policy_fingerprint'][:12]}.")
    print(
        "On the {assessed_on} episodes its error is {error:.3f} of the actions' spread, "
        "where repeating the last action gives {error_of_repeating:.3f}.".format(**facts)
    )
    if int8 := facts["int8"]:
        verdict = "CPUs will run it" if int8["kept"] else "it was left out"
        print(f"int8 differs by {int8['error']:.1%} and {int8['limit']:.1%} is allowed, so {verdict}.")
    if skipped := result["skipped_episodes"]:
        print(f"Skipped {len(skipped)} episode(s), for the reasons above: {', '.join(map(str, skipped))}.")
    print(f"Report: {result['report']}")
