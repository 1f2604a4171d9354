"""The options that describe a policy, written once for every command that takes one."""

import contextlib
import functools
import inspect
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

Guidance = Annotated[float | None, typer.Option(help="ACG's λ; 0 turns guidance off.", show_default="the family's")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Compile = Annotated[bool, typer.Option(help="Compile the model. Without it, starts are quicker and calls slower.")]


def panel_option(panel: str) -> Callable[..., Any]:
    """Makes options that --help shows under one heading."""

    def option(text: str, default: str | bool = False, **more: Any) -> Any:
        return typer.Option(help=text, show_default=default, rich_help_panel=panel, **more)

    return option


_model, _engine, _robots = map(panel_option, ("Model", "Engine", "Told to robots"))


def given(**options: Any) -> dict[str, Any]:
    """Drops the options that were left out, so that the settings' own defaults apply."""
    return {name: value for name, value in options.items() if value is not None}


def typed_options(context: typer.Context) -> set[str]:
    """Those that were on the command line."""
    return {name for name in context.params if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"}


def split(text: str | None, separator: str = ",") -> list[str] | None:
    return None if text is None else [part.strip() for part in text.split(separator)]


def pairs(option: str, texts: list[str] | None) -> dict[str, str]:
    found = {name.strip(): value.strip() for name, _, value in (text.partition("=") for text in texts or [])}
    if len(found) < len(texts or []) or not all(found) or not all(found.values()):
        raise typer.BadParameter(f"expected NAME=VALUE, each name once, got {texts}", param_hint=option)
    return found


def model_options(
    checkpoint: Annotated[str, typer.Argument(help="A folder, a hub id, `demo`, or `random:` and a family.")] = "demo",
    embodiment: Annotated[str | None, _model("GR00T's tag, where an NVIDIA folder holds several.")] = None,
    statistics: Annotated[str | None, _model("The group, where a checkpoint has statistics for several.")] = None,
    camera: Annotated[list[str] | None, _model("Rename a camera. Repeatable.", metavar="ROBOT'S=CHECKPOINT'S")] = None,
    optional_camera: Annotated[list[str] | None, _model("One that robots may leave out.", metavar="CAMERA")] = None,
    camera_size: Annotated[str | None, _model("Of the training frames.", metavar="HEIGHTxWIDTH")] = None,
    guidance: Annotated[float | None, _model("ACG's λ; 0 turns guidance off.", "the family's")] = None,
    max_guidance: Annotated[float | None, _model("The largest λ that a call may ask for.", "10")] = None,
    guidance_layers: Annotated[str | None, _model("ACG's layers, with commas between.", "the family's")] = None,
    steps: Annotated[int | None, _model("Denoising steps.", "the checkpoint's")] = None,
    executed_steps: Annotated[int | None, _model("Actions executed between decisions.", "the checkpoint's")] = None,
    mapping: Annotated[str | None, _model("Read the keys of openpi's libero, droid or aloha client.")] = None,
) -> dict[str, Any]:
    return given(
        checkpoint=checkpoint,
        embodiment=embodiment,
        statistics=statistics,
        cameras=pairs("--camera", camera),
        optional_cameras=optional_camera,
        camera_size=split(camera_size and camera_size.lower().replace("×", "x"), "x"),
        guidance=guidance,
        max_guidance=max_guidance,
        guidance_layers=split(guidance_layers),
        steps=steps,
        executed_steps=executed_steps,
        mapping=mapping,
    )


def engine_options(
    device: Annotated[str | None, _engine("auto, cpu or cuda.", "auto")] = None,
    precision: Annotated[str | None, _engine("fp32, bf16, fp8 or int8.", "bf16 on a GPU, fp32 on a CPU")] = None,
    max_batch: Annotated[int | None, _engine("The largest batch.", "32")] = None,
    threads: Annotated[int | None, _engine("CPU threads of one engine.", "cores - 1, at most 8")] = None,
    compile: Annotated[bool, _engine("Without it, starts are quicker and calls slower.", True)] = True,
    backbone: Annotated[str | None, _engine("A vLLM server that runs GR00T's backbone.", metavar="URL")] = None,
) -> dict[str, Any]:
    return given(
        device=device, precision=precision, max_batch=max_batch, threads=threads, compile=compile, backbone=backbone
    )


def declared_options(
    name: Annotated[str | None, _robots("The policy's name in URLs.", "default")] = None,
    control_hz: Annotated[float | None, _robots("The policy's control rate.")] = None,
    joint_names: Annotated[str | None, _robots("The actions' names, with commas between.")] = None,
    state_names: Annotated[str | None, _robots("The state's names, with commas between.")] = None,
    action_type: Annotated[str | None, _robots("absolute, delta or velocity.")] = None,
) -> dict[str, Any]:
    return given(
        name=name,
        control_hz=control_hz,
        joint_names=split(joint_names),
        state_names=split(state_names),
        action_type=action_type,
    )


def takes_policy(*groups: Callable[..., dict[str, Any]]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the options of `groups`, and passes it the settings that they make as its first argument."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        shared = [inspect.signature(group).parameters for group in groups]

        @functools.wraps(command)
        def run(**options: Any) -> None:
            from baton_service.demo import policy_settings

            fields: dict[str, Any] = {}
            for group, names in zip(groups, shared, strict=True):
                fields |= group(**{name: options.pop(name) for name in names})
            with plain_errors():
                command(policy_settings(**fields), **options)

        _, *own = inspect.signature(command).parameters.values()
        every = [*own, *(parameter for parameters in shared for parameter in parameters.values())]
        run.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in every}
        return run

    return decorate


@contextlib.contextmanager
def plain_errors(*, on_signals: bool = True) -> Iterator[None]:
    """Shows what a user can fix without a traceback, and unwinds on SIGTERM as on Ctrl-C."""
    from pydantic import ValidationError

    from baton_client import BatonError
    from baton_service.errors import SetupError
    from baton_service.validation import explain

    # Importing torchao makes torch warn, twice, of a deprecation that no user can act on.
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: record.levelno > logging.WARNING)
    for number in (signal.SIGINT, signal.SIGTERM) * on_signals:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    except ValidationError as error:
        sys.exit(f"error: {explain(error.errors())}")
    except (SetupError, BatonError) as error:
        sys.exit(f"error: {error}")
