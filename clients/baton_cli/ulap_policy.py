"""The policy that `baton ulap train` trains a predictor for: a running service's, or a checkpoint's."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from baton_cli.admin import Admin
from baton_client import PolicySpec, Robot
from baton_client.address import Address
from baton_client.wire import Floats
from baton_ulap.episode import Episode
from baton_ulap.units import Infer

_TIMEOUT_S = 120


class TargetPolicy(Protocol):
    spec: PolicySpec

    def open_inference(self) -> contextlib.AbstractContextManager[Infer]:
        """Return a function that runs the policy without guidance, valid inside the context."""


def open_policy(source: str, data_dir: Path | None) -> TargetPolicy:
    """`source` is a service's URL or a checkpoint."""
    return _ServedPolicy(source, data_dir) if "://" in source else _CheckpointPolicy(source)


class _ServedPolicy:
    def __init__(self, url: str, data_dir: Path | None) -> None:
        self._admin = Admin(url, data_dir)
        self.spec = self._admin.policy(url.partition("/v1/policies/")[2].partition("/")[0] or None)
        self._socket_url = Address(url).of_policy(self.spec.name).socket_url

    @contextlib.contextmanager
    def open_inference(self) -> Iterator[Infer]:
        from baton_sim.capacity.measure import enrolled
        from baton_sim.capacity.replay import Kind

        with enrolled(self._admin.request, self.spec.name, [Kind()], "ulap") as create_keys:
            (key,) = create_keys(1).values()
            with Robot(self._socket_url, key, stepped=True, timeout_s=_TIMEOUT_S, provider="cpu") as robot:

                def infer(episode: Episode, tick: int) -> Floats:
                    history = _read_observations(self.spec, episode, tick)
                    return robot.infer(history.pop(0), episode.prompt, seed=tick, guidance=0, history=history)

                yield infer


class _CheckpointPolicy:
    def __init__(self, checkpoint: str) -> None:
        import torch

        from baton_service.demo import policy_settings
        from baton_service.engine.engine import Engine

        # Engine sets torch's process-wide thread count, which the predictor's training uses afterwards.
        self._engine = Engine(policy_settings(checkpoint, device="cpu", compile=False, threads=torch.get_num_threads()))
        self.spec = self._engine.policy.spec

    @contextlib.contextmanager
    def open_inference(self) -> Iterator[Infer]:
        from baton_service.engine.request import Request

        def infer(episode: Episode, tick: int) -> Floats:
            spec, history = self.spec, _read_observations(self.spec, episode, tick)
            images = [history[offset]["images"].get(camera) for offset in spec.frame_offsets for camera in spec.cameras]
            state = np.reshape([history[offset]["state"] for offset in spec.state_offsets], spec.state_shape)
            chunk: Floats = self._engine.infer([Request(images, state, episode.prompt, seed=tick)])[0]
            return chunk

        yield infer


def _read_observations(policy: PolicySpec, episode: Episode, tick: int) -> dict[int, dict[str, Any]]:
    """Return the observations of one call by tick offset. A required camera that the dataset lacks is black."""
    history = {offset: episode.read_observation(max(0, tick + offset)) for offset in (*policy.past_offsets, 0)}
    for camera in policy.cameras.keys() - policy.optional_cameras:
        for observation in history.values():
            observation["images"].setdefault(camera, np.zeros((*policy.cameras[camera], 3), np.uint8))
    return history
