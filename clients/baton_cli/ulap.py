"""`baton ulap`: from recordings to a predictor on every robot."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from baton_cli.admin import LOCAL_URL, Admin, DataDir, Url
from baton_cli.options import Json, given, panel_option, plain_errors

if TYPE_CHECKING:
    from baton_cli.ulap_policy import TargetPolicy
    from baton_client import PolicySpec
    from baton_ulap.episode import Episode
    from baton_ulap.units import Dimension, Rescale

app = typer.Typer(help="Train predictors, and roll them out.", no_args_is_help=True)

_model, _recipe = map(panel_option, ("Model", "Recipe"))


@app.command()
def convert(
    recordings: Annotated[list[Path], typer.Argument(exists=True, file_okay=False, help="Folders of .episode files.")],
    out: Annotated[Path, typer.Option(help="The dataset's folder, which must be new.")],
    fps: Annotated[int | None, typer.Option(min=1, show_default="the recorded control rate")] = None,
    video: Annotated[bool, typer.Option(help="Store frames as video. Without it they are PNG, and far larger.")] = True,
    as_json: Json = False,
) -> None:
    """Make a LeRobot dataset of robots' recordings."""
    with plain_errors():
        from baton_ulap.convert import convert as run

        result = run(recordings, out, fps=fps, video=video)
    said = "{dataset}: {frames} frames of {successes} successes, {failures} failures and {unknown} with no outcome."
    print(json.dumps(result, indent=2) if as_json else said.format(**result))


