"""How the commands that steer a running service show what it says."""

import json
from typing import Any

import rich
from rich.table import Column, Table
from rich.text import Text


def show_robots(result: dict[str, Any]) -> None:
    """As plain columns, which stay quick and greppable at thousands of rows."""
    rows: list[tuple[str, ...]] = [
        ("ROBOT", "GROUP", "STATE", "LOCAL", "CALLS", "REFUSED", "STARVED", "MS", "RISK", "SUCCESS")
    ]
    for robot in result["robots"]:
        connected, schedule, judged = robot["connected"], robot["schedule"], robot["successes"] + robot["failures"]
        state = "revoked" if not robot["has_key"] else "paused" if schedule["paused"] else "on" if connected else "off"
        asked, fraction = schedule["local_fraction"], (connected or schedule)["local_fraction"]
        cells = (
            *(robot["id"], robot["group"] or "-", state, f"{asked:g}" + f">{fraction:g}" * (fraction > asked)),
            *(robot["calls"], sum(robot["refusals"].values())),
            _share(robot["starved_ticks"], robot["starved_ticks"] + robot["ticks"], ".1%"),
            *(
                "-" if robot[field] is None else f"{robot[field]:{form}}"
                for field, form in (("latency_ms", ".0f"), ("risk", ".2f"))
            ),
            _share(robot["successes"], judged, ".0%"),
        )
        rows.append(tuple(map(str, cells)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
    for robot in result["robots"]:
        if robot["state_warning"]:
            print(f"{robot['id']}: {_printable(robot['state_warning'])}")
    for load in result["replicas"]:
        said = "Replica {id} of {policy}: {sockets} sockets want {demand:.1f} of {capacity:.1f} calls/s".format(**load)
        print(said + f", of which {load['relief']:.1f} are moved to robots" * bool(load["relief"]))


def show_robot(result: dict[str, Any]) -> None:
    """A robot's status, or a schedule alone."""
    status: dict[str, Any] = dict(result) if "schedule" in result else {"schedule": result}
    schedule, sources = status.pop("schedule"), status.pop("schedule_from", {})
    if risks := status.pop("recent_risks", None):
        status["recent_risks"] = "".join("▁▂▃▄▅▆▇█"[min(7, int(risk * 8))] for risk in risks[-48:])
    for field, value in status.items():
        print(f"{field:20} {_plain(value)}")
    for field, value in schedule.items():
        print(f"{field:20} {_plain(value)}" + (f"  (set by the {sources[field]})" if field in sources else ""))


def audit_entry(entry: dict[str, Any]) -> str:
    change = " -> ".join(_plain(entry[side]) for side in ("before", "after") if entry[side] is not None)
    return _printable(f"{_when(entry['at'])}  {entry['actor'] or '-'}  {entry['action']} {entry['target']}  {change}")


def trial(result: dict[str, Any]) -> str:
    if result["refused_robots"]:
        return "{robots:>6} robots: {refused_robots} were refused at connect".format(**result)
    said = "{robots:>6} robots: {in_time:.1%} of {calls_per_s:.0f} calls/s in time, worst starved {worst_starved:.1%}"
    return said.format(**result) + (", holds" if result["holds"] else ", fails")


def show_capacity(result: dict[str, Any]) -> None:
    from baton_sim.capacity.replay import SLOWEST_GENERATOR_MS

    how = "in simulation" if result["simulated"] else f"replaying {result['frames']}"
    at_least = "At least " * all(trial["holds"] for trial in result["trials"])
    print(f"{at_least}{result['robots']} robots, {how}.")
    if (lag_ms := max(trial["generator_lag_ms"] for trial in result["trials"])) > SLOWEST_GENERATOR_MS:
        print(f"The robots ran up to {lag_ms:.0f} ms behind their clocks, so the service may hold more.")


def _share(part: int, whole: int, form: str) -> str:
    return f"{part / whole:{form}}" if whole else "-"


def _plain(value: object) -> str:
    return _printable(value if isinstance(value, str) else json.dumps(value))


def _when(time: str) -> str:
    return f"{time[:19].replace('T', ' ')} UTC"


def publication(entry: dict[str, Any]) -> str:
    audience = ", ".join(entry["robots"] or ["every robot"])
    return f"#{entry['number']}: {entry['hash'][:12]} to {audience}{', in shadow' * entry['shadow']}"


def show_predictors(result: dict[str, Any]) -> None:
    if not result["predictors"]:
        print("No predictor is stored.")
        return
    figures = (Column(name, justify="right") for name in ("MB", "Tasks", "Acts on", "Shadows on", "Disagreement"))
    table, statuses = Table("Hash", Column("Name", overflow="fold"), *figures), result["robots"].values()
    for stored in result["predictors"]:
        robots = (sum(status[role] == stored["hash"] for status in statuses) for role in ("acting", "shadow"))
        shadowed = "{disagreement:.1%} in {shadowed_calls}".format(**stored) if stored["shadowed_calls"] else ""
        cells = (stored["name"], f"{stored['bytes'] / 1e6:.1f}", len(stored["manifest"]["tasks"]), *robots, shadowed)
        table.add_row(stored["hash"][:12], *(Text(_printable(cell)) for cell in cells))
    rich.print(table)
    for entry in result["publications"]:
        print(f"{_when(entry['published_at'])}  {publication(entry)}{' (rolled back)' * entry['rolled_back']}")
    for robot, status in result["robots"].items():
        if status["problem"]:
            print(f"{robot} refused {_printable(status['problem'])}")


def _printable(value: object) -> str:
    """What robots and other operators wrote must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in str(value))
