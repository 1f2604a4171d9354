"""Small GR00T N1.7 directories in the format of NVIDIA's code, with weights and inputs that depend on no library."""

import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from lerobot.policies.groot.groot_n1_7 import GR00TN17, GR00TN17Config
from safetensors.torch import save_file

from baton_service.engine.request import Request
from baton_service.policies import untrained
from tests.checkpoints import _shrink_qwen, edit_json

HORIZON, FRAME_SIZE = 6, (90, 160)
# By case, these steps of what `run_nvidia_oracle` returned with Isaac-GR00T at commit 83485ee.
STORED_STEPS = [0, HORIZON - 1]
EXPECTED = json.loads(Path(__file__).with_name("nvidia_expected.json").read_text())
_BLOCKS = {"positional_embeddings": None, "dropout": 0.2, "final_dropout": True}
MODEL = {
    "model_type": "Gr00tN1d7",
    "architectures": ["Gr00tN1d7"],
    "dtype": "float32",
    "use_flash_attention": False,
    "select_layer": 4,
    "backbone_embedding_dim": 64,
    "max_state_dim": 20,
    "max_action_dim": 20,
    "max_num_embodiments": 12,
    "max_seq_len": 64,
    "action_horizon": 9,
    "hidden_size": 40,
    "input_embedding_dim": 48,
    "diffusion_model_cfg": _BLOCKS
    | {"num_layers": 4, "num_attention_heads": 2, "attention_head_dim": 24, "output_dim": 40}
    | {"norm_type": "ada_norm", "interleave_self_attention": True},
    "vl_self_attention_cfg": _BLOCKS | {"num_layers": 1, "num_attention_heads": 4, "attention_head_dim": 16},
}
PROCESSOR = {
    "use_albumentations": True,
    "image_target_size": None,
    "image_crop_size": None,
    "shortest_image_edge": 96,
    "crop_fraction": 0.95,
    "use_relative_action": True,
}


def make_action_configs(*configs):
    """Each of `configs` is None for an absolute group, "joints" for a relative one, or a relative pose's format."""
    return [
        {
            "rep": "RELATIVE" if config else "ABSOLUTE",
            "type": "NON_EEF" if config in (None, "joints") else "EEF",
            "format": "DEFAULT" if config in (None, "joints") else config,
            "state_key": None,
        }
        for config in configs
    ]


def make_statistics(rng, *shape, spread=1):
    low, high = spread * rng.uniform(-1, -0.3, shape), spread * rng.uniform(0.7, 1.5, shape)
    values = {"min": low, "q01": low * 0.8, "q99": high * 0.8, "max": high, "mean": low + high, "std": high / 3}
    return {name: value.tolist() for name, value in values.items()}


def save_backbone(directory):
    """Save the config and the tokenizer of a small Qwen3-VL, and return their directory."""
    backbone = untrained.describe("random:groot", directory) / "Qwen/Qwen3-VL"
    edit_json(backbone / "config.json", _shrink_qwen)
    return backbone


def save_model(directory, backbone, **changes):
    config = {**MODEL, "model_name": str(backbone), **changes}
    with torch.device("meta"):
        tensors = GR00TN17(GR00TN17Config(**config), load_backbone_weights=False).state_dict()
    weights = {}
    for name, tensor in tensors.items():
        values = np.random.default_rng(zlib.crc32(name.encode())).uniform(-0.2, 0.2, tensor.shape)
        weights[name] = torch.tensor(values + (tensor.ndim == 1 and name.endswith("weight")), dtype=torch.float32)
    del weights["backbone.model.lm_head.weight"]
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    (directory / "config.json").write_text(json.dumps(config))


def save_nvidia_checkpoint(
    directory, backbone, tag="new_embodiment", groups=None, video=(), state=(), action=(), processor=(), model=()
):
    """`groups` are the joint groups' sizes. The last five arguments change those modalities and files."""
    directory, groups, rng = Path(directory), groups or {"arm": 3, "gripper": 1}, np.random.default_rng(0)
    directory.mkdir(exist_ok=True)
    save_model(directory, backbone, **dict(model))
    statistics = {kind: {name: make_statistics(rng, n) for name, n in groups.items()} for kind in ("state", "action")}
    statistics["relative_action"] = {name: make_statistics(rng, HORIZON, n, spread=0.5) for name, n in groups.items()}
    if tag == "libero_sim":
        statistics["action"]["gripper"] |= {"min": [0], "q01": [0], "q99": [1], "max": [1]}
    modalities = {
        "video": {"modality_keys": ["wrist", "top"], "delta_indices": [0], **dict(video)},
        "state": {"modality_keys": list(groups), "delta_indices": [0], **dict(state)},
        "action": {"modality_keys": list(groups), "delta_indices": list(range(HORIZON)), **dict(action)},
        "language": {"modality_keys": ["annotation.instruction"], "delta_indices": [0]},
    }
    options = {
        "modality_configs": {tag: modalities},
        "model_name": str(backbone),
        "max_state_dim": MODEL["max_state_dim"],
        "max_action_dim": MODEL["max_action_dim"],
        "max_action_horizon": MODEL["action_horizon"],
        **PROCESSOR,
        **dict(processor),
    }
    files = {
        "statistics.json": {tag: statistics},
        "embodiment_id.json": {"libero_sim": 2, "new_embodiment": 10},
        "processor_config.json": {"processor_class": "Gr00tN1d7Processor", "processor_kwargs": options},
    }
    for name, document in files.items():
        (directory / name).write_text(json.dumps(document))
    return directory


