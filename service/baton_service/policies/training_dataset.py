"""Reads frame sizes from the dataset that a checkpoint was fine-tuned on. Its config.json keeps its base's sizes."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from lerobot.utils.constants import HF_LEROBOT_HOME
from lerobot.utils.feature_utils import dataset_to_policy_features

_INFO_PATH = "meta/info.json"


def read_frame_sizes(checkpoint_directory: Path) -> dict[str, tuple[int, int]] | None:
    """Return (height, width) by the dataset's camera key, or an empty dict if the dataset is unavailable.

    Returns None if train_config.json is missing, or names no base model.
    """
    if not (path := checkpoint_directory / "train_config.json").is_file():
        return None
    try:
        training = json.loads(path.read_bytes())
        if not training["policy"]["pretrained_path"]:
            return None
        features = dataset_to_policy_features(json.loads(_find_info(training["dataset"]).read_bytes())["features"])
    except Exception:  # serving does not need the dataset, and the hub raises many types
        return {}
    return {key: tuple(feature.shape[1:]) for key, feature in features.items() if len(feature.shape) == 3}


def _find_info(dataset: dict[str, Any]) -> Path:
    if dataset.get("root"):  # its repo_id may be a placeholder, which on the hub is someone else's dataset
        return Path(dataset["root"], _INFO_PATH)
    if (cached := Path(HF_LEROBOT_HOME, dataset["repo_id"], _INFO_PATH)).is_file():
        return cached
    return Path(hf_hub_download(dataset["repo_id"], _INFO_PATH, repo_type="dataset", revision=dataset.get("revision")))
