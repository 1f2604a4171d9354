"""Small checkpoints of every family, built and saved by LeRobot itself, with every weight randomised."""

import json
from pathlib import Path

import numpy as np
import torch
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.policies.groot.groot_n1_7 import GR00TN17, GR00TN17Config
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, Qwen3VLForConditionalGeneration

from baton_service.demo import POLICY
from baton_service.policies import untrained
from baton_sim.recipe.scale_models.pi_sizes import PiSizes, override_pi_sizes

FEATURES = {
    "input_features": {
        "observation.state": PolicyFeature(FeatureType.STATE, (6,)),
        "observation.images.wrist": PolicyFeature(FeatureType.VISUAL, (3, 48, 80)),
        "observation.images.top": PolicyFeature(FeatureType.VISUAL, (3, 48, 80)),
    },
    "output_features": {"action": PolicyFeature(FeatureType.ACTION, (5,))},
}
_PI = {"image_resolution": (56, 56), "chunk_size": 10, "n_action_steps": 5, "num_inference_steps": 4}
_CONFIGS = {
    "smolvla": {
        "num_vlm_layers": 4,
        "resize_imgs_with_padding": (64, 64),
        "chunk_size": 10,
        "n_action_steps": 5,
        "num_steps": 4,
    },
    "pi0": _PI,
    "pi05": _PI,
    "groot": {"chunk_size": 10, "n_action_steps": 10, "max_state_dim": 12, "max_action_dim": 12},
}
_QWEN = "Qwen/Qwen3-VL"
FAMILIES = list(_CONFIGS)


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def edit_tensors(folder, pattern, change):
    (path,) = Path(folder).glob(pattern)
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def shrunk_pi():
    """LeRobot hard-codes the sizes of π0 and π0.5. Whatever builds or loads a small one must run inside this."""
    vision = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2}
    return override_pi_sizes(
        PiSizes(backbone_width=64, expert_width=32, mlp_width=96, depth=4, head_dim=16, vocab_size=400, vision=vision)
    )


def randomise(module, spread=0.1):
    """Norms start at one, and biases and adaptive norms at zero, which would hide a pass that dropped them."""
    for weight in module.parameters():
        weight.data += spread * torch.randn_like(weight)
    return module


def _shrink_smolvlm(config):
    config["vision_config"].update(
        image_size=64, patch_size=8, hidden_size=48, intermediate_size=80, num_hidden_layers=2, num_attention_heads=2
    )
    config["text_config"].update(vocab_size=400, hidden_size=128, intermediate_size=96, num_hidden_layers=4)
    config["text_config"].update(num_attention_heads=4, num_key_value_heads=2, head_dim=32)
    config["scale_factor"] = 2


def _shrink_qwen(config):
    config["vision_config"].update(depth=4, hidden_size=32, intermediate_size=48, num_heads=2, out_hidden_size=64)
    config["vision_config"].update(deepstack_visual_indexes=[0, 1, 2], num_position_embeddings=36)
    text = config["text_config"]
    text.update(vocab_size=400, hidden_size=64, intermediate_size=96, num_hidden_layers=5, dtype="float32")
    text.update(num_attention_heads=4, num_key_value_heads=2, head_dim=32, bos_token_id=0, eos_token_id=0)
    text["rope_parameters"]["mrope_section"] = [8, 4, 4]


def _save_groot_base(backbone, folder):
    native = GR00TN17Config(
        model_name=str(backbone),
        dtype="float32",
        select_layer=4,
        backbone_embedding_dim=64,
        max_state_dim=12,
        max_action_dim=12,
        action_horizon=12,
        hidden_size=40,
        input_embedding_dim=48,
    )
    native.diffusion_model_cfg.update(num_layers=8, num_attention_heads=2, attention_head_dim=24, output_dim=40)
    native.vl_self_attention_cfg.update(num_layers=2, num_attention_heads=4, attention_head_dim=16)
    randomise(GR00TN17(native, load_backbone_weights=False)).save_pretrained(folder, max_shard_size="1MB")


def save_checkpoint(folder, family="smolvla", spread=0.1, **changes):
    """Two cameras, 6 state values and 5 action values. `changes` are to LeRobot's config."""
    torch.manual_seed(0)
    folder, backbone = Path(folder), Path(folder, _QWEN if family == "groot" else "backbone")
    untrained.describe(f"random:{family}", folder, **{**FEATURES, **_CONFIGS[family], **changes})
    if family == "smolvla":
        edit_json(backbone / "config.json", _shrink_smolvlm)
    if family == "groot":
        edit_json(backbone / "config.json", _shrink_qwen)
        _save_groot_base(backbone, backbone / "base")
        sizes = {"image_target_size": [64, 64], "image_crop_size": [58, 58]}
        edit_json(folder / "policy_preprocessor.json", lambda pipeline: pipeline["steps"][3]["config"].update(sizes))
    randomise(get_policy_class(family)(PreTrainedConfig.from_pretrained(folder)), spread).save_pretrained(folder)
    return str(folder)