def make_request(spec, seed=0):
    """Some state values lie outside the training range."""
    rng = np.random.default_rng(seed)
    images = [rng.integers(0, 256, (*FRAME_SIZE, 3), np.uint8) for _ in list(spec.cameras) * len(spec.frame_offsets)]
    low, high = np.array(spec.state_low), np.array(spec.state_high)
    fractions = [rng.permutation(np.linspace(-0.2, 1.2, spec.state_dim)) for _ in spec.state_offsets]
    state = low + (high - low) * np.reshape(fractions, spec.state_shape)
    return Request(images, state.astype(np.float32), "Open the drawer, please!", seed=seed)


def make_actions(spec):
    """A chunk to continue, in the units of the training data."""
    return np.random.default_rng(1).uniform(-0.6, 1, (spec.horizon, spec.action_dim)).astype(np.float32)


_STRICT = {"strict_action_padding_mask": True}
_TORCHVISION = {"use_albumentations": False, "image_target_size": [64, 96], "image_crop_size": [51, 80]}
_RELATIVE_ARM = {"action_configs": make_action_configs("joints", None)}
_ANGLES = {"sin_cos_embedding_keys": ["arm"]}
# The arguments of `save_nvidia_checkpoint`, by case.
CASES = {
    "null_target_size": {},
    "crop_from_sizes": {"processor": _TORCHVISION | {"use_albumentations": True, "crop_fraction": None}},
    "letterbox": {"processor": {"letter_box_transform": True, "formalize_language": False}},
    "torchvision": {"processor": _TORCHVISION},
    "torchvision_letterbox": {"processor": _TORCHVISION | {"letter_box_transform": True}},
    "percentiles": {"action": _RELATIVE_ARM, "processor": {"use_percentiles": True}},
    "unclipped": {"action": _RELATIVE_ARM, "processor": {"clip_outliers": False}},
    "relative_actions_off": {"action": _RELATIVE_ARM, "processor": {"use_relative_action": False}},
    "mean_std": {
        "state": {"mean_std_embedding_keys": ["arm"]},
        "action": _RELATIVE_ARM | {"mean_std_embedding_keys": ["arm", "gripper"]},
    },
    "sin_cos": {"state": _ANGLES, "action": _RELATIVE_ARM, "processor": {"apply_sincos_state_encoding": True}},
    "sin_cos_off": {"state": _ANGLES, "processor": {"use_mean_std": True}},
    "exclude_state": {
        "state": _ANGLES,
        "action": _RELATIVE_ARM,
        "processor": {"apply_sincos_state_encoding": True, "exclude_state": True},
    },
    "relative_poses": {
        "groups": {"left": 9, "gripper": 1, "right": 6},
        "action": {"action_configs": make_action_configs("XYZ_ROT6D", None, "XYZ_ROTVEC")},
    },
    "strict_padding": {"processor": _STRICT, "model": _STRICT | {"strict_vl_padding_mask": True}},
    "lerobot_fallback": {
        "state": _ANGLES,
        "processor": _TORCHVISION | {"apply_sincos_state_encoding": True},
        "model": {"add_pos_embed": False},
    },
    "frame_history": {"video": {"delta_indices": [-15, 0]}},
    "frame_and_state_history": {
        "video": {"delta_indices": [-4, -2, 0]},
        "state": _ANGLES | {"delta_indices": [-1, 0]},
        "action": _RELATIVE_ARM,
        "processor": {"apply_sincos_state_encoding": True},
        "model": {"state_history_length": 2},
    },
    "lerobot_fallback_history": {
        "video": {"delta_indices": [-15, 0]},
        "state": {"delta_indices": [-1, 0]},
        "action": _RELATIVE_ARM,
        "processor": _TORCHVISION,
        "model": {"add_pos_embed": False, "state_history_length": 2},
    },
    "libero": {"tag": "libero_sim", "groups": {"arm": 3, "gripper": 1, "base": 1}},
}


def run_nvidia_oracle(python_path, engines, backbone, scratch):
    """Return NVIDIA's `actions` for `make_request`, and its training `target` for `make_actions`, by engine name."""
    jobs = {}
    for name, (directory, engine) in engines.items():
        spec, model = engine.policy.spec, json.loads((directory / "config.json").read_text())
        request = make_request(spec)
        steps = spec.horizon if model.get("strict_action_padding_mask") else model["action_horizon"]
        noise = torch.randn(steps, model["max_action_dim"], generator=torch.Generator().manual_seed(request.seed))
        inputs = scratch / f"{name}.npz"
        np.savez(inputs, images=request.images, state=request.state, action=make_actions(spec), noise=noise.numpy())
        (tag,) = json.loads((directory / "statistics.json").read_text())
        paths = {"directory": str(directory), "backbone": str(backbone), "inputs": str(inputs)}
        jobs[name] = {**paths, "embodiment": tag, "prompt": request.prompt}
    (scratch / "jobs.json").write_text(json.dumps(jobs))
    command = [sys.executable, Path(__file__).with_name("nvidia_oracle.py"), "jobs.json", "results.json"]
    offline = {"HF_HUB_OFFLINE": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}
    subprocess.run(command, cwd=scratch, env={**os.environ, **offline, "PYTHONPATH": python_path}, check=True)
    return json.loads((scratch / "results.json").read_text())