@app.command()
def train(
    dataset: Annotated[str, typer.Argument(help="A LeRobot v2 or v3 dataset: a directory or a hub id.")],
    out: Annotated[Path, typer.Option(dir_okay=False, help="The bundle. Its report goes beside it.")] = Path(
        "predictor.ulap"
    ),
    policy: Annotated[
        str | None,
        typer.Option(help="A running service's URL, or a checkpoint.", show_default="that of the recordings"),
    ] = None,
    encoder: Annotated[
        str | None, _model("A timm name, `theia`, or `theia:` and a folder.", "MobileNetV3-Small")
    ] = None,
    image_size: Annotated[
        int | None, _model("The side that frames are stretched to.", "the encoder's", min=16, max=1024)
    ] = None,
    camera: Annotated[list[str] | None, _model("A view. Repeatable.", "all", metavar="POLICY'S[=DATASET'S]")] = None,
    rescale: Annotated[
        list[str] | None,
        _model("Convert a dataset value, such as action.6=-2,1. Repeatable.", metavar="NAME=SCALE,OFFSET"),
    ] = None,
    previous_frames: Annotated[bool, _model("Also read the frames of a chunk ago.")] = False,
    relative: Annotated[bool, _model("Predict joints as offsets from the state.")] = False,
    absolute: Annotated[
        list[str] | None, _model("With --relative, an action that is not. Repeatable.", "grippers")
    ] = None,
    instructions: Annotated[Path | None, _model("JSON: each prompt's embedding.", exists=True, dir_okay=False)] = None,
    horizon: Annotated[
        int | None, _model("The steps to predict.", "those executed, and up to 8 more", min=1, max=1000)
    ] = None,
    int8_error: Annotated[
        float, _model("Add an int8 model if within this error; 0 is never.", True, min=0, max=1)
    ] = 0.05,
    epochs: Annotated[int | None, _recipe("Passes over the data.", "120", min=1)] = None,
    batch: Annotated[int | None, _recipe("Examples in a step.", "96", min=1)] = None,
    learning_rate: Annotated[float | None, _recipe("AdamW's, at its peak.", "0.0006", min=0)] = None,
    seed: Annotated[int, _recipe("Of the weights and the order.", True, min=0, max=2**32)] = 0,
    device: Annotated[str, _recipe("auto, cpu or cuda.", True)] = "auto",
    work: Annotated[Path | None, _recipe("Keeps features and checkpoints.", "OUT.work", file_okay=False)] = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Train a predictor on a dataset's successful episodes. Run it again to go on after an interruption."""
    with plain_errors():
        from baton_cli import display, ulap_options

        with display.console.status("Reading the dataset"):
            from baton_cli.ulap_policy import open_policy
            from baton_client.bundle import file_hash
            from baton_ulap import Recipe, Variant, build_bundle, load_encoder
            from baton_ulap.dataset import Dataset
            from baton_ulap.units import rescale_episode

            ulap_options.require_folder(out)
            data, cameras = Dataset(dataset), ulap_options.cameras(camera)
            target = open_policy(policy, data_dir) if policy else None
            if not (spec := target.spec if target else data.policy):
                message = "expected the service or checkpoint that this predictor is for"
                raise typer.BadParameter(message, param_hint="--policy")
            rescales = ulap_options.parse_rescales(rescale, spec, data)
            episodes, skipped = data.select_episodes(spec, cameras)
            for index, reason in skipped.items():
                print(f"Skipped episode {index}: {reason}", file=sys.stderr)
            episodes = [rescale_episode(episode, rescales) for episode in episodes]
            joints = ulap_options.relative_joints(relative, absolute, spec.joint_names or data.names("action"), spec)
            embeddings = ulap_options.instructions(instructions) if instructions else None
            variant = Variant(list(cameras) or None, None, horizon, previous_frames, joints, embeddings)
            device, frozen = ulap_options.device(device), load_encoder(**given(name=encoder, side=image_size))
        with display.console.status("Checking the dataset's units against the policy"):
            _check_units(episodes, rescales, spec, data.policy, target)
        bundle = build_bundle(
            [episode.to_trajectory(spec.executed_steps, previous_frames=previous_frames) for episode in episodes],
            spec,
            frozen,
            recipe=Recipe(**given(epochs=epochs, batch=batch, learning_rate=learning_rate, seed=seed)),
            variant=variant,
            device=device,
            work=work or out.with_name(out.name + ".work"),
            int8_error=int8_error,
        )
        bundle.save(out)
        (report := out.with_name(out.name + ".html")).write_bytes(bundle.report or b"")
    result = {"bundle": str(out), "report": str(report), "hash": file_hash(out), **bundle.manifest.model_dump()}
    result["skipped_episodes"] = skipped
    print(json.dumps(result, indent=2)) if as_json else display.show_training(result)


def _check_units(
    episodes: "list[Episode]",
    rescales: "dict[Dimension, Rescale]",
    spec: "PolicySpec",
    recorded_spec: "PolicySpec | None",
    target: "TargetPolicy | None",
) -> None:
    from baton_ulap.units import check_agreement, check_ranges

    if recorded_spec and recorded_spec.fingerprint == spec.fingerprint and not rescales:
        return  # this policy received these states and output these actions
    exempt = {dimension for dimension, rescale in rescales.items() if rescale.is_identity}
    check_ranges(episodes, spec, exempt)
    if target:
        with target.open_inference() as infer:
            check_agreement(episodes, spec, infer, exempt)


@app.command()
def publish(
    bundle: Annotated[str, typer.Argument(help="A bundle's file, or the start of a stored one's hash.")],
    robot: Annotated[list[str] | None, typer.Option(help="Only to this robot. Repeatable.", show_default="all")] = None,
    shadow: Annotated[bool, typer.Option(help="It runs beside calls, reports how it differs, and never acts.")] = False,
    url: Url = LOCAL_URL,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Store a predictor in the coordinator. Robots fetch it, and take it up at their next episode."""
    with plain_errors():
        from baton_cli import display, display_fleet
        from baton_client import Predictor

        admin, path = Admin(url, data_dir), Path(bundle).expanduser()
        if path.exists() or bundle.strip("0123456789abcdef"):
            with display.console.status("Checking and uploading"):
                Predictor(path, "cpu")
                bundle = admin.request("POST", "/predictors", params={"name": path.name}, content=path.read_bytes())[
                    "hash"
                ]
        result = admin.request("POST", f"/predictors/{bundle}/publish", json={"robots": robot, "shadow": shadow})
    print(json.dumps(result, indent=2) if as_json else f"Published {display_fleet.publication(result)}.")


@app.command("list")
def list_predictors(url: Url = LOCAL_URL, data_dir: DataDir = None, as_json: Json = False) -> None:
    """Show the stored predictors, who runs them, how they did in shadow, and every publication."""
    with plain_errors():
        from baton_cli import display_fleet

        admin = Admin(url, data_dir)
        result = admin.request("GET", "/predictors")
        result["robots"] = {
            robot["id"]: robot["predictors"]
            for robot in admin.request("GET", "/robots", params={"risks": False})["robots"]
        }
    print(json.dumps(result, indent=2)) if as_json else display_fleet.show_predictors(result)


@app.command()
def rollback(
    number: Annotated[int | None, typer.Argument(min=1, help="A publication.", show_default="the newest")] = None,
    url: Url = LOCAL_URL,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Undo a publication. At their next episode its robots return to what they would have had without it."""
    with plain_errors():
        from baton_cli import display_fleet

        result = Admin(url, data_dir).request("POST", "/predictors/rollback", json={"number": number})
    print(json.dumps(result, indent=2) if as_json else f"Rolled back {display_fleet.publication(result)}.")


@app.command()
def remove(
    hash: Annotated[str, typer.Argument(help="A stored predictor's hash, or its start.")],
    url: Url = LOCAL_URL,
    data_dir: DataDir = None,
) -> None:
    """Free the memory of a predictor that no robot is assigned. Its publications count as rolled back."""
    with plain_errors():
        from urllib.parse import quote

        Admin(url, data_dir).request("DELETE", f"/predictors/{quote(hash, safe='')}")
