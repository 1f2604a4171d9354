"""GR00T's processors, less the step that runs Qwen's whole processor on every call."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from lerobot.policies.groot import processor_groot as groot
from lerobot.policies.groot.configuration_groot import GROOT_N1_7_BACKBONE_MODEL, GROOT_N1_7_BASE_MODEL
from lerobot.policies.groot.utils import config_value, prepare_n1_7_language_batch, read_json
from lerobot.utils.constants import ACTION, OBS_STATE
from torch import Tensor, nn
from torchvision.transforms.v2 import InterpolationMode, functional

from baton_client.messages import Resize, Size
from baton_client.wire import Floats
from baton_service.errors import SetupError
from baton_service.policies import nvidia_steps
from baton_service.policies.cameras import Camera
from baton_service.policies.checkpoint import Checkpoint
from baton_service.policies.frames import to_planes
from baton_service.policies.groot_base import require_model_source
from baton_service.policies.load_errors import explained
from baton_service.policies.nvidia_folder import NvidiaEmbodiment
from baton_service.policies.processing import Processing
from baton_service.value_ranges import estimate_range

_MAX_TOKENS = 128  # the model has no limit of its own, and each length takes CUDA graphs
_GEOMETRY = ("image_crop_size", "image_target_size", "shortest_image_edge", "crop_fraction", "letter_box_transform")
_MARK = "PROMPT"


class GrootProcessing(Processing):
    image_free_steps: ClassVar[set[str]] = Processing.image_free_steps | {
        "GrootActionUnpackUnnormalizeStep",
        "GrootN17ActionDecodeStep",
        "GrootN17PackInputsStep",
        "GrootN17VLMEncodeStep",
        "BilinearEncodeStep",
        "EncodeAnglesStep",
        "NormalizeGroupsStep",
        "UnnormalizeGroupsStep",
    }
    needed_steps = ()
    max_tokens: int

    def __init__(self, checkpoint: Checkpoint, device: str = "cpu") -> None:
        tag = checkpoint.config.embodiment_tag
        self._nvidia = NvidiaEmbodiment(checkpoint.folder, tag) if checkpoint.from_nvidia else None
        self.signed_gripper_index: int | None = None
        """The action that is served as -sign(2g - 1), LIBERO's convention, where the model predicts g in 0..1."""
        super().__init__(checkpoint, device)
        if self._nvidia:
            nvidia_steps.install_steps(self.before, self.after, self._nvidia)
            if language := self._nvidia.modalities.language:
                self.parts["language_key"] = language.modality_keys[0]
        self.parts["signed_gripper_index"] = self.signed_gripper_index
        angles = self.step(nvidia_steps.EncodeAnglesStep)
        self.angle_encoding: nn.Module = angles.encoding if angles else nn.Identity()
        """From the state that `model_inputs` returns to the one that the model reads."""
        is_strict = self._nvidia and self._nvidia.model.strict_action_padding_mask
        self.unpadded_shape = (checkpoint.config.chunk_size, self.action_dim) if is_strict else None
        """The (steps, action_dim) of a chunk, if the model was trained with all other actions masked."""
        pack, encode = self._pack, self.step(groot.GrootN17VLMEncodeStep)
        if pack.embodiment_tag not in pack.embodiment_mapping:  # LeRobot would take another robot's weights
            raise SetupError(
                f"embodiment: expected one of {sorted(pack.embodiment_mapping)}, got {pack.embodiment_tag}"
            )
        self.embodiment: int = pack.embodiment_mapping[pack.embodiment_tag]
        _check_model_sources(checkpoint, encode.model_name)
        encode.trust_remote_code, encode.device = False, device
        with explained(
            f"cannot load the tokenizer of {encode.model_name}. If that model is gated, accept its licence on the hub "
            "and run `hf auth login` or set HF_TOKEN. Otherwise set `model_name` in the checkpoint's JSON files to a "
            "hub id or a local copy"
        ):
            self.image_processor, self._tokenizer = encode.proc.image_processor, encode.proc.tokenizer
        self._encode, self.max_tokens = encode, _MAX_TOKENS
        self._geometry = {field: getattr(encode, field) for field in _GEOMETRY}
        self.fixed_aspect = encode.use_albumentations and not encode.letter_box_transform
        if len({camera.size for camera in self.cameras}) > 1:
            raise SetupError("camera_size: GR00T's cameras must all have one size; give that of the training frames")

        # One real pass shows the layout that every request has: a run of images, the prompt, a closing.
        frames = {camera.key: torch.zeros(3, *camera.size) for camera in self.cameras}
        formalize, pack.formalize_language = pack.formalize_language, False
        probe = self.before({**frames, OBS_STATE: torch.zeros(self.state_dim), "task": _MARK})
        pack.formalize_language = formalize
        tokens, self._grids = probe["input_ids"][0].cpu(), probe["image_grid_thw"].cpu()
        end = int((tokens == self._tokenizer.convert_tokens_to_ids("<|vision_end|>")).nonzero()[-1]) + 1
        self._head, said = tokens[:end], len(self._tokenizer.encode(_MARK, add_special_tokens=False))
        self._closing: list[int] = tokens[end + said :].tolist()
        height, width = (self._grids[0, 1:] * self.image_processor.patch_size).tolist()
        self.image_size = (height, width)
        self.frame_repeats = len(self._grids) // (len(self.cameras) * len(self.frame_offsets))
        """Above 1 for a LeRobot fine-tune of a base with frame history: LeRobot trains on copies of one frame."""
        if self.frame_repeats > 1:
            self.notes.append(f"The model reads {self.frame_repeats} copies of each frame, as LeRobot trained it.")

    @property
    def _pack(self) -> Any:
        return self.step(groot.GrootN17PackInputsStep)

    def _read_offsets(self, config: Any) -> tuple[list[int], list[int]]:
        return (self._nvidia.frame_offsets, self._nvidia.state_offsets) if self._nvidia else ([0], [0])

    def _preprocess(self, observation: dict[str, Any]) -> dict[str, Any]:
        """LeRobot's steps take one state. The current one goes last, because relative actions keep the last."""
        if len(self.state_offsets) == 1:
            return super()._preprocess(observation)
        *earlier_states, current_state = observation[OBS_STATE].unbind(1)
        packed = [self.before({OBS_STATE: state, "task": observation["task"]})["state"] for state in earlier_states]
        batch = super()._preprocess({**observation, OBS_STATE: current_state})
        return {**batch, "state": torch.cat([*packed, batch["state"]], 1)}

    def _in_order(self, cameras: list[Camera]) -> list[Camera]:
        by_feature = {camera.feature: camera for camera in cameras}
        return [by_feature[feature] for feature in self._pack._ordered_image_keys(by_feature)]

    def _check_statistics(self) -> tuple[list[float], list[float]] | None:
        if self._nvidia:
            self.signed_gripper_index = self._nvidia.signed_gripper_index
            groups = {"state": self._nvidia.codec.state_groups, "action": self._nvidia.codec.action_groups}
            ranges = {kind: {g.name: {"min": g.low, "max": g.high} for g in groups[kind]} for kind in groups}
            stats = self._join_groups(ranges)
        else:
            stats = self._check_lerobot_statistics()
        self.state_range = estimate_range(stats, OBS_STATE, self.state_dim)
        action_range = estimate_range(stats, ACTION, self.action_dim)
        if action_range and (index := self.signed_gripper_index) is not None:
            action_range[0][index], action_range[1][index] = -1, 1
        return action_range

    def _check_lerobot_statistics(self) -> dict[str, Any]:
        """Return the statistics of the state and of the absolute actions, for a checkpoint saved by LeRobot."""
        pack, flat_decoding = self._pack, self.step(groot.GrootActionUnpackUnnormalizeStep)
        for step, key in ((pack, OBS_STATE), (flat_decoding or pack, ACTION)):
            if not {"min", "max"} <= (step.stats or {}).get(key, {}).keys():
                raise SetupError(f"the checkpoint has no min and max for {key!r}; fine-tune it on your robot's data")
        if (size := len(pack.stats[OBS_STATE]["min"])) != self.state_dim:
            raise SetupError(f"config.json lists {self.state_dim} state values but its statistics have {size}")
        if flat_decoding:
            if flat_decoding.libero_gripper_action and self.action_dim >= 7:  # LeRobot's own condition
                self.signed_gripper_index = self.action_dim - 1
            return dict(pack.stats)

        decoding, modalities = self.step(groot.GrootN17ActionDecodeStep), pack.modality_config
        keys = {kind: modalities[kind]["modality_keys"] for kind in ("state", "action")}
        stats = self._join_groups({kind: {key: pack.raw_stats[kind][key] for key in keys[kind]} for kind in keys})
        # Where this is null, LeRobot trains on absolute actions, and its decoder would return them still normalized.
        configs = modalities["action"].get("action_configs") or []
        decoding.modality_config["action"]["action_configs"] = configs
        relative_types = {config_value(c.get("type")) for c in configs if config_value(c.get("rep")) == "relative"}
        if relative_types and not decoding.use_relative_action:  # LeRobot trains those groups as relative regardless
            raise SetupError(
                "policy_postprocessor.json: use_relative_action: expected true, as action_configs has a relative "
                "group, got false"
            )
        self.relative |= bool(relative_types)
        self.continuity = "eef" not in relative_types  # LeRobot can only decode those
        if decoding.action_decode_transform:
            sizes = self.parts["action_parts"]
            if sizes.get("gripper") != 1:
                raise SetupError(
                    f"config.json: action_decode_transform: expected an action group `gripper` of 1 value, got {sizes}"
                )
            self.signed_gripper_index = sum(list(sizes.values())[: keys["action"].index("gripper")])
        return stats

    def _join_groups(self, groups: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """Record the sizes of the state's and the action's joint groups, and return their concatenated ranges."""
        stats = {}
        for kind, key in (("state", OBS_STATE), ("action", ACTION)):
            sizes = self.parts[f"{kind}_parts"] = {name: len(entry["min"]) for name, entry in groups[kind].items()}
            self.notes.append(f"The {kind} is, in order: {', '.join(f'{name} ({n})' for name, n in sizes.items())}.")
            stats[key] = {end: np.concatenate([g[end] for g in groups[kind].values()]) for end in ("min", "max")}
        return stats

    def bypass_images(self) -> None:
        super().bypass_images()
        self._pack.video_modality_keys = None  # or it warns that the cameras are missing from each batch
        replaced = (groot.GrootN17VLMEncodeStep, nvidia_steps.EncodeAnglesStep)
        self.before.steps = [step for step in self.before.steps if not isinstance(step, replaced)]

    def layout(self) -> tuple[Tensor, Tensor]:
        """The tokens before the prompt, and the patch grid of each image among them."""
        return self._head, self._grids

    def fit_images(self, frames: Tensor, device: torch.device) -> Tensor:
        """Reads nothing that changes, so any thread may call it."""
        if self._encode.use_albumentations:  # OpenCV's area filter, which torch lacks
            fitted = [groot._transform_n1_7_image_for_vlm_albumentations(f, **self._geometry) for f in frames.numpy()]
            images = to_planes(torch.from_numpy(np.stack(fitted)), device)
        elif isinstance(self._encode, nvidia_steps.BilinearEncodeStep):
            images = self._encode.transform_images(to_planes(frames, device))
        else:
            planes = to_planes(frames, device).flatten(0, 1)
            images = groot._transform_n1_7_image_for_vlm_torch(planes, **self._geometry).unflatten(0, (-1, 3))
        return torch.div(functional.resize(images, list(self.image_size), InterpolationMode.BICUBIC), 255)

    def first_resize(self, trained: Size) -> Resize | None:
        encode = self._encode
        if encode.image_target_size is None:
            return None
        if isinstance(encode, nvidia_steps.BilinearEncodeStep):
            height, width = encode.image_target_size
            size = (max(height, width),) * 2 if encode.letter_box_transform else (height, width)
            return Resize(size=size, keep_aspect=encode.letter_box_transform, filter="bilinear")
        edge = encode.shortest_image_edge or encode.image_target_size[0]
        size = (edge, edge)
        if self.fixed_aspect:  # then the short side becomes `edge`
            size = (round(trained[0] * edge / min(trained)), round(trained[1] * edge / min(trained)))
        kind: Any = "area" if encode.use_albumentations else "bicubic"
        return Resize(size=size, keep_aspect=encode.letter_box_transform, filter=kind)

    def model_inputs(
        self, states: Sequence[Floats], prompts: Sequence[str], actions: Tensor | None = None
    ) -> tuple[Tensor, list[list[int]], Tensor | None]:
        if actions is not None and (index := self.signed_gripper_index) is not None:
            actions = actions.clone()
            actions[..., index] = (1 - actions[..., index]) / 2
        return super().model_inputs(states, prompts, actions)

    def _state_and_texts(self, batch: dict[str, Any]) -> tuple[Tensor, list[str]]:
        return batch["state"][..., : self.state_dim].flatten(1), batch["language"]

    def text_of(self, prompt: str) -> str:
        """As the backbone reads it."""
        (text,) = prepare_n1_7_language_batch(prompt, 1, formalize_language=self._pack.formalize_language)
        return str(text)

    def count_tokens(self, prompt: str) -> int:
        return len(self._tokens(self.text_of(prompt)))

    def save_processor(self, folder: Path) -> None:
        """Qwen's tokenizer, chat template and image settings."""
        self._encode.proc.save_pretrained(folder)

    def _tokens(self, text: str) -> list[int]:
        """Text that spells one of Qwen's special tokens stays text."""
        return [*self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True), *self._closing]


def _check_model_sources(checkpoint: Checkpoint, tokenizer_name: str) -> None:
    """A checkpoint names its base model and its backbone as the training machine did."""
    base = checkpoint.config.base_model_path
    require_model_source(base, f"{checkpoint.folder / 'config.json'}: base_model_path", GROOT_N1_7_BASE_MODEL)
    if backbone := read_json(Path(base, "config.json")).get("model_name"):
        require_model_source(backbone, f"{Path(base, 'config.json')}: model_name", GROOT_N1_7_BACKBONE_MODEL)
    file = checkpoint.folder / ("processor_config.json" if checkpoint.from_nvidia else "policy_preprocessor.json")
    require_model_source(tokenizer_name, f"{file}: model_name", GROOT_N1_7_BACKBONE_MODEL)