def save_nvidia_folder(folder, **processor):
    """As NVIDIA's code saves GR00T: `libero_sim` has absolute actions; `new_embodiment` a relative arm."""
    backbone = Path(save_checkpoint(Path(folder, "lerobot"), "groot"), _QWEN)
    folder, rng = backbone / "base", np.random.default_rng(0)

    def spread(*shape):
        low, high = rng.uniform(-1, -0.3, shape), rng.uniform(0.7, 1.5, shape)
        ends = {"min": low, "q01": low * 0.9, "q99": high * 0.9, "max": high, "mean": low + high, "std": high}
        return {name: values.tolist() for name, values in ends.items()}

    def modalities(arm):
        forms = [{"rep": rep, "type": "NON_EEF", "format": "DEFAULT"} for rep in (arm, "ABSOLUTE")]
        return {
            "video": {"modality_keys": ["wrist", "top"], "delta_indices": [0]},
            "state": {"modality_keys": ["arm", "gripper"], "delta_indices": [0]},
            "action": {"modality_keys": ["arm", "gripper"], "delta_indices": list(range(10)), "action_configs": forms},
        }

    configs = {"libero_sim": modalities("ABSOLUTE"), "new_embodiment": modalities("RELATIVE")}
    groups = {
        tag: {kind: {"arm": spread(6), "gripper": spread(1)} for kind in ("state", "action")}
        | {"relative_action": {"arm": spread(10, 6)}}
        for tag in configs
    }
    groups["libero_sim"]["action"]["gripper"] |= {"min": [0], "q01": [0], "q99": [1], "max": [1]}
    images = {
        "image_target_size": [64, 64],
        "image_crop_size": [58, 58],
        "shortest_image_edge": 64,
        "crop_fraction": 0.95,
    }
    options = {"modality_configs": configs, "use_relative_action": True, "use_percentiles": True, **images}
    files = {
        "statistics.json": groups,
        "embodiment_id.json": {"libero_sim": 2, "new_embodiment": 10},
        "processor_config.json": {"processor_kwargs": {**options, "max_action_horizon": 12, **processor}},
    }
    for name, document in files.items():
        (folder / name).write_text(json.dumps(document))
    return str(folder)


def _act(folder):
    sizes = {"dim_model": 32, "dim_feedforward": 32, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}
    return {**sizes, "pretrained_backbone_weights": None}


def _xvla(folder):
    vision = {"embed_dim": [8, 8, 16, 16], "depths": [1] * 4, "num_heads": [1] * 4, "num_groups": [1] * 4}
    text = {"vocab_size": 400, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16}
    florence = {"vision_config": {**vision, "projection_dim": 16}, "text_config": text, "projection_dim": 16}
    head = {"hidden_size": 32, "depth": 1, "num_heads": 2, "action_mode": "auto", "num_denoising_steps": 2}
    return {
        **head,
        "florence_config": florence,
        "tokenizer_name": str(POLICY / "tokenizer"),
        "resize_imgs_with_padding": (64, 64),
    }


def _vla_jepa(folder):
    save_checkpoint(folder / "groot", "groot")
    qwen = folder / "groot/Qwen/Qwen3-VL"
    Qwen3VLForConditionalGeneration(AutoConfig.from_pretrained(qwen)).save_pretrained(qwen)
    head = {"action_hidden_size": 32, "action_num_layers": 2, "action_num_heads": 2, "action_attention_head_dim": 16}
    return {**head, "qwen_model_name": str(qwen), "enable_world_model": False, "dtype": torch.float32}


def save_other(folder, kind, **changes):
    """A policy that Baton has no pass for."""
    torch.manual_seed(0)
    sizes = {"chunk_size": 6, "n_action_steps": 3} if kind != "diffusion" else {}
    options = {"act": _act, "xvla": _xvla, "vla_jepa": _vla_jepa}.get(kind, lambda _: {})(folder)
    config = make_policy_config(kind, device="cpu", **{**FEATURES, **sizes, **options, **changes})
    shapes = {"observation.state": (6,), "action": (5,), **dict.fromkeys(config.image_features, (3, 1, 1))}
    ends = {"mean": 0.2, "std": 0.7, "min": -1.0, "max": 2.0}
    stats = {key: {name: torch.full(shape, end) for name, end in ends.items()} for key, shape in shapes.items()}
    policy = randomise(get_policy_class(kind)(config), 0.02)
    for part in (policy, *make_pre_post_processors(config, dataset_stats=stats)):
        part.save_pretrained(folder)
    return str(folder)
