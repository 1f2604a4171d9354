"""Policies that read observation history. test_nvidia_checkpoints.py compares GR00T's with NVIDIA's code."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
from lerobot.policies.diffusion.modeling_diffusion import DiffusionPolicy
from lerobot.policies.factory import make_pre_post_processors
from numpy.testing import assert_allclose

from baton_client import Limits, Robot
from baton_client.deciders import noise_seed
from baton_client.wire import pack
from baton_service.bench.run import Bench
from baton_service.check import check
from baton_service.errors import SetupError
from baton_service.settings import PolicySettings
from tests.checkpoints import edit_json, save_checkpoint, save_other, shrunk_pi
from tests.network import Replica
from tests.nvidia_checkpoints import CASES, FRAME_SIZE, save_backbone, save_nvidia_checkpoint
from tests.oracle import EXACT, load, request
from tests.samples import PROMPT

# The history, the horizon and the executed steps stay at LeRobot's defaults.
SMALL_DIFFUSION = {"down_dims": (16, 32), "pretrained_backbone_weights": None, "num_inference_steps": 3}


@pytest.fixture(scope="module")
def groot_settings(tmp_path_factory):
    root = tmp_path_factory.mktemp("groot")
    directory = save_nvidia_checkpoint(root / "checkpoint", save_backbone(root), **CASES["frame_and_state_history"])
    return PolicySettings(checkpoint=str(directory), camera_size=FRAME_SIZE, device="cpu", compile=False, max_batch=1)


def make_observation(tick):
    rng = np.random.default_rng(tick)
    images = {camera: rng.integers(0, 256, (48, 80, 3), np.uint8) for camera in ("wrist", "top")}
    return {"images": images, "state": rng.uniform(-1, 2, 6).astype(np.float32)}


def run_lerobot_loop(checkpoint, tick_count, seed):
    policy = DiffusionPolicy.from_pretrained(checkpoint)
    preprocess, postprocess = make_pre_post_processors(policy.config, checkpoint)
    actions = []
    for tick in range(tick_count):
        observation = make_observation(tick)
        batch = {
            f"observation.images.{camera}": torch.tensor(frame).permute(2, 0, 1) / 255
            for camera, frame in observation["images"].items()
        }
        batch["observation.state"] = torch.tensor(observation["state"])
        torch.manual_seed(noise_seed(seed, tick // policy.config.n_action_steps))
        actions.append(postprocess(policy.select_action(preprocess(batch)))[0].numpy())
    return actions


@pytest.mark.parametrize("changes", [{}, {"n_obs_steps": 1}, {"n_obs_steps": 4, "horizon": 16, "n_action_steps": 2}])
def test_diffusion_robot_matches_lerobot_select_action(tmp_path, redis_server, changes):
    checkpoint = save_other(tmp_path, "diffusion", **SMALL_DIFFUSION, **changes)
    engine = load(checkpoint, max_batch=1)
    tick_count = 3 * engine.policy.spec.executed_steps
    unlimited = Limits(low=-np.inf, high=np.inf, step=np.inf)
    with (
        Replica(engine, PolicySettings(checkpoint=checkpoint), redis_server.url) as replica,
        Robot(replica.url, stepped=True, jpeg_quality=None, timeout_s=60, limits=unlimited) as robot,
        robot.episode(PROMPT, seed=7),
    ):
        actions = [robot.act(make_observation(tick) if robot.needs_observation else None) for tick in range(tick_count)]
    assert_allclose(actions, run_lerobot_loop(checkpoint, tick_count, seed=7), **EXACT)


def test_diffusion_batch_rows_are_independent(tmp_path):
    engine = load(save_other(tmp_path, "diffusion", **SMALL_DIFFUSION, noise_scheduler_type="DDIM"))
    spec = engine.policy.spec
    assert (spec.frame_offsets, spec.state_offsets, spec.horizon, spec.executed_steps) == ([-1, 0], [-1, 0], 63, 32)
    requests = [request(spec, number, [(48, 80)] * 4) for number in range(3)]
    requests = [dataclasses.replace(r, state=np.stack([r.state, -r.state]), seed=None) for r in requests]
    with mock.patch("torch.randn", lambda size, **_: torch.full(size, 0.1)):
        assert_allclose(engine.infer(requests), [engine.infer([r])[0] for r in requests], **EXACT)


@pytest.mark.parametrize(
    ("family", "changes", "error"),
    [
        ("smolvla", {"n_obs_steps": 2}, "n_obs_steps"),
        ("pi05", {"use_visual_memory": True}, "image_observation_delta_indices"),
        ("pi05", {"use_proprioceptive_memory": True}, "state_observation_delta_indices"),
    ],
)
def test_unimplemented_history_stops_load(tmp_path, family, changes, error):
    with shrunk_pi():
        checkpoint = save_checkpoint(tmp_path, family, **changes)
        with pytest.raises(SetupError, match=f"implements observation history only for .*{error}"):
            load(checkpoint)


def test_excessive_history_stops_load(tmp_path):
    checkpoint = save_other(tmp_path, "diffusion", **SMALL_DIFFUSION)
    edit_json(tmp_path / "config.json", lambda config: config.update(n_obs_steps=17))
    with pytest.raises(SetupError, match="n_obs_steps: expected at most 16"):
        load(checkpoint)


def test_check_reads_a_call_with_history(groot_settings, tmp_path):
    frames = np.zeros((3, *FRAME_SIZE, 3), np.uint8)
    call = {"images": {"wrist": frames, "top": frames}, "state": np.zeros((2, 4)), "prompt": PROMPT}
    (tmp_path / "call.msgpack").write_bytes(pack(call))
    result = check(groot_settings, tmp_path / "call.msgpack", {}, tmp_path)
    assert (result["policy"]["frame_offsets"], list(result["images"])) == ([-4, -2, 0], ["wrist", "top"])


def test_bench_matches_lerobot_with_history(groot_settings):
    assert Bench(groot_settings)._action_error()["max"] < 1e-4
