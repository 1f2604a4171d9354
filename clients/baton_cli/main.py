"""The `baton` command. Each subcommand imports what it needs when it runs, so that --help is instant."""

import contextlib
import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from baton_cli import robots, ulap
from baton_cli.capacity import capacity
from baton_cli.evaluate import evaluate
from baton_cli.options import (
    Compile,
    Guidance,
    Json,
    declared_options,
    engine_options,
    given,
    model_options,
    pairs,
    plain_errors,
    split,
    takes_policy,
    typed_options,
)

if TYPE_CHECKING:
    from baton_service.settings import PolicySettings

app = typer.Typer(
    help="Run many robots off a few GPUs.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)

app.command()(capacity)
app.command("eval")(evaluate)
app.add_typer(robots.app, name="robots")
app.add_typer(ulap.app, name="ulap")

_STARTING = "Starting the service. Compiling and warming up can take a minute or more"


@app.command()
@takes_policy(model_options, engine_options, declared_options)
def serve(
    policy: "PolicySettings",
    context: typer.Context,
    config: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A baton.yaml, in place of CHECKPOINT and its options."),
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="Beyond loopback, robots need keys.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, typer.Option(show_default="8000")] = None,
    redis: Annotated[str | None, typer.Option(help="A Redis URL.", show_default="a private server")] = None,
    data_dir: Annotated[Path | None, typer.Option(help="Holds Redis's data, the admin token and the log.")] = None,
    replicas: Annotated[int | None, typer.Option(help="One for each GPU.", show_default="1")] = None,
    max_replicas: Annotated[
        int | None, typer.Option(min=1, help="If more, replicas come and go with the load.")
    ] = None,
) -> None:
    """Serve a policy, or those of a baton.yaml, until Ctrl-C."""
    from baton_cli.display import console
    from baton_service.config import read_config
    from baton_service.deploy.launcher import LOG_FILE, launch
    from baton_service.errors import SetupError
    from baton_service.settings import ServiceSettings
    from baton_service.site_settings import TOKEN_FILE

    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as running:
        site = given(host=host, port=port, redis=redis, data_dir=data_dir, replicas=replicas)
        if config is None:
            settings = ServiceSettings(policy=policy.model_copy(update={"max_replicas": max_replicas}), **site)
        elif misplaced := sorted(typed_options(context) - {"config", *site}):
            raise typer.BadParameter(f"expected {misplaced[0]} in the file, and not beside it", param_hint="--config")
        else:
            settings = read_config(config, **site)
        with console.status(_STARTING):
            service = running.enter_context(launch(settings))
        folder, (first, *others) = service.settings.data_dir, service.policies()
        print(f"Serving {first.name!r} at {settings.url}. Ctrl-C stops it.")
        for spec in (first, *others):
            where = f"Also {spec.name!r}, at {settings.url}/v1/policies/{spec.name}/stream. " * (spec is not first)
            print(where + (f"ACG: λ = {spec.guidance:g}." if spec.max_guidance else "ACG: none."), *spec.notes)
        for name, bridge in settings.bridges.enabled().items():
            print(f"The {name} bridge is at {bridge.host or settings.host}:{bridge.port}.")
        print(f"Fleet page: {settings.url}/ui")
        print(f"Admin token: {'BATON_ADMIN_TOKEN' if settings.admin_token else folder / TOKEN_FILE}")
        print(f"Log: {folder / LOG_FILE}", flush=True)
        service.node.wait()
        raise SetupError(f"the service ended; see {folder / LOG_FILE}")


@app.command()
@takes_policy(model_options, declared_options)
def check(
    policy: "PolicySettings",
    observation: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A call's body, in JSON or msgpack, to try.")
    ] = None,
    image: Annotated[
        list[str] | None, typer.Option(metavar="CAMERA=FILE", help="A JPEG or PNG to try. Repeatable.")
    ] = None,
    out: Annotated[Path, typer.Option(file_okay=False, help="Where to save the images as the model sees them.")] = Path(
        "baton-check"
    ),
    as_json: Json = False,
) -> None:
    """Load a checkpoint strictly, on the CPU, and say what would be served and what a robot must send."""
    from baton_cli import display

    files = {camera: Path(file).expanduser() for camera, file in pairs("--image", image).items()}
    with display.console.status("Loading"):
        from baton_service.check import check as run_check

        result = run_check(policy, observation, files, out)
    print(json.dumps(result, indent=2)) if as_json else display.show_check(result)


