"""Finds a checkpoint, and reads its config and its tensors."""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

from lerobot.configs import PreTrainedConfig
from lerobot.policies.groot.configuration_groot import is_raw_groot_n1_7_checkpoint
from lerobot.policies.pretrained import PreTrainedPolicy
from safetensors.torch import load_file
from torch import Tensor

from baton_service.errors import SetupError
from baton_service.policies import nvidia_folder, untrained
from baton_service.policies.adapter import ADAPTER_CONFIG, Adapter
from baton_service.policies.checkpoint_files import find_checkpoint
from baton_service.policies.groot_base import reject_older_version
from baton_service.policies.load_errors import explained
from baton_service.settings import PolicySettings

_STEP_FIELDS = ("num_steps", "num_inference_steps", "num_inference_timesteps", "num_denoising_steps")


class Checkpoint:
    def __init__(self, settings: PolicySettings) -> None:
        self.settings = settings
        self.untrained = settings.checkpoint.startswith(untrained.PREFIX)
        if self.untrained:
            self._scratch = tempfile.TemporaryDirectory()
            self.folder = untrained.describe(settings.checkpoint, Path(self._scratch.name))
        else:
            self.folder = find_checkpoint(settings.checkpoint)
        reject_older_version(self.folder)
        self.from_nvidia: bool = is_raw_groot_n1_7_checkpoint(self.folder)
        with explained(f"cannot read {self.folder / 'config.json'}"):
            self.config: Any = (
                nvidia_folder.read_config(self.folder, settings)
                if self.from_nvidia
                else PreTrainedConfig.from_pretrained(self.folder, cli_overrides=["--device=cpu"])
            )
        if settings.embodiment not in (None, saved := getattr(self.config, "embodiment_tag", None)):
            expected = f"{saved!r}, which it was trained for" if saved else "none, as only GR00T has them"
            raise SetupError(f"embodiment: expected {expected}, got {settings.embodiment!r}")
        uses_adapter = self.config.use_peft or not any(self.folder.glob("model*.safetensors"))
        self.adapter = Adapter(self.folder) if uses_adapter and (self.folder / ADAPTER_CONFIG).is_file() else None
        self.weights_directory = self.adapter.base_directory if self.adapter else self.folder
        self.has_nvidia_weights: bool = is_raw_groot_n1_7_checkpoint(self.weights_directory)
        self._prepare_for_serving()

    def _prepare_for_serving(self) -> None:
        config = self.config
        # The checkpoint holds every weight, so of what it was built on only the sizes and the tokenizer are needed.
        unwanted = {"load_vlm_weights": False, "pretrained_backbone_weights": None, "trust_remote_code": False}
        for field, value in {**unwanted, "compile_model": False, "rtc_config": None}.items():
            if hasattr(config, field):
                setattr(config, field, value)
        for directory in (self.folder, self.weights_directory):
            if getattr(config, "vlm_model_name", None) and (backbone := directory / config.vlm_model_name).is_dir():
                config.vlm_model_name = str(backbone)
        if self.adapter and self.has_nvidia_weights:
            config.base_model_path = str(self.weights_directory)
        if steps := self.settings.steps:
            if not (fields := [field for field in _STEP_FIELDS if hasattr(config, field)]):
                raise SetupError(f"steps: expected none, as {config.type} takes no denoising steps, got {steps}")
            setattr(config, fields[0], steps)
        for field in _STEP_FIELDS:
            step_count = getattr(config, field, None)
            if step_count is not None and step_count < 1:  # the noise would be returned as actions
                raise SetupError(f"{field} in {self.folder / 'config.json'}: expected at least 1, got {step_count}")

    def read_tensors(self) -> dict[str, Tensor]:
        """Return the policy's weights, or those of its base if it is an adapter."""
        directory = self.weights_directory
        with explained(f"cannot load the weights in {directory}; download or copy the whole checkpoint again"):
            files = PreTrainedPolicy._resolve_weight_files(str(directory))
            return {name: tensor for file in files for name, tensor in load_file(file).items()}

    def fingerprint(self) -> str:
        """Covers the weights and the chosen statistics, and is the same wherever the folder is."""
        paths, parts = sorted(self.folder.glob("*.safetensors")), []
        if self.adapter:  # the base's own statistics are not used
            paths += sorted(self.weights_directory.glob("model*.safetensors"))
            parts.append(json.dumps(self.adapter.options, sort_keys=True))
        for path in [*paths, self.folder / nvidia_folder.STATISTICS] if self.from_nvidia else paths:
            with path.open("rb") as file:
                parts.append(hashlib.file_digest(file, "sha256").hexdigest())
        choices = (self.settings.statistics, self.from_nvidia and self.config.embodiment_tag)
        return hashlib.sha256(json.dumps(parts + [choice for choice in choices if choice]).encode()).hexdigest()
