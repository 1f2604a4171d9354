"""One episode of a LeRobot dataset, whose frames are decoded on demand."""

import functools
import hashlib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lerobot.datasets.video_utils import decode_video_frames
from numpy.typing import NDArray
from PIL import Image
from pyarrow import parquet

from baton_client.wire import Floats, Pixels
from baton_ulap.data import Trajectory
from baton_ulap.dataset_index import EpisodeFiles, wrap_read_errors

STRIDE = 4  # the paper's
_FRAMES_PER_READ = 32


@dataclass(frozen=True)
class Episode:
    """States and actions are in the policy's order."""

    files: EpisodeFiles
    fps: float
    camera_keys: Mapping[str, str]
    """The dataset's feature for each of the policy's cameras."""
    prompt: str
    states: Floats  # (ticks, state_dim)
    actions: Floats  # (ticks, action_dim)
    local: NDArray[np.bool_] | None
    """(ticks,): true where a predictor chose the action."""

    def read_frames(self, camera: str, ticks: Sequence[int]) -> Pixels:
        """Return (len(ticks), height, width, 3) for ascending `ticks`."""
        key = self.camera_keys[camera]
        with wrap_read_errors(f"{key} of episode {self.files.index}"):
            if key not in self.files.videos:
                selected = [("episode_index", "=", self.files.index)]
                images = parquet.read_table(self.files.data_path, columns=[key], filters=selected)[key]
                encoded = [image["bytes"] for image in images.take(list(ticks)).to_pylist()]
                return np.stack([np.asarray(Image.open(io.BytesIO(data)).convert("RGB")) for data in encoded])
            video = self.files.videos[key]
            timestamps = video.start_s + np.asarray(ticks) / self.fps
            batches = [
                decode_video_frames(video.path, batch.tolist(), 0.4 / self.fps, "pyav", return_uint8=True)
                for batch in np.split(timestamps, range(_FRAMES_PER_READ, len(timestamps), _FRAMES_PER_READ))
            ]
            return torch.cat(batches).permute(0, 2, 3, 1).numpy()

    def read_observation(self, tick: int) -> dict[str, Any]:
        """Return what a robot would pass to `act` at `tick`."""
        images = {camera: self.read_frames(camera, [tick])[0] for camera in self.camera_keys}
        return {"images": images, "state": self.states[tick]}

    def to_trajectory(self, executed_steps: int, *, previous_frames: bool = False) -> Trajectory:
        """Sample every STRIDE-th tick after the first chunk, and with `previous_frames` those one chunk earlier."""
        sampled = np.arange(executed_steps, len(self.actions), STRIDE)
        if previous_frames:
            sampled = np.union1d(sampled, sampled - executed_steps)
        ticks = sampled.tolist()
        images = _LazyFrames({name: functools.partial(self.read_frames, name, ticks) for name in self.camera_keys})
        return Trajectory(self.prompt, self.actions, ticks, images, self.states[ticks], self.local, self._hash_files())

    def _hash_files(self) -> str:
        paths = [self.files.data_path, *(self.files.videos[key].path for key in self._get_video_keys())]
        versions = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        return hashlib.sha256(repr((self.files.index, self.camera_keys, versions)).encode()).hexdigest()

    def _get_video_keys(self) -> list[str]:
        return [key for key in self.camera_keys.values() if key in self.files.videos]


class _LazyFrames(Mapping[str, Pixels]):
    """Decodes on access, so an episode whose features are cached is never decoded."""

    def __init__(self, readers: Mapping[str, Callable[[], Pixels]]) -> None:
        self._readers = readers

    def __getitem__(self, camera: str) -> Pixels:
        return self._readers[camera]()

    def __contains__(self, camera: object) -> bool:
        return camera in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)
