"""A LoRA adapter that LeRobot's PEFT training saved, applied to its base policy by peft."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from baton_service.errors import SetupError
from baton_service.policies.checkpoint_files import find_checkpoint
from baton_service.policies.load_errors import explained

ADAPTER_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEY_PREFIX = "base_model.model."
_SUPPORTED_FIELDS = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("bias", "lora_bias", "fan_in_fan_out"),
}
_IGNORED_FIELDS = {  # none of these changes an output at inference
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size"),
}
# These leave the base weights unchanged, or change them in a way that peft repeats exactly on loading.
_REPRODUCIBLE_INITIALIZERS = (True, False, "gaussian", "orthogonal", "pissa", "olora")
_MERGE_ADVICE = "merge it with peft's `merge_and_unload()`, and save the result with `save_pretrained`"


class Adapter:
    def __init__(self, directory: Path) -> None:
        """Find or download the base policy. Raises SetupError for a variant that Baton does not implement."""
        self._directory = directory
        config = json.loads((directory / ADAPTER_CONFIG).read_bytes())
        _check_variant(config, directory / ADAPTER_CONFIG)
        self.options: dict[str, Any] = {
            field: sorted(value) if isinstance(value, list) else value  # peft saves sets in any order
            for field, value in sorted(config.items())
            if field in _SUPPORTED_FIELDS
        }
        """The fields of adapter_config.json that affect actions."""
        if not (directory / _WEIGHTS).is_file():
            raise SetupError(f"{directory} has no {_WEIGHTS}; copy it there. Baton does not load pickled .bin files")
        with explained(
            f"cannot load the adapter's base; correct base_model_name_or_path in {directory / ADAPTER_CONFIG}",
            nested=True,
        ):
            self.base_directory = _find_base(config, directory)

    def read_tensors(self) -> dict[str, Tensor]:
        """Return the adapter's tensors. Those of `modules_to_save` have their names in the base policy."""
        return {
            name.removeprefix(_KEY_PREFIX): tensor for name, tensor in load_file(self._directory / _WEIGHTS).items()
        }

    def attach(self, policy: Any) -> Any:
        """Add the adapter's layers to `policy` in place, as LeRobot does, and return peft's wrapper."""
        import peft  # it takes seconds to import

        with explained(f"the adapter in {self._directory} does not fit its base, {self.base_directory}"):
            wrapper = peft.get_peft_model(policy, peft.LoraConfig(**self.options))
            tensors = load_file(self._directory / _WEIGHTS)
            # peft only warns of a missing tensor, and ignores an extra one.
            expected = peft.get_peft_model_state_dict(wrapper, save_embedding_layers=False)
            faults = {
                "missing": sorted(expected.keys() - tensors.keys()),
                "non-finite": [name for name, tensor in tensors.items() if not tensor.isfinite().all()],
            }
            if not faults["missing"]:
                load_result: Any = peft.set_peft_model_state_dict(wrapper, tensors)
                faults["unexpected"] = load_result.unexpected_keys
            for fault, names in faults.items():
                if names:
                    raise ValueError(f"{_WEIGHTS} has {len(names)} {fault} tensors (first: {names[0]})")
        return wrapper

    def merge(self, policy: Any) -> None:
        """Add the adapter to the weights of `policy`, so that it has no cost at inference."""
        from peft.tuners.lora import LoraLayer

        wrapper = self.attach(policy)
        for module in wrapper.modules():
            if isinstance(module, LoraLayer):  # in bf16, a small update would be rounded away
                module.to(torch.float32)  # type: ignore[attr-defined]
        with explained(f"cannot merge the adapter in {self._directory}"):
            wrapper.merge_and_unload()


def _check_variant(config: dict[str, Any], path: Path) -> None:
    if (method := config.get("peft_type")) != "LORA":
        raise SetupError(f"{path}: peft_type: expected 'LORA', got {method!r}; {_MERGE_ADVICE}")
    if (initializer := config.get("init_lora_weights", True)) not in _REPRODUCIBLE_INITIALIZERS:
        expected = f"one of {list(_REPRODUCIBLE_INITIALIZERS)}"
        raise SetupError(f"{path}: init_lora_weights: expected {expected}, got {initializer!r}; {_MERGE_ADVICE}")
    for field, value in config.items():
        if value and field not in _SUPPORTED_FIELDS | _IGNORED_FIELDS:
            raise SetupError(
                f"{path}: {field}: expected none, as Baton does not implement it, got {value!r}; {_MERGE_ADVICE}"
            )


def _find_base(config: dict[str, Any], adapter_directory: Path) -> Path:
    if not (name := config.get("base_model_name_or_path")):
        raise SetupError(f"expected a directory or a hub id, got {name!r}")
    # A relative path starts at the trainer's working directory, which is usually a parent of its output.
    for parent in (adapter_directory, *adapter_directory.parents):
        if (parent / name / "config.json").is_file():
            return find_checkpoint(str(parent / name))
    return find_checkpoint(name, config.get("revision"))
