"""The frames, states and risks that replayed robots send."""

import io
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from baton_client import PolicySpec
from baton_client.body import Sensed
from baton_client.frames import JPEG_QUALITY
from baton_client.history import encode_observation
from baton_client.recording import SUFFIX, Recording
from baton_service.demo import RECORDING
from baton_service.errors import SetupError
from baton_sim.capacity.replay import UNIFORM_RISKS

_MOST_EPISODES, _MOST_OBSERVATIONS = 16, 128


@dataclass(frozen=True)
class Scenes:
    source: str
    observations: list[dict[str, Any]]
    """As a robot would send them."""
    risks: list[float]

    @classmethod
    def load(cls, policy: PolicySpec, folder: Path | None) -> "Scenes":
        """Without a folder of recordings: the bundled one for the demo policy, and made-up frames for any other."""
        if folder is None:
            demo = Recording.load(RECORDING)
            fits = (demo.header.policy.cameras, demo.header.policy.state_dim) == (policy.cameras, policy.state_dim)
            return cls._of("the demo's recording", [demo], policy) if fits else cls._made_up(policy)
        if not (paths := sorted(folder.rglob(f"*{SUFFIX}"))[:_MOST_EPISODES]):
            raise SetupError(f"recordings: expected {SUFFIX} files in {folder}, got none")
        return cls._of(str(folder), [Recording.load(path) for path in paths], policy)

    @classmethod
    def _of(cls, source: str, recordings: list[Recording], policy: PolicySpec) -> "Scenes":
        ticks = [(recording.header.prompt, tick) for recording in recordings for tick in recording.ticks]
        observations = []
        for prompt, tick in ticks[:: len(ticks) // _MOST_OBSERVATIONS + 1]:
            frames = {camera: np.asarray(Image.open(io.BytesIO(data))) for camera, data in tick.images.items()}
            observations.append(_build_call(policy, frames, tick.state, prompt))
        risks = [risk for risk, _ in itertools.groupby(tick.risk for _, tick in ticks) if risk is not None]
        return cls(source, observations, risks or UNIFORM_RISKS)

    @classmethod
    def _made_up(cls, policy: PolicySpec) -> "Scenes":
        """Blotches under a sensor's noise, which compress about as a photograph does."""
        rng, frames = np.random.default_rng(0), {}
        for camera in [camera for camera in policy.cameras if camera not in policy.optional_cameras]:
            height, width = policy.cameras[camera]
            blotches = Image.fromarray(rng.integers(0, 250, (12, 16, 3), np.uint8)).resize((width, height), 2)
            frames[camera] = np.asarray(blotches) + rng.integers(0, 6, (height, width, 3), np.uint8)
        seen = _build_call(policy, frames, [0.0] * policy.state_dim, "pick up the cube")
        return cls("made-up frames", [seen], UNIFORM_RISKS)


def _build_call(policy: PolicySpec, frames: dict[str, Any], state: list[float], prompt: str) -> dict[str, Any]:
    """Any history repeats the observation, which costs the service as much as distinct ones."""
    sensed = Sensed(frames, np.array(state, np.float32))
    call = encode_observation(policy, sensed, dict.fromkeys(policy.past_offsets, sensed), JPEG_QUALITY)
    return {"images": call["images"], "state": call["state"].tolist(), "prompt": prompt}
