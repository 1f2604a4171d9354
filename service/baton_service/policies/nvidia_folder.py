"""Reads and validates a GR00T N1.7 directory saved by NVIDIA's code, and describes it as LeRobot's config."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.groot.configuration_groot import GrootConfig
from lerobot.policies.groot.processor_groot import N1_7_EMBODIMENT_MAPPING
from lerobot.utils.constants import ACTION, OBS_IMAGES, OBS_STATE
from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from baton_client.messages import Offsets
from baton_service.errors import SetupError
from baton_service.policies.nvidia_groups import POSE_SIZES, Array, GroupCodec, JointGroup, Scaling
from baton_service.policies.nvidia_schema import (
    ActionConfig,
    GroupStatistics,
    Modalities,
    ModelConfig,
    ProcessorFile,
    ProcessorOptions,
)
from baton_service.settings import PolicySettings
from baton_service.validation import explain

STATISTICS, _PROCESSOR, _MODEL, _EMBODIMENT_IDS = (
    f"{name}.json" for name in ("statistics", "processor_config", "config", "embodiment_id")
)


class ImageGeometry(NamedTuple):
    """The arguments of LeRobot's `GrootN17VLMEncodeStep`."""

    image_target_size: list[int]
    image_crop_size: list[int] | None = None
    shortest_image_edge: int | None = None
    crop_fraction: float | None = None