@app.command()
@takes_policy(model_options)
def export_backbone(
    policy: "PolicySettings",
    out: Annotated[Path, typer.Option(file_okay=False, help="A new folder.")] = Path("backbone"),
    as_json: Json = False,
) -> None:
    """Save a GR00T checkpoint's backbone for vLLM, and print the command that serves it."""
    from baton_cli.display import console

    with console.status("Exporting"):
        from baton_service.policies.backbone_export import export_backbone as export

        command = export(policy, out)
    print(json.dumps({"folder": str(out), "command": command}) if as_json else shlex.join(command))


@app.command()
def demo(
    robots: Annotated[int, typer.Option(min=1, max=64, help="Simulated robots running at once.")] = 8,
    episodes: Annotated[int, typer.Option(min=1, help="Episodes in each of the two runs.")] = 64,
    mode: Annotated[str, typer.Option(help="The schedule of the ULAP run: fixed or risk.")] = "risk",
    local_fraction: Annotated[float, typer.Option(help="The share of decisions left to ULAP.")] = 0.85,
    seed: Annotated[int, typer.Option(min=0, help="Picks the initial states. None was used in training.")] = 0,
    gif: Annotated[Path, typer.Option(dir_okay=False, help="Where to save the film.")] = Path("baton-demo.gif"),
    keep: Annotated[bool, typer.Option(help="Then keep the fleet at work until Ctrl-C, to watch and steer.")] = False,
    guidance: Guidance = None,
    compile: Compile = True,
    as_json: Json = False,
) -> None:
    """Drive a simulated fleet through the real service, first with the VLA alone and then with ULAP."""
    with plain_errors(), contextlib.ExitStack() as running:
        from baton_cli import display
        from baton_client import Schedule
        from baton_service.demo import policy_settings
        from baton_sim.demo import Demo

        schedule = Schedule.model_validate({"mode": mode, "local_fraction": local_fraction})
        policy = policy_settings("demo", compile=compile, **given(guidance=guidance))
        with display.progress() as progress:
            shown = running.enter_context(Demo.started(policy, robots, gif, progress))
            progress.console.print(f"Fleet page: {shown.page_url}", soft_wrap=True, highlight=False)
            result = shown.compare(schedule, episodes, seed, progress)
        print(json.dumps(result, indent=2), flush=True) if as_json else display.show_demo(result)
        if keep:
            display.console.print(f"Still at work, until Ctrl-C: {shown.page_url}", soft_wrap=True, highlight=False)
            with contextlib.suppress(KeyboardInterrupt):
                shown.keep_working(seed)


@app.command()
@takes_policy(model_options, engine_options)
def bench(
    policy: "PolicySettings",
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure, after warming up.")] = 15,
    batch_sizes: Annotated[str | None, typer.Option(help="With commas between.", show_default="all")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, help="Lengthen prompts to about so many tokens.")] = None,
    compiled_peer: Annotated[bool, typer.Option(help="Also time LeRobot compiled, which takes minutes.")] = False,
    as_json: Json = False,
) -> None:
    """Time the engine by batch size and stage, with ACG on and off, beside LeRobot's own unguided pipeline."""
    from baton_cli import display

    if not all(size.isdecimal() for size in split(batch_sizes) or []):
        raise typer.BadParameter(f"expected whole numbers, got {batch_sizes!r}", param_hint="--batch-sizes")
    with display.console.status("Loading, compiling and warming up") as status:
        from baton_service.bench.run import Bench

        timed = Bench(policy, [int(size) for size in split(batch_sizes) or []], tokens)
        status.update("Measuring")
        result = timed.measure(seconds)
        if compiled_peer:
            status.update("Compiling LeRobot")
            timed.compile_peer()
            result["lerobot_compiled"] = timed.measure_compiled_peer(seconds / 5)
    print(json.dumps(result, indent=2)) if as_json else display.show_bench(result)
