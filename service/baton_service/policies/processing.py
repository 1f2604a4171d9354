"""The checkpoint's own pre- and post-processing, run by LeRobot, a batch at a time."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from lerobot import processor
from lerobot.configs import FeatureType
from lerobot.policies.factory import make_pre_post_processors
from lerobot.utils.constants import ACTION, OBS_STATE
from torch import Tensor

from baton_client.messages import check_offsets
from baton_client.wire import Floats
from baton_service.errors import SetupError, Untuned
from baton_service.policies import statistics
from baton_service.policies.cameras import Camera, as_declared, listed_cameras, untrained_optional
from baton_service.policies.checkpoint import Checkpoint
from baton_service.policies.constant_state import ConstantStateStep
from baton_service.policies.load_errors import explained
from baton_service.policies.training_dataset import read_frame_sizes
from baton_service.value_ranges import estimate_range

_NORMALISING = (processor.NormalizerProcessorStep, processor.UnnormalizerProcessorStep)
_MASKS_CAMERAS = {"smolvla", "pi0", "pi05", "pi0_fast", "xvla"}


def load_pipelines(checkpoint: Checkpoint, device: str) -> tuple[Any, Any]:
    with explained(
        f"cannot load the processors in {checkpoint.folder}; copy the checkpoint's policy_*processor files there, "
        "or make them for an old checkpoint with `python -m lerobot.processor.migrate_policy_normalization`"
    ):
        before, after = make_pre_post_processors(
            checkpoint.config, checkpoint.folder, preprocessor_overrides={"device_processor": {"device": device}}
        )
    if group := checkpoint.settings.statistics:
        statistics.choose_group([s for s in (*before.steps, *after.steps) if isinstance(s, _NORMALISING)], group)
    return before, after


class Processing:
    """For one thread and one batch at a time: relative actions keep the batch's states from `before` to `after`."""

    # These leave images as they are and treat each row alone, so images can go straight to the device.
    image_free_steps: ClassVar[set[str]] = {
        "AbsoluteActionsProcessorStep",
        "AddBatchDimensionProcessorStep",
        "DeviceProcessorStep",
        "NewLineTaskProcessorStep",
        "NormalizerProcessorStep",
        "Pi05PrepareStateTokenizerProcessorStep",
        "Pi0NewLineProcessor",
        "RelativeActionsProcessorStep",
        "RenameObservationsProcessorStep",
        "TokenizerProcessorStep",
        "UnnormalizerProcessorStep",
    }
    needed_steps: ClassVar[tuple[type, ...]] = (*_NORMALISING, processor.TokenizerProcessorStep)

    def __init__(self, checkpoint: Checkpoint, device: str = "cpu") -> None:
        config, settings = checkpoint.config, checkpoint.settings
        if config.robot_state_feature is None or config.action_feature is None or not config.image_features:
            raise SetupError(f"config.json must list {OBS_STATE}, a camera and {ACTION} among its features")
        self.extra_inputs: dict[str, tuple[int, ...]] = {
            key: tuple(feature.shape)
            for key, feature in config.input_features.items()
            if key != OBS_STATE and key not in config.image_features
        }
        """The shapes of the inputs that config.json lists and robots do not send. No tuned family reads them."""
        self.before, self.after = load_pipelines(checkpoint, device)
        self.notes: list[str] = [f"The model does not read {key}: leave it out." for key in self.extra_inputs]
        self.parts: dict[str, Any] = {}
        """`state_parts` and `action_parts`, if the checkpoint records them."""
        self.state_range: tuple[list[float], list[float]] | None = None
        self._known: dict[str, list[int]] = {}
        self.state_dim: int = config.robot_state_feature.shape[0]
        self.action_dim: int = config.action_feature.shape[0]
        self.fixed_aspect, self.continuity = False, True
        # Diffusion Policy reads a time axis even with one observation. Other families' history stops the load.
        self._requires_time_axis: bool = config.type == "diffusion"
        self.frame_offsets, self.state_offsets = self._read_offsets(config)
        self._tokenizing = self.step(processor.TokenizerProcessorStep)
        self.max_tokens: int | None = self._tokenizing and self._tokenizing.max_length
        relative = self.step(processor.RelativeActionsProcessorStep)
        self.relative = bool(relative and relative.enabled)

        renaming = self.step(processor.RenameObservationsProcessorStep)
        cameras = listed_cameras(config.image_features, renaming.rename_map if renaming else {})
        if config.type in _MASKS_CAMERAS:
            normaliser = self.step(processor.NormalizerProcessorStep)
            cameras = untrained_optional(cameras, normaliser.stats if normaliser else ())
            self.notes += [f"The training data had no camera {c.name}: leave it out." for c in cameras if c.optional]
        elif settings.optional_cameras:
            raise SetupError(f"optional_cameras: expected none, as {config.type} cannot do without a camera")
        if not settings.camera_size and (sizes := read_frame_sizes(checkpoint.folder)) is not None:
            cameras = self._apply_dataset_sizes(cameras, sizes)
        self.cameras = as_declared(self._in_order(cameras), settings)
        self._normalises_images = self._image_free = False
        self.action_range = self._check_statistics()

    def step(self, kind: type) -> Any:
        return next((step for step in (*self.before.steps, *self.after.steps) if isinstance(step, kind)), None)

    def _read_offsets(self, config: Any) -> tuple[list[int], list[int]]:
        """Return the tick offsets of the frames and of the states that the model was trained on."""
        if not self._requires_time_axis:
            return [0], [0]
        with explained("config.json: n_obs_steps"):
            offsets = check_offsets(config.observation_delta_indices)
        return offsets, offsets

    def build_batch(self, images: Sequence[Tensor | None], state: Tensor, fields: dict[str, Any]) -> dict[str, Any]:
        """Run the preprocessor for LeRobot's model, with `fields` such as the task.

        `images` are (B, 3, H, W) in 0..1, in the order of `Request.images`. `state` is (B, *state_shape).
        """
        observation = dict(fields)
        for index, camera in enumerate(self.cameras):
            if frames := [frame for frame in images[index :: len(self.cameras)] if frame is not None]:
                has_time_axis = self._requires_time_axis or len(frames) > 1
                observation[camera.key] = torch.stack(frames, 1) if has_time_axis else frames[0]
        observation[OBS_STATE] = state.reshape(len(state), -1, self.state_dim) if self._requires_time_axis else state
        return self._preprocess(observation)

    def _preprocess(self, observation: dict[str, Any]) -> dict[str, Any]:
        return dict(self.before(observation))

    def _in_order(self, cameras: list[Camera]) -> list[Camera]:
        return cameras

    def _apply_dataset_sizes(self, cameras: list[Camera], sizes: dict[str, tuple[int, int]]) -> list[Camera]:
        """A fine-tune's config.json lists its base's frame sizes, and LeRobot trains on the dataset's."""
        if not sizes:
            self.notes.append(
                "The camera sizes come from config.json and may be those of its base model, since the training "
                "dataset is unavailable. If the training frames had another size, give it with --camera-size."
            )
        # A camera that the dataset lacks takes the size of the first one that it has.
        default = next((sizes[camera.key] for camera in cameras if camera.key in sizes), None)
        return [dataclasses.replace(c, size=sizes.get(c.key) or default or c.size) for c in cameras]

    def _check_statistics(self) -> tuple[list[float], list[float]] | None:
        """Returns the actions' training range in the robot's units, where that is known."""
        normaliser, unnormaliser = (self.step(kind) for kind in _NORMALISING)
        if normaliser is None or unnormaliser is None:
            return None
        sizes = [statistics.require(normaliser, camera.feature, FeatureType.VISUAL) for camera in self.cameras]
        self._normalises_images = any(sizes)
        if (size := statistics.require(normaliser, OBS_STATE, FeatureType.STATE)) not in (None, 1, self.state_dim):
            self.notes.append(f"config.json lists {self.state_dim} state values, but the training data had {size}.")
            self.state_dim = size or self.state_dim
        if (size := statistics.require(unnormaliser, ACTION, FeatureType.ACTION)) not in (None, 1, self.action_dim):
            raise SetupError(
                f"config.json gives {ACTION!r} {self.action_dim} values but its statistics have {size}; "
                "set the shape in config.json to what the policy was trained on"
            )
        self.state_range = estimate_range(normaliser.stats, OBS_STATE, self.state_dim)
        self.continuity = size is None or ACTION in normaliser.stats
        return self.estimate_action_range()

    def estimate_action_range(self) -> tuple[list[float], list[float]] | None:
        """Return the training range of `action_dim` actions in the robot's units, or None without statistics."""
        steps = filter(None, map(self.step, _NORMALISING))
        stats = {key: entry for step in steps for key, entry in step.stats.items()}  # the unnormalizer's win
        action_range = estimate_range(stats, ACTION, self.action_dim)
        if not (action_range and self.relative):
            return action_range
        if self.state_range is None or self.state_dim < self.action_dim:
            return None
        # The statistics are of offsets, so the range is that of the states, widened by theirs.
        is_relative = self.step(processor.RelativeActionsProcessorStep)._build_mask(self.action_dim)
        low, high = np.array(action_range) + np.where(is_relative, np.array(self.state_range)[:, : self.action_dim], 0)
        return low.tolist(), high.tolist()

    def guard_constant_state(self) -> None:
        """Give the model the training value of each state value that was constant in training."""
        normalizer = self.step(processor.NormalizerProcessorStep)
        if normalizer and (guard := ConstantStateStep.from_normalizer(normalizer, self.state_dim)):
            steps = list(self.before.steps)
            steps.insert(next(index for index, step in enumerate(steps) if step is normalizer), guard)
            self.before.steps = steps
            self.notes.append(
                f"The state values at indices {guard.get_indices()} were constant or nearly constant in training, "
                "so the model gets them clamped to their training range."
            )

    def bypass_images(self) -> None:
        """Readies it for a family's own pass, which takes images by another way. Raises Untuned if it cannot."""
        if missing := [kind.__name__ for kind in self.needed_steps if self.step(kind) is None]:
            raise SetupError(f"the processors have no {missing[0]}; save them again with `make_pre_post_processors`")
        for step in (*self.before.steps, *self.after.steps):
            if type(step).__name__ not in self.image_free_steps:
                raise Untuned(f"its processors hold a {type(step).__name__}")
        if self._normalises_images:
            raise Untuned("it normalises its images")
        self.before.steps = [step for step in self.before.steps if step is not self._tokenizing]
        self._image_free = True

    def model_inputs(
        self, states: Sequence[Floats], prompts: Sequence[str], actions: Tensor | None = None
    ) -> tuple[Tensor, list[list[int]], Tensor | None]:
        """Each request's normalized states, concatenated oldest first; its tokens; and `actions` as in training."""
        observation = {OBS_STATE: torch.from_numpy(np.stack(states)), "task": list(prompts), ACTION: actions}
        batch = self._preprocess(observation)
        state, texts = self._state_and_texts(batch)
        # Most fleets repeat a few prompts, so remember those of the last batch.
        self._known = {text: self._known.get(text) or self._tokens(text) for text in set(texts)}
        return state, [self._known[text] for text in texts], batch[ACTION]

    def _state_and_texts(self, batch: dict[str, Any]) -> tuple[Tensor, list[str]]:
        return batch[OBS_STATE], batch["task"]

    def _tokens(self, text: str) -> list[int]:
        return list(self._tokenizing.input_tokenizer.encode(text, verbose=False))

    def robot_actions(self, actions: Tensor) -> Floats:
        """From the model's normalised actions to the robot's units."""
        return np.asarray(self.after(actions).cpu(), dtype=np.float32)

    def count_tokens(self, prompt: str) -> int:
        """The most that this prompt can take, whatever the state: π0.5 writes the state into it."""
        if self._tokenizing is None:
            return 0
        far_out = {OBS_STATE: torch.full((1, self.state_dim), 1e9), "task": [prompt]}
        frames = {camera.key: torch.zeros(1, 3, *camera.size) for camera in self.cameras if not self._image_free}
        transition = self.before.to_transition({**frames, **far_out})
        for step in itertools.takewhile(lambda step: step is not self._tokenizing, self.before.steps):
            transition = step(transition)
        return len(self._tokens(self._tokenizing.get_task(transition)[0]))
