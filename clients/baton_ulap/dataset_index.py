"""Locates the files of each episode of a LeRobot v2 or v3 dataset. Nothing here writes to the dataset."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from lerobot.configs.video import is_depth_map
from lerobot.datasets.io_utils import load_tasks
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.utils import BackwardCompatibilityError, DatasetInfo
from pyarrow import parquet

from baton_ulap.errors import TrainingError


class ReadError(TrainingError):
    """A file of the dataset is missing or corrupt."""


@contextlib.contextmanager
def wrap_read_errors(subject: object) -> Iterator[None]:
    """Convert the unrelated exception types of LeRobot, Arrow, PyAV and the hub to a ReadError naming `subject`."""
    try:
        yield
    except TrainingError:
        raise
    except Exception as error:
        cause = str(error).strip()[:600] or type(error).__name__
        raise ReadError(f"dataset: cannot read {subject}: {cause}") from error


class VideoSegment(NamedTuple):
    path: Path
    start_s: float


@dataclass(frozen=True)
class EpisodeFiles:
    """In v3, several episodes share each file."""

    index: int
    frame_count: int
    data_path: Path
    videos: dict[str, VideoSegment]


class DatasetIndex:
    def __init__(self, source: str) -> None:
        """`source` is a directory or a hub id."""
        self.root = _resolve_root(source)
        self.info = _read_info(self.root)
        features = {key: feature for key, feature in self.info.features.items() if not is_depth_map(feature)}
        self.camera_keys = [key for key, feature in features.items() if feature["dtype"] in ("video", "image")]
        self._video_keys = [key for key in self.camera_keys if features[key]["dtype"] == "video"]
        self.prompts: dict[int, str] = {}
        self.episodes: list[EpisodeFiles] = []
        if self.info.codebase_version.startswith("v2"):
            self._read_v2_metadata()
        else:
            self._read_v3_metadata()
        if len(self.episodes) != self.info.total_episodes:
            raise TrainingError(
                f"dataset: expected the {self.info.total_episodes} episodes that meta/info.json counts, "
                f"got {len(self.episodes)} in {self.root / 'meta'}; its recording may have been cut short"
            )

    def _read_v2_metadata(self) -> None:
        with wrap_read_errors(path := self.root / "meta/tasks.jsonl"):
            self.prompts = {row["task_index"]: row["task"] or "" for row in _read_json_lines(path)}
        with wrap_read_errors(path := self.root / "meta/episodes.jsonl"):
            for row in _read_json_lines(path):
                index = row["episode_index"]
                location = {"episode_index": index, "episode_chunk": index // self.info.chunks_size}
                videos = {
                    key: VideoSegment(self.root / self.info.video_path.format(video_key=key, **location), 0.0)
                    for key in self._video_keys
                }
                data_path = self.root / self.info.data_path.format(**location)
                self.episodes.append(EpisodeFiles(index, row["length"], data_path, videos))

    def _read_v3_metadata(self) -> None:
        with wrap_read_errors(self.root / "meta/tasks.parquet"):
            indices = load_tasks(self.root)["task_index"]
            self.prompts = {int(index): prompt for prompt, index in indices.items() if isinstance(prompt, str)}
        for path in sorted(self.root.glob("meta/episodes/*/*.parquet")):
            with wrap_read_errors(f"{path}; its recording may have been cut short"):
                columns = [name for name in parquet.read_schema(path).names if not name.startswith("stats/")]
                self.episodes += map(self._locate_v3_files, parquet.read_table(path, columns=columns).to_pylist())

    def _locate_v3_files(self, row: dict[str, Any]) -> EpisodeFiles:
        def get_location(prefix: str) -> dict[str, int]:
            return {name: row[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}

        videos = {
            key: VideoSegment(
                self.root / self.info.video_path.format(video_key=key, **get_location(f"videos/{key}")),
                row[f"videos/{key}/from_timestamp"],
            )
            for key in self._video_keys
        }
        data_path = self.root / self.info.data_path.format(**get_location("data"))
        return EpisodeFiles(row["episode_index"], row["length"], data_path, videos)


def _resolve_root(source: str) -> Path:
    root = Path(source).expanduser()
    if root.exists():
        return root
    if source.count("/") != 1 or source.startswith(("/", ".", "~")):
        raise TrainingError(f"dataset: there is no directory {source}")
    with wrap_read_errors(f"{source!r}, which is not a directory, from the hub"):
        try:
            return Path(LeRobotDataset(source, video_backend="pyav").root)
        except (BackwardCompatibilityError, NotImplementedError):  # LeRobot's errors for v2.1 and v2.0
            return Path(snapshot_download(source, repo_type="dataset"))


def _read_info(root: Path) -> Any:
    path = root / "meta/info.json"
    if not path.is_file():
        remedy = "; make one from recordings with `baton ulap convert`" if any(root.rglob("*.episode")) else ""
        raise TrainingError(f"dataset: {root} has no meta/info.json, so it is not a LeRobot dataset{remedy}")
    with wrap_read_errors(path):
        stored = json.loads(path.read_bytes())
        if not (version := stored["codebase_version"]).startswith(("v2", "v3")):
            raise TrainingError(f"dataset: expected codebase_version v2.0, v2.1 or v3 in {path}, got {version}")
        # DatasetInfo.from_dict would log a warning for the fields that only v2 has.
        info = DatasetInfo(**{field.name: stored[field.name] for field in fields(DatasetInfo) if field.name in stored})
    if not info.total_episodes:
        raise TrainingError("dataset: expected episodes, got none")
    return info


def _read_json_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
