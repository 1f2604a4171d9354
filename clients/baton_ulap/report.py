"""One self-contained page on how a predictor was trained, and how it does on held-out episodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from baton_client.bundle import Manifest
from baton_report import PLOT_STYLE, image, page, table
from baton_ulap.assessment import Assessment, rms

_ERROR = "RMS error ÷ the actions' spread"
_SHOWN_JOINTS, _SHOWN_CHUNKS = 8, 40


def make_report(
    manifest: Manifest, assessment: Assessment, losses: Sequence[Sequence[float]], joints: Sequence[str] | None
) -> bytes:
    facts, steps, tasks = manifest.training, manifest.steps, assessment.examples.task.numpy()
    int8 = facts["int8"]
    cameras = ", ".join(f"{name} ({height}×{width})" for name, (height, width) in manifest.cameras.items())
    about = {
        "Policy": manifest.policy_fingerprint,
        "Encoder": facts["encoder"],
        "Parameters": f"{facts['parameters']:,} trained, {facts['frozen_parameters']:,} frozen",
        "Reads": f"{cameras}{', now and a chunk ago' * manifest.previous_frames}; the state; {steps} executed actions",
        "Predicts": f"{manifest.horizon} steps of {manifest.action_dim} actions",
        "Episodes": ", ".join(f"{count} {part}" for part, count in facts["episodes"].items()),
        "Best epoch": f"{facts['best_epoch']} of {len(losses)}",
        "int8": "not tried"
        if int8 is None
        else ("kept" if int8["kept"] else "left out") + ": {error:.1%} error, of {limit:.1%} allowed".format(**int8),
    }
    by_task = [
        (prompt, rows.sum(), *(f"{rms(e[rows, :steps]):.3f}" for e in (assessment.errors, assessment.holding_errors)))
        for task, prompt in enumerate(manifest.tasks)
        if (rows := tasks == task).any()
    ]
    with rc_context(PLOT_STYLE):
        names = joints or [f"action {index}" for index in range(manifest.action_dim)]
        plots = image(_overview(assessment, losses, steps)), image(_chunks(assessment, names, steps))
    body = f"""{table(about.items())}
<h2>On the {facts["assessed_on"]} episodes</h2>
<p>Errors are over the {steps} steps that a robot executes, as a share of the actions' standard deviation. They are open
loop: run the predictor in shadow, and then on a few robots, before you trust it.</p>
{table(by_task, ("Task", "Examples", "Predictor", "Repeating the last action"))}
<p>{plots[0]}<h2>Predicted chunks beside what was executed</h2><p>{plots[1]}"""
    return page("ULAP training report", body).encode()


def _overview(assessment: Assessment, losses: Sequence[Sequence[float]], steps: int) -> Figure:
    figure = Figure((10, 3.2), layout="constrained", label="Loss by epoch, and error by step and by risk")
    axes: Any = figure.subplots(1, 3)
    by_epoch, by_step, by_risk = axes
    by_epoch.plot(np.arange(1, len(losses) + 1), losses, label=["training", "validation"], marker=".", markersize=3)
    by_epoch.set(xlabel="Epoch", ylabel="Smooth-L1 loss", ylim=(0, None))
    for label, errors in (("predictor", assessment.errors), ("repeating", assessment.holding_errors)):
        known = np.flatnonzero(np.isfinite(errors).any(0))
        by_step.plot(known + 1, [rms(errors[:, step]) for step in known], label=label, marker=".")
    by_step.set(xlabel="Step of the chunk", ylabel=_ERROR, ylim=(0, None))
    for axis in (by_epoch, by_step):
        axis.legend(frameon=False)
        axis.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    fifths = np.minimum(assessment.risks * 5, 4).astype(int)
    held = np.unique(fifths)
    by_risk.bar((held + 0.5) / 5, [rms(assessment.errors[fifths == fifth, :steps]) for fifth in held], 0.18)
    by_risk.set(xlabel="Risk", ylabel=_ERROR, xlim=(0, 1))
    return figure


def _chunks(assessment: Assessment, names: Sequence[str], steps: int) -> Figure:
    """Examples are in the order of their episodes, so these are the first few episodes end to end."""
    examples, shown = assessment.examples, names[:_SHOWN_JOINTS]
    rows = np.arange(0, len(examples.task), max(1, steps // 4))[: max(4, _SHOWN_CHUNKS * 8 // steps)]
    known = np.pad(examples.known.numpy()[rows, :steps], ((0, 0), (0, 1)))  # a gap after each chunk
    figure = Figure((10, 0.6 + 1.1 * len(shown)), layout="constrained", label="Predicted and executed actions")
    axes: Any = figure.subplots(len(shown), sharex=True, squeeze=False)
    for joint, (name, axis) in enumerate(zip(shown, axes[:, 0], strict=True)):
        for label, colour, chunks in (
            ("executed", "0.6", examples.target.numpy()),
            ("predicted", "C0", assessment.actions),
        ):
            values = np.pad(chunks[rows, :steps, joint], ((0, 0), (0, 1)))
            axis.plot(np.where(known, values, np.nan).ravel(), color=colour, label=label, linewidth=1.3)
        axis.set_ylabel(name, rotation=0, ha="right")
    axes[-1, 0].set(xlabel="Chunks, end to end", xticks=[])
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False)
    return figure
