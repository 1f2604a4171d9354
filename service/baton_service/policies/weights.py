"""Loads weights strictly. LeRobot's own loaders let missing ones pass, and π0.5's swallows every error."""

import contextlib
import copy
import io
from collections.abc import Iterator
from typing import Any

import torch
from lerobot.policies.factory import get_policy_class
from lerobot.policies.utils import rename_legacy_vision_model_keys
from transformers.initialization import no_init_weights

from baton_service.errors import SetupError
from baton_service.policies import untrained
from baton_service.policies.checkpoint import Checkpoint
from baton_service.policies.family import Family, Weights
from baton_service.policies.load_errors import explained


@contextlib.contextmanager
def _building() -> Iterator[None]:
    with explained("cannot build the model"), contextlib.redirect_stdout(io.StringIO()):
        yield


def _is_used(name: str) -> bool:
    """A policy never writes text, and a saved file holds a tied head under either name."""
    return "lm_head." not in name


def load_weights(checkpoint: Checkpoint, family: Family, device: torch.device, dtype: torch.dtype) -> Any:
    """LeRobot's module, for its weights alone: buffers that it computes itself stay empty.

    Saved weights stay on the host as they are. Random ones are drawn on `device`, in `dtype`.
    """
    config = copy.deepcopy(checkpoint.config)
    config.device = "meta"
    with _building(), torch.device("meta"):
        policy = (family.policy_class or get_policy_class(config.type))(config)
    expected = {name: tensor for name, tensor in policy.state_dict().items() if _is_used(name)}
    if checkpoint.untrained:
        weights = untrained.draw(expected, device, dtype)
    else:
        weights = _named_as(policy, family.rename(policy, checkpoint.read_tensors()))
        if checkpoint.adapter:
            # LeRobot builds the adapter's config, which may drop layers of the base, or add fully trained modules.
            weights = {
                n: tensor for n, tensor in (checkpoint.adapter.read_tensors() | weights).items() if n in expected
            }
        _refuse(
            checkpoint,
            missing=sorted(expected.keys() - weights.keys()),
            unexpected=sorted(weights.keys() - expected.keys()),
            wrongly_shaped=[n for n in expected if n in weights and weights[n].shape != expected[n].shape],
            **{"non-finite": [name for name, tensor in weights.items() if not tensor.isfinite().all()]},
        )
    policy.load_state_dict(weights, strict=False, assign=True)
    if checkpoint.adapter:
        checkpoint.adapter.merge(policy)
    return policy.eval().requires_grad_(False)


def _named_as(policy: Any, weights: Weights) -> Weights:
    rename_legacy_vision_model_keys(policy, weights, "")
    parameters = dict(policy.named_parameters(remove_duplicate=False))
    for name, parameter in parameters.items():
        if name.endswith("embed_tokens.weight") and name not in weights:
            tied = [other for other in weights if parameters.get(other) is parameter]
            weights.update((name, weights[other]) for other in tied)
    return {name: tensor for name, tensor in weights.items() if _is_used(name)}


def load_runnable(checkpoint: Checkpoint) -> Any:
    """LeRobot's module, loaded by its own class, which alone knows that family's older layouts."""
    config, usual = copy.deepcopy(checkpoint.config), get_policy_class(checkpoint.config.type)
    if checkpoint.has_nvidia_weights:
        with _building():
            return _finish_runnable(checkpoint, usual(config))

    class Blanked(usual):  # type: ignore[misc, valid-type]
        """Starts as NaN, so that what a loader skips shows."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            for name, tensor in self.state_dict(keep_vars=True).items():
                if isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point() and _is_used(name):
                    tensor.data.fill_(torch.nan)

    directory = checkpoint.weights_directory
    with explained(f"cannot load the weights in {directory}"), contextlib.redirect_stdout(io.StringIO()):
        policy = Blanked.from_pretrained(directory, config=config, strict=checkpoint.adapter is None)
    return _finish_runnable(checkpoint, policy)


def _finish_runnable(checkpoint: Checkpoint, policy: Any) -> Any:
    """Attach any adapter, unmerged as in LeRobot, and check that every weight that is used was loaded."""
    if checkpoint.adapter:
        checkpoint.adapter.attach(policy)
    weights = {n: w for n, w in policy.named_parameters() if _is_used(n) and ".original_module." not in n}
    _refuse(checkpoint, **{"missing or non-finite": [n for n, w in weights.items() if not w.isfinite().all()]})
    return policy.eval().requires_grad_(False)


def make_runnable(weights_only: Any) -> Any:
    """A module of LeRobot's that can run, around the very tensors of one from `load_weights`."""
    config = copy.deepcopy(weights_only.config)
    config.device = "cpu"
    with _building(), no_init_weights():
        policy = type(weights_only)(config)
    weights = {name: tensor for name, tensor in weights_only.state_dict().items() if _is_used(name)}
    policy.load_state_dict(weights, strict=False, assign=True)
    for module in policy.modules():
        if hasattr(module, "lm_head") and module.get_input_embeddings() is not None:
            module.lm_head.weight = module.get_input_embeddings().weight
    return policy.eval().requires_grad_(False)


def _refuse(checkpoint: Checkpoint, **faults: list[str]) -> None:
    found = [f"{len(names)} {fault.replace('_', ' ')} (first: {names[0]})" for fault, names in faults.items() if names]
    if found:
        raise SetupError(
            f"the weights in {checkpoint.weights_directory} do not fit {checkpoint.folder / 'config.json'}: "
            f"{'; '.join(found)}. Use the config and weights of one training step, saved by `policy.save_pretrained`."
        )
