"""Trains, calibrates, exports and assesses a predictor."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress
from torch import nn

from baton_client.bundle import Bundle, Manifest
from baton_client.messages import PolicySpec
from baton_ulap.assessment import Assessment, calibrate, export_error, rms, sample_inputs
from baton_ulap.data import Examples, Trajectory, make_examples, split
from baton_ulap.errors import TrainingError
from baton_ulap.export import OnRobot, to_onnx
from baton_ulap.features import Features
from baton_ulap.model import Sizes, Ulap
from baton_ulap.report import make_report
from baton_ulap.training import Recipe, Training
from baton_ulap.variant import Variant

INT8_ERROR = 0.05
_FP32_ERROR = 1e-3


def build_bundle(
    trajectories: Sequence[Trajectory],
    policy: PolicySpec,
    encoder: nn.Module,
    sizes: Sizes = Sizes(),
    recipe: Recipe = Recipe(),
    variant: Variant = Variant(),
    *,
    device: str = "cpu",
    work: Path | None = None,
    int8_error: float = INT8_ERROR,
) -> Bundle:
    """`encoder` stays frozen. It maps images (N, 3, height, width) in 0..1 to (N, tokens, width).

    `work` keeps features and checkpoints. An int8 graph is added if its actions differ from the exact ones by at most
    `int8_error` of their standard deviation, RMS.
    """
    manifest = _describe(trajectories, policy, encoder, variant)
    anchors, instructions = variant.anchors(policy), variant.instruction_table(manifest.tasks)
    episodes = split([trajectory for trajectory in trajectories if len(trajectory.usable(manifest))])
    with Progress(console=Console(stderr=True)) as progress:
        features = Features(encoder.eval().to(device), manifest, device, work and work / "features")
        training, validation, *test = (
            Examples.join(
                [
                    make_examples(t, features.of(t), manifest)
                    for t in progress.track(part, description=f"Encoding: {name}")
                ]
            )
            for name, part in episodes._asdict().items()
            if part
        )
        torch.manual_seed(recipe.seed)
        model = Ulap(manifest, sizes, training.views.shape[2:], anchors, instructions)
        model.units.fit(training.state, training.target, training.known)
        run = Training(model.to(device), training, validation, recipe, work and work / "runs")
        bar = progress.add_task("Training", total=recipe.epochs, completed=len(run.losses))
        for done in run.run():
            latest = f", validation loss {run.losses[-1][1]:.4f}" if run.losses else ""
            progress.update(bar, completed=done, description=f"Epoch {int(np.ceil(done))} of {recipe.epochs}{latest}")

        bar = progress.add_task("Calibrating and exporting", total=None)
        banks = calibrate(model, training, Examples.join([validation, *test]), len(manifest.tasks))
        assessment, on_robot = Assessment.of(model.cpu(), banks, (validation, *test)[-1]), OnRobot(encoder, model)
        exact, quantised = to_onnx(on_robot, manifest, int8=int8_error > 0)
        inputs = sample_inputs(episodes.validation + episodes.test, manifest)
        with torch.no_grad():
            expected = torch.cat(
                [on_robot(*inputs.rows(rows)[:4])[0] for rows in torch.arange(len(inputs.task)).split(8)]
            )
        if not (error := export_error(exact, inputs, expected, assessment.spread)) <= _FP32_ERROR:
            raise TrainingError(f"encoder: its ONNX export differs from it by {error:.1%}; choose another")
        int8 = None
        if quantised:
            error = export_error(quantised, inputs, expected, assessment.spread)
            int8 = {"error": error, "limit": int8_error, "kept": error <= int8_error}
        progress.update(bar, total=1, completed=1)

    facts = {
        "encoder": getattr(encoder, "name", type(encoder).__name__),
        "parameters": _count(model),
        "frozen_parameters": _count(encoder),
        "episodes": {part: len(held) for part, held in episodes._asdict().items()},
        "recipe": asdict(recipe),
        "best_epoch": run.best_epoch,
        "assessed_on": "test" if test else "validation",
        "error": rms(assessment.errors[:, : manifest.steps]),
        "error_of_repeating": rms(assessment.holding_errors[:, : manifest.steps]),
        "int8": int8,
    }
    manifest = manifest.model_copy(update={"training": facts})
    report = make_report(manifest, assessment, run.losses, policy.joint_names)
    return Bundle(manifest, exact, banks, quantised if int8 and int8["kept"] else None, report)


def _describe(trajectories: Sequence[Trajectory], policy: PolicySpec, encoder: nn.Module, variant: Variant) -> Manifest:
    if not trajectories:
        raise TrainingError("episodes: expected some, got none")
    held = [camera for camera in policy.cameras if all(camera in t.images for t in trajectories)]
    cameras = variant.cameras or [c for c in policy.cameras if c in held or c not in policy.optional_cameras]
    if not set(cameras) <= set(held):
        raise TrainingError(f"cameras: expected {list(cameras)} in both the policy and the episodes, got {held}")
    size = variant.image_size or getattr(encoder, "image_size", None) or trajectories[0].images[cameras[0]].shape[1:3]
    manifest = variant.manifest(policy, sorted({t.prompt for t in trajectories}), dict.fromkeys(cameras, size))
    for prompt in manifest.tasks:
        if not any(len(t.usable(manifest)) for t in trajectories if t.prompt == prompt):
            raise TrainingError(f"episodes: those of {prompt!r} have no frame after their first {manifest.steps} ticks")
    return manifest


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
