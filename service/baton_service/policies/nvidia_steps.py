"""Pipeline steps that replace LeRobot's where they differ from NVIDIA's processor."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lerobot.policies.groot import processor_groot as groot
from lerobot.processor import ProcessorStep, TransitionKey
from lerobot.utils.constants import OBS_STATE
from torch import Tensor, nn
from torchvision.transforms.v2 import functional

from baton_service.policies.nvidia_folder import NvidiaEmbodiment
from baton_service.policies.nvidia_groups import Array, GroupCodec


class _Step(ProcessorStep):  # type: ignore[misc]
    def transform_features(self, features: Any) -> Any:
        return features


def _to_array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


@dataclass
class NormalizeGroupsStep(_Step):
    codec: GroupCodec
    state: Array = field(init=False)
    """The last batch's states in robot units, which relative actions are added to."""

    def __call__(self, transition: Any) -> Any:
        observation = transition[TransitionKey.OBSERVATION]
        self.state = _to_array(observation[OBS_STATE])
        normalized = torch.from_numpy(self.codec.normalize_state(self.state)).to(observation[OBS_STATE])
        transition = {**transition, TransitionKey.OBSERVATION: {**observation, OBS_STATE: normalized}}
        if (actions := transition.get(TransitionKey.ACTION)) is not None:
            targets = self.codec.normalize_actions(_to_array(actions), self.state)
            transition[TransitionKey.ACTION] = torch.from_numpy(targets).to(actions)
        return transition


@dataclass
class UnnormalizeGroupsStep(_Step):
    normalize_step: NormalizeGroupsStep
    signed_gripper_index: int | None

    def __call__(self, transition: Any) -> Any:
        source = self.normalize_step
        actions = source.codec.unnormalize_actions(_to_array(transition[TransitionKey.ACTION]), source.state)
        if (index := self.signed_gripper_index) is not None:
            actions[..., index] = -np.sign(2 * actions[..., index] - 1)
        return {**transition, TransitionKey.ACTION: torch.from_numpy(actions).float()}


class AngleEncoding(nn.Module):
    """Replaces each sine and cosine group of a normalized state with its sines followed by its cosines."""

    source_columns: Tensor
    is_sine: Tensor
    is_cosine: Tensor

    def __init__(self, codec: GroupCodec) -> None:
        super().__init__()
        features = [
            (column, function == "sin", function == "cos")
            for group in codec.state_groups
            for function in (["identity"] if group.scaling or codec.exclude_state else ["sin", "cos"])
            for column in range(group.columns.start, group.columns.stop)
        ]
        for name, values in zip(("source_columns", "is_sine", "is_cosine"), zip(*features, strict=True), strict=True):
            self.register_buffer(name, torch.tensor(values))

    def forward(self, state: Tensor) -> Tensor:
        values = state[..., self.source_columns]
        return torch.where(self.is_sine, values.sin(), torch.where(self.is_cosine, values.cos(), values))


@dataclass
class EncodeAnglesStep(_Step):
    """For LeRobot's model. Baton's own pass applies `encoding` itself."""

    encoding: AngleEncoding

    def __call__(self, transition: Any) -> Any:
        observation = transition[TransitionKey.OBSERVATION]
        state = self.encoding(observation[OBS_STATE].cpu()).to(observation[OBS_STATE])
        return {**transition, TransitionKey.OBSERVATION: {**observation, OBS_STATE: state}}


class BilinearEncodeStep(groot.GrootN17VLMEncodeStep):  # type: ignore[misc]
    """For `use_albumentations: false`. LeRobot's step resizes bicubically, and crops by `crop_fraction`."""

    def transform_images(self, images: Tensor) -> Tensor:
        """uint8 (N, 3, height, width) to (N, 3, *image_target_size)."""
        if self.letter_box_transform:
            rows, columns = (max(images.shape[-2:]) - side for side in images.shape[-2:])
            images = functional.pad(images, [columns // 2, rows // 2, columns - columns // 2, rows - rows // 2])
        cropped = functional.center_crop(functional.resize(images, self.image_target_size), self.image_crop_size)
        return torch.as_tensor(functional.resize(cropped, self.image_target_size))

    def _build_sample_images(self, video: Any, batch_size: int, target_device: torch.device | None) -> list[list[Any]]:
        samples = torch.as_tensor(video, device=target_device).flatten(1, 2).permute(0, 1, 4, 2, 3).contiguous()
        return [list(self.transform_images(images)) for images in samples]


def install_steps(before: Any, after: Any, embodiment: NvidiaEmbodiment) -> None:
    """Make the pipelines that LeRobot built for an NVIDIA directory compute what NVIDIA's processor does."""
    options, normalize = embodiment.options, NormalizeGroupsStep(embodiment.codec)
    steps = []
    for step in before.steps:
        if isinstance(step, groot.GrootN17PackInputsStep):  # it then only orders, pads and formats its inputs
            step.normalize_min_max, step.modality_config = False, None
            step.action_horizon = step.valid_action_horizon = embodiment.horizon
            steps += [normalize, EncodeAnglesStep(AngleEncoding(embodiment.codec)), step]
        elif isinstance(step, groot.GrootN17VLMEncodeStep):
            step_class = groot.GrootN17VLMEncodeStep if options.use_albumentations else BilinearEncodeStep
            steps.append(
                step_class(
                    model_name=options.model_name or embodiment.model.model_name,
                    use_albumentations=options.use_albumentations,
                    letter_box_transform=options.letter_box_transform,
                    **embodiment.image_geometry._asdict(),
                )
            )
        else:
            steps.append(step)
    before.steps = steps
    after.steps = [UnnormalizeGroupsStep(normalize, embodiment.signed_gripper_index)]
