"""Reads the episodes of a LeRobot dataset for a policy, and skips those that are unusable."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from lerobot.utils.constants import ACTION, OBS_STATE
from pyarrow import parquet

from baton_client.messages import PolicySpec
from baton_client.wire import Floats
from baton_ulap.dataset_index import DatasetIndex, EpisodeFiles, wrap_read_errors
from baton_ulap.episode import Episode
from baton_ulap.errors import TrainingError

POLICY_FILE = "meta/baton-policy.json"
SUCCESS, LOCAL = "next.success", "baton.local"
_COLUMNS = (OBS_STATE, ACTION, "episode_index", "task_index", SUCCESS, LOCAL)
_MAX_LISTED_REASONS = 3


class Selection(NamedTuple):
    episodes: list[Episode]
    skipped: dict[int, str]
    """The reason for each skipped episode, by its index in the dataset."""


class Dataset:
    def __init__(self, source: str) -> None:
        """`source` is a directory or a hub id."""
        self._index = DatasetIndex(source)
        self.fps: float = self._index.info.fps
        # Consecutive episodes of a v3 dataset share their files.
        self._read_columns = functools.lru_cache(maxsize=1)(_read_columns)
        self._read_duration_s = functools.cache(_read_duration_s)

    @property
    def policy(self) -> PolicySpec | None:
        """That which was served, if the dataset was made from recordings."""
        with wrap_read_errors(POLICY_FILE):
            path = self._index.root / POLICY_FILE
            return PolicySpec.model_validate_json(path.read_bytes(), extra="ignore") if path.exists() else None

    def names(self, feature: str) -> list[str] | None:
        description = self._index.info.features.get(feature, {})
        names = description.get("names")
        if isinstance(names, dict):  # as in {"motors": [...]}
            names = [name for group in names.values() if isinstance(group, list) for name in group]
        return list(names) if names and (len(names),) == tuple(description["shape"]) else None

    def select_episodes(
        self, policy: PolicySpec, cameras: Mapping[str, str | None], *, min_episodes_per_task: int = 2
    ) -> Selection:
        """Return the successful episodes, or all if the dataset has no outcomes.

        `cameras` are those that the dataset must have, each with the dataset's name if that differs. If it is empty,
        they are the policy's required cameras.
        Raises TrainingError if the dataset does not fit `policy`, or if more episodes are skipped than selected.
        """
        if policy.control_hz and abs(self.fps / policy.control_hz - 1) > 0.05:
            raise TrainingError(f"dataset: expected the policy's {policy.control_hz:g} frames a second, got {self.fps}")
        camera_keys = self._get_camera_keys(policy, cameras)
        self._require_size(OBS_STATE, policy.state_dim)
        self._require_size(ACTION, policy.action_dim)

        candidates, skipped = [], {}
        for files in self._index.episodes:
            try:
                if episode := self._read_episode(files, policy, camera_keys):
                    candidates.append(episode)
            except TrainingError as error:
                skipped[files.index] = str(error).removeprefix("dataset: ")
        episode_counts = Counter(episode.prompt for episode in candidates)
        for episode in candidates:
            if (count := episode_counts[episode.prompt]) < min_episodes_per_task:
                reason = f"expected at least {min_episodes_per_task} episodes of {episode.prompt!r}, got {count}"
                skipped[episode.files.index] = reason
        episodes = [episode for episode in candidates if episode.files.index not in skipped]

        if len(skipped) > len(episodes):
            reasons = "; ".join(f"episode {index}: {skipped[index]}" for index in sorted(skipped)[:_MAX_LISTED_REASONS])
            total = len(skipped) + len(episodes)
            raise TrainingError(f"dataset: {len(skipped)} of {total} episodes are unusable; {reasons}")
        if not episodes:
            raise TrainingError(f"dataset: expected successful episodes, but {SUCCESS} is never true")
        return Selection(episodes, dict(sorted(skipped.items())))

    def _get_camera_keys(self, policy: PolicySpec, requested: Mapping[str, str | None]) -> dict[str, str]:
        available = self._index.camera_keys
        by_name = {key.removeprefix("observation.").removeprefix("images."): key for key in available}
        if not requested.keys() <= policy.cameras.keys():
            raise TrainingError(f"camera: expected some of the policy's {list(policy.cameras)}, got {list(requested)}")
        required = [camera for camera in policy.cameras if camera not in policy.optional_cameras]
        keys = {camera: by_name[camera] for camera in policy.cameras if camera in by_name}
        for camera in requested or required:
            name = requested.get(camera) or camera
            if (key := by_name.get(name, name)) not in available:
                remedy = "choose or rename cameras with --camera POLICY'S=DATASET'S"
                raise TrainingError(f"dataset: expected the camera {name!r}, got {list(by_name)}; {remedy}")
            keys[camera] = key
        return keys

    def _require_size(self, feature: str, expected: int) -> None:
        description = self._index.info.features.get(feature)
        size = int(np.prod(description["shape"])) if description else "none"
        if size != expected:
            raise TrainingError(f"dataset: expected {expected} values of {feature}, as the policy has, got {size}")

    def _read_episode(self, files: EpisodeFiles, policy: PolicySpec, camera_keys: dict[str, str]) -> Episode | None:
        """Return None for a failed episode. Raises TrainingError with the reason to skip an unusable one."""
        with wrap_read_errors(files.data_path):
            table = self._read_columns(files.data_path)
            rows = np.flatnonzero(table["episode_index"] == files.index)
            if len(rows) != files.frame_count:
                raise TrainingError(f"expected {files.frame_count} frames in {files.data_path}, got {len(rows)}")
            if SUCCESS in table and not table[SUCCESS][rows].any():
                return None
            if len(rows) <= policy.executed_steps:
                raise TrainingError(
                    f"expected more frames than executed_steps={policy.executed_steps}, got {len(rows)}"
                )
            prompts = sorted({self._index.prompts.get(int(task), "") for task in np.unique(table["task_index"][rows])})
            if len(prompts) != 1 or not prompts[0].strip():
                raise TrainingError(f"expected one non-empty task, got {prompts}")
            states = self._to_vectors(OBS_STATE, table[OBS_STATE][rows], policy.state_dim, policy.state_names)
            actions = self._to_vectors(ACTION, table[ACTION][rows], policy.action_dim, policy.joint_names)
            local = table[LOCAL][rows].ravel().astype(bool) if LOCAL in table else None
        for key in files.videos.keys() & camera_keys.values():
            self._require_video(files, key)
        return Episode(files, self.fps, camera_keys, prompts[0], states, actions, local)

    def _to_vectors(self, feature: str, values: Any, size: int, policy_names: Sequence[str] | None) -> Floats:
        """Reorder the columns to `policy_names`, if the dataset has the same names."""
        vectors: Floats = np.stack(values).reshape(len(values), size).astype(np.float32)
        if len(invalid := np.flatnonzero(~np.isfinite(vectors).all(1))):
            raise TrainingError(f"expected finite {feature}, got {vectors[invalid[0]].tolist()} at frame {invalid[0]}")
        dataset_names = self.names(feature)
        if policy_names and dataset_names and set(dataset_names) == set(policy_names):
            return vectors[:, [dataset_names.index(name) for name in policy_names]]
        return vectors

    def _require_video(self, files: EpisodeFiles, key: str) -> None:
        video = files.videos[key]
        with wrap_read_errors(video.path):
            duration_s = self._read_duration_s(video.path)
        last_frame_s = video.start_s + (files.frame_count - 1) / self.fps
        if duration_s < last_frame_s + 0.5 / self.fps:
            raise TrainingError(f"expected a frame at {last_frame_s:.2f} s, but {video.path} lasts {duration_s:.2f} s")


def _read_columns(path: Path) -> dict[str, Any]:
    """Return one array for each column. A column of vectors is an object array."""
    file = parquet.ParquetFile(path)
    table = file.read([name for name in _COLUMNS if name in file.schema_arrow.names])
    columns = {name: table[name].to_numpy() for name in table.column_names}
    for name in columns.keys() - {OBS_STATE, ACTION}:
        if columns[name].dtype == object:  # some writers store a scalar as a list of length 1
            columns[name] = np.concatenate(columns[name])
    return columns


def _read_duration_s(path: Path) -> float:
    with av.open(path) as container:
        duration = container.duration
    return duration / av.time_base if duration else float("inf")
