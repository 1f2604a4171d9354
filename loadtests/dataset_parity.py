"""Compare a served SmolVLA, π0 or π0.5 with LeRobot's own code, on a dataset's frames and with the same noise.

    python loadtests/dataset_parity.py URL DATASET CHECKPOINT

URL serves CHECKPOINT on loopback. Differences are in standard deviations of the recorded actions. `whole_frames` sends
the decoded frames unguided, `robot` sends them as `Robot` does (resized, as JPEG), and `guided` adds the policy's λ.
"""

import argparse
import contextlib
import json
import sys
from collections import defaultdict
from typing import Any

import httpx
import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.utils.constants import OBS_STATE
from peft import PeftConfig, PeftModel

from baton_client import Robot
from baton_client.address import Address
from baton_client.wire import Floats, pack, unpack
from baton_ulap.dataset import Dataset
from baton_ulap.episode import Episode

_TIMEOUT_S = 120


class LeRobotReference:
    """Runs a checkpoint in fp32 on the CPU. A LoRA adapter is applied by PEFT, unmerged."""

    def __init__(self, checkpoint: str) -> None:
        self._config = config = PreTrainedConfig.from_pretrained(checkpoint)
        config.device = "cpu"
        weights = PeftConfig.from_pretrained(checkpoint).base_model_name_or_path if config.use_peft else checkpoint
        policy = get_policy_class(config.type).from_pretrained(weights, config=config)
        self._policy = (PeftModel.from_pretrained(policy, checkpoint) if config.use_peft else policy).float().eval()
        self._preprocess, self._postprocess = make_pre_post_processors(
            config, checkpoint, preprocessor_overrides={"device_processor": {"device": "cpu"}}
        )

    @torch.no_grad()
    def infer(self, episode: Episode, observation: dict[str, Any], seed: int) -> Floats:
        batch = {OBS_STATE: torch.tensor(observation["state"]), "task": episode.prompt}
        for camera, frame in observation["images"].items():
            batch[episode.camera_keys[camera]] = torch.tensor(frame).permute(2, 0, 1) / 255
        shape = (1, self._config.chunk_size, self._config.max_action_dim)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        chunk = self._policy.predict_action_chunk(self._preprocess(batch), noise=noise)
        return np.asarray(self._postprocess(chunk)[0], np.float32)


def post_observation(url: str, observation: dict[str, Any], prompt: str, seed: int) -> Floats:
    body = pack({**observation, "prompt": prompt, "baton": {"seed": seed, "guidance": 0}})
    headers = {"Content-Type": "application/msgpack"}
    response = httpx.post(url, content=body, headers=headers, timeout=_TIMEOUT_S, trust_env=False)
    return np.asarray(unpack(response.raise_for_status().content)["actions"], np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("url", "dataset", "checkpoint"):
        parser.add_argument(name)
    parser.add_argument("--frames-per-episode", type=int, default=4)
    options = parser.parse_args()

    with contextlib.redirect_stdout(sys.stderr):  # LeRobot prints as it loads
        reference = LeRobotReference(options.checkpoint)
    differences: dict[str, list[Floats]] = defaultdict(list)
    with Robot(options.url, stepped=True, timeout_s=_TIMEOUT_S) as robot:
        act_url = f"{Address(options.url).http_url}/v1/policies/{robot.policy.name}/act"
        episodes, _ = Dataset(options.dataset).select_episodes(robot.policy, {}, min_episodes_per_task=1)
        for episode in episodes:
            for tick in np.linspace(0, len(episode.actions) - 1, options.frames_per_episode, dtype=int).tolist():
                observation = episode.read_observation(tick)
                expected = reference.infer(episode, observation, seed=tick)
                chunks = {
                    "whole_frames": post_observation(act_url, observation, episode.prompt, seed=tick),
                    "robot": robot.infer(observation, episode.prompt, seed=tick, guidance=0),
                    "guided": robot.infer(observation, episode.prompt, seed=tick),
                }
                for name, chunk in chunks.items():
                    differences[name].append(chunk - expected)

    std = np.concatenate([episode.actions for episode in episodes]).std(0)
    for name, rows in differences.items():
        scaled = np.abs(rows)[..., std > 0] / std[std > 0]
        figures = {"max": float(scaled.max()), "rms": float(np.sqrt(np.mean(scaled**2)))}
        print(json.dumps({"case": name, "observations": len(rows), **figures}))


if __name__ == "__main__":
    main()
