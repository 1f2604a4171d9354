"""Runs NVIDIA's Isaac-GR00T in fp32, as `python nvidia_oracle.py JOBS_JSON RESULTS_JSON`.

PYTHONPATH must hold an Isaac-GR00T checkout and its pinned transformers, diffusers and albumentations. A job names a
checkpoint directory and an .npz file of inputs.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from gr00t.configs.model.gr00t_n1d7 import Gr00tN1d7Config
from gr00t.data.embodiment_tags import EmbodimentTag
from gr00t.data.types import VLAStepData
from gr00t.model.gr00t_n1d7.gr00t_n1d7 import Gr00tN1d7
from gr00t.model.gr00t_n1d7.processing_gr00t_n1d7 import Gr00tN1d7Processor
from safetensors.torch import load_file
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration


def convert_backbone(source, target):
    """Copy files that transformers 5 saved into the format of transformers 4, with placeholder weights."""
    shutil.copytree(source, target)
    config = json.loads((target / "config.json").read_text())
    rope = config["text_config"].pop("rope_parameters")
    config["text_config"].update(rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    Qwen3VLForConditionalGeneration(Qwen3VLConfig(**config)).save_pretrained(target)
    tokenizer = {"tokenizer_class": "Qwen2TokenizerFast", "pad_token": "<pad>", "unk_token": None, "eos_token": None}
    (target / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    return str(target)


def split_groups(values, statistics, keys):
    ends = np.cumsum([len(statistics[key]["min"]) for key in keys])
    return dict(zip(keys, np.split(values, ends[:-1], -1), strict=True))


@torch.no_grad()
def run_job(job, backbone):
    directory, tag, inputs = Path(job["directory"]), EmbodimentTag(job["embodiment"]), np.load(job["inputs"])
    model = Gr00tN1d7(Gr00tN1d7Config.from_pretrained(directory, model_name=backbone), {}).eval()
    missing, unexpected = model.load_state_dict(load_file(directory / "model.safetensors"), strict=False)
    assert (missing, unexpected) == (["backbone.model.lm_head.weight"], [])
    processor = Gr00tN1d7Processor.from_pretrained(directory, model_name=backbone, transformers_loading_kwargs={})
    processor.eval()
    modalities, statistics = processor.modality_configs[tag.value], processor.state_action_processor.statistics
    state, actions = (
        split_groups(np.atleast_2d(inputs[kind]), statistics[tag.value][kind], modalities[kind].modality_keys)
        for kind in ("state", "action")
    )
    cameras = modalities["video"].modality_keys
    images = {camera: list(inputs["images"][index :: len(cameras)]) for index, camera in enumerate(cameras)}
    observed, trained = (
        processor([{"content": VLAStepData(images, state, chunk, text=job["prompt"], embodiment=tag)}])
        for chunk in ({}, actions)
    )
    noise, (steps, width) = (
        torch.zeros(1, model.config.action_horizon, model.config.max_action_dim),
        inputs["noise"].shape,
    )
    noise[0, :steps, :width] = torch.from_numpy(inputs["noise"])
    with mock.patch("torch.randn", return_value=noise):
        predicted = model.get_action(**processor.collator([observed]))["action_pred"].numpy()
    decoded = processor.decode_action(predicted, tag, {key: value[None] for key, value in state.items()})
    horizon, action_dim = inputs["action"].shape
    return {
        "actions": np.concatenate(list(decoded.values()), -1)[0].tolist(),
        "target": trained["action"][:horizon, :action_dim].tolist(),
    }


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    with tempfile.TemporaryDirectory() as scratch:
        converted = convert_backbone(next(iter(jobs.values()))["backbone"], Path(scratch, "Qwen/Qwen3-VL"))
        Path(sys.argv[2]).write_text(json.dumps({name: run_job(job, converted) for name, job in jobs.items()}))
