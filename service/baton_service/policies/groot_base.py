"""Checks what a GR00T checkpoint is built on: its model version, its base model and its backbone."""

import json
import re
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from lerobot.utils.hub import split_hub_reference

from baton_service.errors import SetupError

# As in gr00t_n1, gr00t_n1_5, Gr00tN1d6 and GR00T-N1.5-3B.
_OLDER_VERSION = re.compile(r"gr00t[-_]?n1(?:[._d]([56])|-2b|$)", re.IGNORECASE)


def reject_older_version(directory: Path) -> None:
    """Raise SetupError if `directory` holds GR00T N1, N1.5 or N1.6, saved by NVIDIA's code or by LeRobot."""
    config = json.loads((directory / "config.json").read_bytes())
    name = config.get("model_type")
    if config.get("type") == "groot":
        name = "gr00t_n1_5" if config.get("tokenizer_assets_repo") else Path(str(config.get("base_model_path"))).name
    if match := _OLDER_VERSION.match(str(name)):
        version = f"N1.{match[1]}" if match[1] else "N1"
        raise SetupError(
            f"checkpoint: expected GR00T N1.7, got GR00T {version} in {directory}, which has another backbone. "
            "Fine-tune nvidia/GR00T-N1.7-3B on the same dataset, or serve this checkpoint with the code that trained it"
        )


def require_model_source(name: str, field: str, usual_name: str) -> None:
    """Raise SetupError if `name`, the value of `field`, is neither a directory nor in the form of a hub id."""
    if Path(name).is_dir():
        return
    try:
        validate_repo_id(str(split_hub_reference(name)[0]))
    except HFValidationError as error:
        raise SetupError(
            f"{field}: expected a hub id or a directory on this machine, got {name!r}, which is probably a path on "
            f"the training machine. Set it to that model's hub id (usually {usual_name}) or to a local copy"
        ) from error