class NvidiaEmbodiment:
    """One embodiment of an NVIDIA directory. Raises SetupError, naming the field, for what Baton cannot serve."""

    def __init__(self, directory: Path, tag: str | None) -> None:
        if missing := [name for name in (STATISTICS, _PROCESSOR) if not (directory / name).is_file()]:
            raise SetupError(
                f"{directory} has no {missing[0]}; copy the files of the training run's `processor` directory there"
            )
        self.model = _read_file(directory / _MODEL, ModelConfig)
        self.options = _read_file(directory / _PROCESSOR, ProcessorFile).processor_kwargs
        statistics = _read_file(directory / STATISTICS, dict[str, dict[str, dict[str, Any]]])
        tags = sorted(statistics.keys() & self.options.modality_configs.keys())
        self.tag = tag or (tags[0] if len(tags) == 1 else "")
        if self.tag not in tags:
            raise SetupError(f"embodiment: expected one of {tags}, got {tag or 'nothing'}")
        self._statistics = statistics[self.tag]
        self._field = f"{_PROCESSOR}: modality_configs.{self.tag}"
        self.modalities = _validate(self.options.modality_configs[self.tag], Modalities, self._field)
        self.horizon = len(self.modalities.action.delta_indices)
        self.frame_offsets, self.state_offsets = (
            _validate(getattr(self.modalities, kind).delta_indices, Offsets, f"{self._field}.{kind}.delta_indices")
            for kind in ("video", "state")
        )
        self.image_geometry = _get_image_geometry(self.options)
        state_groups = self._read_state_groups()
        self.codec = GroupCodec(
            state_groups,
            self._read_action_groups({group.name: group.columns for group in state_groups}),
            clip_outliers=self.options.clip_outliers,
            exclude_state=self.options.exclude_state or self.modalities.state.exclude_state,
        )
        self.state_dim: int = state_groups[-1].columns.stop
        self.action_dim: int = self.codec.action_groups[-1].columns.stop
        self._check_model()
        self._check_embodiment_id(directory / _EMBODIMENT_IDS)

    @property
    def signed_gripper_index(self) -> int | None:
        """The action that is served as LIBERO's -1 (open) or 1 (close), where the data had 1 (open) to 0 (close)."""
        for group in self.codec.action_groups:
            if (self.tag, group.name, len(group.low)) == ("libero_sim", "gripper", 1):
                return group.columns.start if 0 <= group.low[0] < 0.5 < group.high[0] <= 1 else None
        return None

    def _read_state_groups(self) -> list[JointGroup]:
        modality, groups, start = self.modalities.state, [], 0
        angle_keys = modality.sin_cos_embedding_keys if self.options.apply_sincos_state_encoding else None
        for name in modality.modality_keys:
            low, high = self._read_statistics("state", name, ("min", "max"))
            is_angle, is_mean_std = (name in (keys or ()) for keys in (angle_keys, modality.mean_std_embedding_keys))
            scaling = None if is_angle else self._read_scaling("state", name, len(low), is_mean_std=is_mean_std)
            groups.append(JointGroup(name, slice(start, start + len(low)), low, high, scaling))
            start += len(low)
        return groups

    def _read_action_groups(self, state_columns: dict[str, slice]) -> list[JointGroup]:
        modality, groups, start = self.modalities.action, [], 0
        if modality.delta_indices != list(range(self.horizon)):  # a robot executes one action at each tick
            raise SetupError(
                f"{self._field}.action.delta_indices: expected consecutive steps from 0, got {modality.delta_indices}"
            )
        configs = modality.action_configs or [ActionConfig()] * len(modality.modality_keys)
        if len(configs) != len(modality.modality_keys):
            raise SetupError(
                f"{self._field}.action.action_configs: expected one for each of {modality.modality_keys}, "
                f"got {len(configs)}"
            )
        for name, config in zip(modality.modality_keys, configs, strict=True):
            low, high = self._read_statistics("action", name, ("min", "max"))
            is_relative = config.rep == "RELATIVE" and self.options.use_relative_action
            is_mean_std = name in (modality.mean_std_embedding_keys or ())
            kind = "relative_action" if is_relative else "action"
            scaling = self._read_scaling(kind, name, len(low), is_mean_std=is_mean_std)
            reference = self._get_reference(name, len(low), config, state_columns) if is_relative else ()
            groups.append(JointGroup(name, slice(start, start + len(low)), low, high, scaling, *reference))
            start += len(low)
        return groups

    def _get_reference(
        self, name: str, size: int, config: ActionConfig, state_columns: dict[str, slice]
    ) -> tuple[slice, str | None]:
        """Return the state columns that the action group `name` is relative to, and its pose format if any."""
        field = f"{self._field}.action.action_configs ({name})"
        candidates = [key for key, columns in state_columns.items() if columns.stop - columns.start == size]
        if (state_key := config.state_key or name) not in candidates:
            raise SetupError(
                f"{field}: state_key: expected a state group of {size} values, one of {candidates}, got {state_key!r}"
            )
        if config.type == "EEF" and POSE_SIZES.get(config.format) != size:
            raise SetupError(
                f"{field}: format: expected XYZ_ROT6D with 9 values or XYZ_ROTVEC with 6, "
                f"got {config.format} with {size}"
            )
        return state_columns[state_key], config.format if config.type == "EEF" else None

    def _read_scaling(self, kind: str, name: str, size: int, *, is_mean_std: bool) -> Scaling:
        if is_mean_std:
            return Scaling.from_mean_std(*self._read_statistics(kind, name, ("mean", "std"), size))
        # Relative actions are scaled by min and max, whatever `use_percentiles` says.
        ends = ("q01", "q99") if self.options.use_percentiles and kind != "relative_action" else ("min", "max")
        return Scaling.from_interval(*self._read_statistics(kind, name, ends, size))

    def _read_statistics(self, kind: str, name: str, pair: tuple[str, str], size: int | None = None) -> list[Array]:
        field = f"{STATISTICS}: {self.tag}.{kind}.{name}"
        entry = _validate(self._statistics.get(kind, {}).get(name, {}), GroupStatistics, field)
        size = size or len(entry.min) or 1
        shapes = [(size,), (self.horizon, size)] if kind == "relative_action" else [(size,)]
        for statistic in pair:
            values = getattr(entry, statistic)
            if (shape := np.array(values, object).shape) not in shapes:
                received = "nothing" if values is None else shape
                raise SetupError(f"{field}.{statistic}: expected shape {' or '.join(map(str, shapes))}, got {received}")
        return [np.array(getattr(entry, statistic)) for statistic in pair]

    def _check_model(self) -> None:
        model = self.model
        angle_count = sum(len(group.low) for group in self.codec.state_groups if group.scaling is None)
        minimums = {
            "max_state_dim": self.state_dim + (0 if self.codec.exclude_state else angle_count),
            "max_action_dim": self.action_dim,
            "action_horizon": self.horizon,
        }
        for field, minimum in minimums.items():
            if (value := getattr(model, field)) < minimum:
                raise SetupError(f"{_MODEL}: {field}: expected at least {minimum} for {self.tag}, got {value}")
        if bool(model.strict_action_padding_mask) != (expected := bool(self.options.strict_action_padding_mask)):
            raise SetupError(
                f"{_MODEL}: strict_action_padding_mask: expected {expected} as in {_PROCESSOR}, got {not expected}; "
                "use the files of one training run"
            )
        if model.use_alternate_vl_dit and not model.diffusion_model_cfg.get("interleave_self_attention"):
            raise SetupError(
                f"{_MODEL}: diffusion_model_cfg.interleave_self_attention: expected true with use_alternate_vl_dit, "
                "got false"
            )

    def _check_embodiment_id(self, path: Path) -> None:
        """LeRobot would replace a damaged file with its own table, and select another robot's weights."""
        ids = _read_file(path, dict[str, NonNegativeInt]) if path.exists() else N1_7_EMBODIMENT_MAPPING
        if self.tag not in ids:
            raise SetupError(f"embodiment: expected one of {sorted(ids)}, got {self.tag}, which {path.name} lacks")
        if ids[self.tag] >= (count := self.model.max_num_embodiments):
            raise SetupError(f"{path.name}: {self.tag}: expected an index below {count}, got {ids[self.tag]}")


