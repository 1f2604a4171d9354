"""`baton capacity`: the most robots that a service holds."""

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from baton_cli.admin import LOCAL_URL, Admin, DataDir, Url
from baton_cli.options import Json, given, panel_option, plain_errors

if TYPE_CHECKING:
    from baton_sim.capacity.replay import Kind
    from baton_sim.capacity.simulation import Engine

_robots, _simulation = map(panel_option, ("Robots", "Simulation"))


def capacity(
    control_hz: Annotated[float | None, _robots("Their control rate.", "30")] = None,
    steps: Annotated[int | None, _robots("Between decisions.", "8")] = None,
    local_fraction: Annotated[float | None, _robots("The share of decisions left to ULAP.", "0")] = None,
    mode: Annotated[str | None, _robots("The schedule's: fixed or risk.", "fixed")] = None,
    fleet: Annotated[Path | None, _robots("YAML that lists several kinds, in place of those.", exists=True)] = None,
    recordings: Annotated[Path | None, _robots("Episodes whose frames and risks they replay.", exists=True)] = None,
    simulate: Annotated[bool, _simulation("Send no call: simulate, on the service's latency table.")] = False,
    table: Annotated[Path | None, _simulation("Simulate on the output of `baton bench --json`.", exists=True)] = None,
    gpus: Annotated[int | None, _simulation("How many.", "the service's replicas", min=1)] = None,
    policy: Annotated[str | None, typer.Option(help="Its name.", show_default="the default")] = None,
    seconds: Annotated[float, typer.Option(min=1, max=3600, help="The length of each trial.")] = 15,
    most: Annotated[int, typer.Option(min=1, help="Try no more robots than this.")] = 1_000_000,
    force: Annotated[bool, typer.Option(help="Run even though robots are connected, which will starve them.")] = False,
    url: Url = LOCAL_URL,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Find the most robots for which 99% of calls are in time, and no robot starves in more than 1% of its ticks."""
    with plain_errors():
        from baton_cli import display, display_fleet
        from baton_client.address import Address
        from baton_fleet.replicas import Load
        from baton_service.errors import SetupError
        from baton_sim.capacity import measure
        from baton_sim.capacity.scenes import Scenes
        from baton_sim.capacity.search import most_held

        one = given(
            control_hz=control_hz, steps=steps, schedule=given(local_fraction=local_fraction, mode=mode) or None
        )
        kinds, source = measure.inelastic(_kinds(fleet, one)), None
        if gpus and not (simulate or table):
            raise typer.BadParameter("expected --simulate or --table too", param_hint="--gpus")
        if table:
            trials = measure.simulated(_benchmarked(table), kinds, gpus or 1, seconds, most)
        else:
            admin = Admin(url, data_dir)
            spec = admin.policy(policy)
            loads = [Load(**load) for load in admin.request("GET", "/fleet")["replicas"] if load["policy"] == spec.name]
            if not loads:
                raise SetupError(f"no replica of {spec.name!r} is running")
            kinds, engine = measure.within_horizon(kinds, spec), measure.engine_of(loads[0])
            if simulate:
                trials = measure.simulated(engine, kinds, gpus or len(loads), seconds, most)
            elif (sockets := sum(load.sockets for load in loads)) and not force:
                raise SetupError(f"{sockets} robot(s) are connected, and would starve; pass --simulate, or --force")
            else:
                scenes, first = Scenes.load(spec, recordings), measure.guess(engine, kinds) * len(loads)
                socket_url, source = Address(url).of_policy(spec.name).socket_url, scenes.source
                trials = measure.measured(admin.request, socket_url, spec, kinds, scenes, seconds, first, most)
        done = []
        with contextlib.closing(trials), display.console.status("Running trials"):
            for trial in trials:
                done.append(trial)
                display.console.print(display_fleet.trial(trial.model_dump()))
    result = {
        "robots": most_held(done),
        "simulated": not source,
        "frames": source,
        "kinds": [k.model_dump() for k in kinds],
        "trials": [t.model_dump() for t in done],
    }
    print(json.dumps(result, indent=2)) if as_json else display_fleet.show_capacity(result)


def _kinds(fleet: Path | None, one: dict[str, Any]) -> "list[Kind]":
    from baton_service.config import read_document
    from baton_sim.capacity.replay import Fleet, Kind

    if fleet and one:
        raise typer.BadParameter(f"expected none of {list(one)} beside it", param_hint="--fleet")
    return Fleet.model_validate(read_document(fleet)).kinds if fleet else [Kind.model_validate(one)]


def _benchmarked(path: Path) -> "Engine":
    from baton_service.config import read_document
    from baton_sim.capacity.simulation import Engine

    try:
        seconds = {int(row["batch_size"]): row["latency_ms"] / 1000 for row in read_document(path)["baton"]}
        if (
            not 0 < min(seconds.values()) <= max(seconds.values()) < 3600
            or not 0 < min(seconds) <= max(seconds) <= 4096
        ):
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise typer.BadParameter("expected the output of `baton bench --json`", param_hint="--table") from None
    return Engine(seconds)
