"""Makes a LeRobot dataset of robots' recordings."""

import io
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import av.logging
import datasets
import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.utils.constants import ACTION, OBS_IMAGES, OBS_STATE
from PIL import Image
from rich.console import Console
from rich.progress import track

from baton_client.frames import stretch
from baton_client.messages import Size
from baton_client.observation import same_aspect
from baton_client.recording import SUFFIX, Header, Recording
from baton_ulap.dataset import LOCAL, POLICY_FILE, SUCCESS
from baton_ulap.errors import TrainingError

_FLAG = {"dtype": "bool", "shape": (1,), "names": None}


def convert(folders: Sequence[Path], out: Path, *, fps: int | None = None, video: bool = True) -> dict[str, Any]:
    """`out` appears only once it is whole. Returns what it holds."""
    paths = sorted({path for folder in folders for path in folder.rglob(f"*{SUFFIX}")}, key=lambda path: path.name)
    if not paths:
        raise TrainingError(f"recordings: expected {SUFFIX} files in {', '.join(map(str, folders))}, got none")
    if out.exists():
        raise TrainingError(f"out: expected a new folder, but {out} exists")
    header, sizes, outcomes = _survey(paths)
    if not (fps := fps or round(header.control_hz or 0)):
        raise TrainingError("fps: expected --fps, as neither the robot nor its policy declared a control rate")
    policy = header.policy
    picture = {"dtype": "video" if video else "image", "names": ["height", "width", "channels"]}
    features = {
        **{f"{OBS_IMAGES}.{camera}": {**picture, "shape": (*size, 3)} for camera, size in sizes.items()},
        OBS_STATE: {"dtype": "float32", "shape": (policy.state_dim,), "names": policy.state_names},
        ACTION: {"dtype": "float32", "shape": (policy.action_dim,), "names": policy.joint_names},
        SUCCESS: _FLAG,
        LOCAL: _FLAG,
    }
    datasets.disable_progress_bars()
    os.environ.setdefault("SVT_LOG", "1")  # the AV1 encoder prints its settings for every episode
    av.logging.set_libav_level(av.logging.ERROR)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
        root = Path(scratch) / "dataset"
        dataset = LeRobotDataset.create(
            out.name,
            fps,
            features,
            root,
            use_videos=video,
            video_backend="pyav",
            streaming_encoding=video,
            encoder_drop_on_full=False,
        )
        try:
            for path in track(paths, "Converting", console=Console(stderr=True)):
                _add(dataset, Recording.load(path), sizes)
        finally:
            dataset.finalize()
        (root / POLICY_FILE).write_text(policy.model_copy(update={"control_hz": fps}).model_dump_json(indent=2))
        root.rename(out)
    counts = {"successes": outcomes.count(True), "failures": outcomes.count(False), "unknown": outcomes.count(None)}
    return {"dataset": str(out), "episodes": len(paths), "frames": dataset.meta.total_frames, **counts}


def _survey(paths: Sequence[Path]) -> tuple[Header, dict[str, Size], list[bool | None]]:
    """Reads every file before any is converted. Returns the first's header and frame sizes, and each outcome."""
    first, outcomes = Recording.load(paths[0]), []
    sizes = _sizes(first)
    for path in paths:
        recording = Recording.load(path)
        own, ours, theirs = _sizes(recording), recording.header, first.header
        if (ours.policy.fingerprint, ours.control_hz) != (theirs.policy.fingerprint, theirs.control_hz):
            raise TrainingError(f"recordings: expected one policy and control rate, but {path} and {paths[0]} differ")
        if own.keys() != sizes.keys() or not all(same_aspect(own[camera], sizes[camera]) for camera in own):
            raise TrainingError(f"recordings: expected cameras shaped like {sizes}, got {own} in {path}")
        outcomes.append(recording.success)
    return first.header, sizes, outcomes


def _sizes(recording: Recording) -> dict[str, Size]:
    images = {camera: Image.open(io.BytesIO(data)) for camera, data in recording.ticks[0].images.items()}
    return {camera: (image.height, image.width) for camera, image in images.items()}


def _add(dataset: Any, recording: Recording, sizes: dict[str, Size]) -> None:
    for tick in recording.ticks:
        frames = {camera: np.asarray(Image.open(io.BytesIO(tick.images[camera]))) for camera in sizes}
        dataset.add_frame(
            {
                **{f"{OBS_IMAGES}.{camera}": stretch(frame, sizes[camera]) for camera, frame in frames.items()},
                OBS_STATE: np.array(tick.state, np.float32),
                ACTION: np.array(tick.action, np.float32),
                SUCCESS: np.array([tick is recording.ticks[-1] and recording.success is True]),
                LOCAL: np.array([tick.source == "local"]),
                "task": recording.header.prompt,
            }
        )
    dataset.save_episode()