def read_config(folder: Path, settings: PolicySettings) -> Any:
    embodiment = NvidiaEmbodiment(folder, settings.embodiment)
    options, model = embodiment.options, embodiment.model
    if settings.camera_size is None and options.use_albumentations and not options.letter_box_transform:
        raise SetupError(
            "camera_size: this policy keeps its frames' aspect ratio, and the directory does not record it; "
            "give the height and width of the training frames, as in --camera-size 480x640"
        )
    camera = PolicyFeature(FeatureType.VISUAL, (3, *(settings.camera_size or embodiment.image_geometry[0])))
    config = GrootConfig(
        base_model_path=str(folder),
        embodiment_tag=embodiment.tag,
        input_features={
            OBS_STATE: PolicyFeature(FeatureType.STATE, (embodiment.state_dim,)),
            **{f"{OBS_IMAGES}.{key}": camera for key in embodiment.modalities.video.modality_keys},
        },
        output_features={ACTION: PolicyFeature(FeatureType.ACTION, (embodiment.action_dim,))},
        device="cpu",
    )
    # Set afterwards, because the constructor takes some sizes for an older model's defaults and changes them.
    config.max_state_dim, config.max_action_dim = model.max_state_dim, model.max_action_dim
    config.chunk_size = config.n_action_steps = embodiment.horizon
    return config


def _get_image_geometry(options: ProcessorOptions) -> ImageGeometry:
    def require_size(field: str, reason: str) -> list[int]:
        if (size := getattr(options, field)) is None:
            raise SetupError(f"{_PROCESSOR}: {field}: expected a height and width as {reason}, got null")
        return list(size)

    sizes = ("image_target_size", "image_crop_size")
    if not options.use_albumentations:  # `shortest_image_edge` and `crop_fraction` are then unused
        target, crop = (require_size(field, "use_albumentations is false") for field in sizes)
        return ImageGeometry(target, crop)
    edge = options.shortest_image_edge or require_size("image_target_size", "shortest_image_edge is null")[0]
    if (fraction := options.crop_fraction) is None:
        target, crop = (require_size(field, "crop_fraction is null") for field in sizes)
        fraction = crop[0] / target[0]
    return ImageGeometry([edge, edge], shortest_image_edge=edge, crop_fraction=fraction)


def _read_file[Value](path: Path, schema: type[Value]) -> Value:
    return _validate(json.loads(path.read_bytes()), schema, path.name)


def _validate[Value](value: object, schema: type[Value], field: str) -> Value:
    try:
        return TypeAdapter(schema).validate_python(value)
    except ValidationError as error:
        message = f"{field}: {explain(error.errors())}"
        if any(entry["type"] == "extra_forbidden" for entry in error.errors()):
            message += ". Baton rejects a field that it does not implement; delete it only if it cannot affect actions"
        raise SetupError(message) from error
