"""A scale model of SmolVLA, built and trained with LeRobot's own classes."""

import contextlib
from pathlib import Path

import numpy as np
import torch
from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy
from lerobot.policies.smolvla.processor_smolvla import make_smolvla_pre_post_processors
from safetensors.torch import load_model
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor, nn
from transformers import (
    SmolVLMConfig,
    SmolVLMImageProcessor,
    SmolVLMProcessor,
    SmolVLMVideoProcessor,
    TokenizersBackend,
)

from baton_sim.recipe.training import compute_statistics, get_batch, get_common_config, train_module
from baton_sim.world import CAMERAS, IMAGE_SIZE, TASKS

_WIDTH = 128
_TOKENS_PER_IMAGE = 16


def _save_backbone(folder: Path) -> None:
    """Writes what LeRobot reads from a backbone's repository: its sizes and its tokenizer."""
    image_tokens = {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
        "end_of_utterance_token": "<end_of_utterance>",
    }
    merges = ByteLevelBPETokenizer()
    special = ["<pad>", *image_tokens.values()]
    merges.train_from_iterator(TASKS.values(), min_frequency=1, special_tokens=special, show_progress=False)
    tokenizer = TokenizersBackend(tokenizer_object=merges._tokenizer, pad_token="<pad>", **image_tokens)
    SmolVLMProcessor(SmolVLMImageProcessor(), tokenizer, SmolVLMVideoProcessor()).save_pretrained(folder)
    SmolVLMConfig(
        vision_config={
            "image_size": IMAGE_SIZE,
            "patch_size": 8,
            "hidden_size": 64,
            "intermediate_size": 192,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        },
        text_config={
            "model_type": "llama",
            "vocab_size": len(tokenizer),
            "hidden_size": _WIDTH,
            "intermediate_size": 256,
            "num_hidden_layers": 4,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "pad_token_id": 0,
        },
        scale_factor=2,
        image_token_id=special.index("<image>"),
        pad_token_id=0,  # type: ignore[call-arg]
    ).save_pretrained(folder)


def _config() -> SmolVLAConfig:
    return SmolVLAConfig(
        **get_common_config(),
        vlm_model_name="backbone",
        num_vlm_layers=4,
        resize_imgs_with_padding=(IMAGE_SIZE, IMAGE_SIZE),
        freeze_vision_encoder=False,
        train_expert_only=False,
        device="cpu",
    )


class _LandmarkLoss(nn.Module):
    """Asks the image tokens where the object and the goal are.

    A real VLA starts from a pretrained vision tower. This side loss, dropped after training, stands in for that.
    """

    def __init__(self, connector: nn.Module) -> None:
        super().__init__()
        inputs = len(CAMERAS) * _TOKENS_PER_IMAGE * _WIDTH
        self.head = nn.Sequential(nn.LayerNorm(inputs), nn.Linear(inputs, 128), nn.GELU(), nn.Linear(128, 6))
        self._seen: list[Tensor] = []
        connector.register_forward_hook(lambda _module, _inputs, tokens: self._seen.append(tokens))

    def forward(self, landmarks: Tensor) -> Tensor:
        tokens = torch.cat(self._seen, 1).flatten(1)
        self._seen.clear()
        return nn.functional.smooth_l1_loss(self.head(tokens), landmarks * 10, beta=0.1)  # decimetres


def train_policy(
    data: dict[str, np.ndarray], folder: Path, progress_file: Path, steps: int, start: Path | None = None
) -> None:
    """Trains a LeRobot checkpoint, from the weights of the one at `start` if any. Resumes from `progress_file`."""
    torch.manual_seed(0)
    _save_backbone(folder / "backbone")
    with contextlib.chdir(folder):  # LeRobot looks for the backbone from the working directory
        policy = SmolVLAPolicy(_config()).train()
        preprocess, postprocess = make_smolvla_pre_post_processors(policy.config, compute_statistics(data))
    if start:
        load_model(policy, start / "model.safetensors")
    landmark_loss = _LandmarkLoss(policy.model.vlm_with_expert.get_vlm_model().connector)
    backbone = policy.model.vlm_with_expert
    backbone.forward = torch.compile(backbone.forward)
    backbone.get_vlm_model().vision_model.encoder.compile()
    landmarks = torch.from_numpy(data["landmarks"])

    def compute_losses(rows: Tensor) -> dict[str, Tensor]:
        with torch.autocast("cpu", torch.bfloat16):
            flow_loss, _ = policy(preprocess(get_batch(data, rows)))
            return {"flow": flow_loss, "landmark": landmark_loss(landmarks[rows])}

    train_module(nn.ModuleList([policy, landmark_loss]), compute_losses, len(landmarks), steps, progress_file)
    for artifact in (policy, preprocess, postprocess):
        artifact.save_pretrained(folder)
