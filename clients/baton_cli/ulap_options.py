"""Reads the options of `baton ulap train` that need more than a type."""

import json
import math
import os
from pathlib import Path
from typing import Any

from typer import BadParameter

from baton_cli.options import pairs
from baton_client import PolicySpec
from baton_ulap.dataset import Dataset
from baton_ulap.units import Dimension, Feature, Rescale


def require_folder(out: Path) -> None:
    if not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise BadParameter(f"expected a file in a folder that can be written to, got {out}", param_hint="--out")


def cameras(texts: list[str] | None) -> dict[str, str | None]:
    return {ours.strip(): theirs.strip() or None for ours, _, theirs in (text.partition("=") for text in texts or [])}


def parse_rescales(texts: list[str] | None, policy: PolicySpec, dataset: Dataset) -> dict[Dimension, Rescale]:
    """Parse `NAME=SCALE,OFFSET`, where NAME is `action.` or `state.` followed by a name or an index."""
    features: list[tuple[Feature, int, list[str] | None]] = [
        ("action", policy.action_dim, policy.joint_names or dataset.names("action")),
        ("state", policy.state_dim, policy.state_names or dataset.names("observation.state")),
    ]
    dimensions = {
        f"{feature}.{label}": Dimension(feature, column)
        for feature, size, names in features
        for labels in (names or [], range(size))
        for column, label in enumerate(labels)
    }
    rescales = {}
    for name, text in pairs("--rescale", texts).items():
        if name not in dimensions:
            raise BadParameter(f"expected one of {list(dimensions)}, got {name!r}", param_hint="--rescale")
        if dimensions[name] in rescales:
            raise BadParameter(f"expected {dimensions[name]} once, got it again as {name!r}", param_hint="--rescale")
        rescales[dimensions[name]] = _parse_rescale(name, text)
    return rescales


def _parse_rescale(name: str, text: str) -> Rescale:
    error = BadParameter(f"expected a nonzero scale and an offset for {name}, got {text!r}", param_hint="--rescale")
    try:
        scale, offset = map(float, text.split(","))
    except ValueError:
        raise error from None
    if not (scale and math.isfinite(scale) and math.isfinite(offset)):
        raise error
    return Rescale(scale, offset)


def relative_joints(
    relative: bool, absolute: list[str] | None, names: list[str] | None, policy: PolicySpec
) -> list[int]:
    if not relative:
        if absolute:
            raise BadParameter("expected --relative too", param_hint="--absolute")
        return []
    if not (names or absolute):
        raise BadParameter("expected the gripper's index, as the actions have no names", param_hint="--absolute")
    names = names or [str(index) for index in range(policy.action_dim)]
    kept = absolute or [name for name in names if "gripper" in name.lower()]
    if not set(kept) <= set(names):
        raise BadParameter(f"expected some of {names}, got {kept}", param_hint="--absolute")
    return [index for index, name in enumerate(names) if name not in kept]


def instructions(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise BadParameter(
            f"expected JSON from prompts to lists of numbers: {error}", param_hint="--instructions"
        ) from error


def device(name: str) -> str:
    import torch

    usable = ["cuda"] * torch.cuda.is_available() + ["cpu"]
    if name not in ("auto", *usable):
        raise BadParameter(f"expected auto or {' or '.join(usable)}, got {name!r}", param_hint="--device")
    return usable[0] if name == "auto" else name
