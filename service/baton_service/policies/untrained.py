"""Each family at its published size, with random weights, for benchmarks that need no hub."""

from pathlib import Path
from typing import Any

import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.factory import make_policy_config, make_pre_post_processors
from lerobot.policies.groot.groot_n1_7 import GR00TN17Config, _cosmos_reason2_qwen3_vl_config
from lerobot.utils.constants import ACTION, OBS_IMAGES, OBS_STATE
from tokenizers import ByteLevelBPETokenizer, pre_tokenizers
from torch import Tensor
from transformers import (
    Qwen2VLImageProcessor,
    Qwen3VLVideoProcessor,
    SmolVLMConfig,
    SmolVLMImageProcessor,
    SmolVLMProcessor,
    SmolVLMVideoProcessor,
    TokenizersBackend,
)

from baton_service.errors import SetupError

PREFIX = "random:"
PROMPTS = ("open the drawer", "carry the puck to the goal", "slide the window open", "press the button")
_STATE_DIM, _ACTION_DIM = 8, 7
# As in each family's published benchmarks: how many cameras, and the side of their frames.
_CAMERAS = {"smolvla": (2, 512), "pi0": (3, 224), "pi05": (3, 224), "groot": (1, 256)}
NAMES = [PREFIX + family for family in _CAMERAS]

_SMOLVLM_TOKENS = {
    "image_token": "<image>",
    "fake_image_token": "<fake_token_around_image>",
    "global_image_token": "<global-img>",
    "end_of_utterance_token": "<end_of_utterance>",
}
_QWEN_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_QWEN_CHAT = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>{{ '\\n' }}{% endfor %}"
)


def _tokenizer(special: list[str], **named: str) -> Any:
    """A word of PROMPTS is one token, and so is a digit, as in the real vocabularies."""
    merges = ByteLevelBPETokenizer()
    merges._tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), merges.pre_tokenizer])
    texts = [*PROMPTS, " " + " ".join(PROMPTS), "user Task: State: Action", "Action"]
    merges.train_from_iterator(texts, min_frequency=1, special_tokens=["<pad>", *special], show_progress=False)
    return TokenizersBackend(tokenizer_object=merges._tokenizer, pad_token="<pad>", **named)


def _smolvla(backbone: Path) -> dict[str, Any]:
    tokenizer = _tokenizer(list(_SMOLVLM_TOKENS.values()), **_SMOLVLM_TOKENS)
    SmolVLMProcessor(SmolVLMImageProcessor(), tokenizer, SmolVLMVideoProcessor()).save_pretrained(backbone)
    vision = {"image_size": 512, "patch_size": 16, "hidden_size": 768, "num_attention_heads": 12}
    text = {"model_type": "llama", "vocab_size": 49280, "hidden_size": 960, "intermediate_size": 2560, "head_dim": 64}
    SmolVLMConfig(
        vision_config={**vision, "intermediate_size": 3072, "num_hidden_layers": 12},
        text_config={**text, "num_hidden_layers": 16, "num_attention_heads": 15, "num_key_value_heads": 5},
        scale_factor=4,
        image_token_id=tokenizer.image_token_id,
        pad_token_id=0,  # type: ignore[call-arg]
    ).save_pretrained(backbone)
    return {"vlm_model_name": str(backbone)}


def _pi(backbone: Path) -> dict[str, Any]:
    _tokenizer([]).save_pretrained(backbone)
    return {"text_tokenizer_name": str(backbone)}


def _groot(backbone: Path) -> dict[str, Any]:
    tokenizer, qwen = _tokenizer(_QWEN_TOKENS), _cosmos_reason2_qwen3_vl_config()
    tokenizer.chat_template = _QWEN_CHAT
    ids = tokenizer.convert_tokens_to_ids(_QWEN_TOKENS[2:])
    qwen.vision_start_token_id, qwen.vision_end_token_id, qwen.image_token_id, qwen.video_token_id = ids
    images = Qwen2VLImageProcessor(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    for part in (qwen, tokenizer, images, Qwen3VLVideoProcessor()):
        part.save_pretrained(backbone)
    GR00TN17Config(model_name=str(backbone)).save_pretrained(backbone / "base")
    return {"base_model_path": str(backbone / "base")}


def describe(name: str, folder: Path, **changes: Any) -> Path:
    """Writes all of a LeRobot checkpoint but its weights. `changes` are to its config."""
    if name not in NAMES:
        raise SetupError(f"checkpoint: expected one of {NAMES}, got {name!r}")
    family = name.removeprefix(PREFIX)
    backbone = folder / ("Qwen/Qwen3-VL" if family == "groot" else "backbone")  # LeRobot knows GR00T's by its name
    count, side = _CAMERAS[family]
    cameras = {f"{OBS_IMAGES}.camera{n + 1}": PolicyFeature(FeatureType.VISUAL, (3, side, side)) for n in range(count)}
    fields = {
        "input_features": {OBS_STATE: PolicyFeature(FeatureType.STATE, (_STATE_DIM,)), **cameras},
        "output_features": {ACTION: PolicyFeature(FeatureType.ACTION, (_ACTION_DIM,))},
        **{"smolvla": _smolvla, "groot": _groot}.get(family, _pi)(backbone),
    }
    config = make_policy_config(family, device="cpu", **{**fields, **changes})
    statistics = {}
    for key, feature in ((OBS_STATE, config.robot_state_feature), (ACTION, config.action_feature)):
        mean, std = torch.linspace(-0.2, 0.3, feature.shape[0]), torch.linspace(0.8, 1.2, feature.shape[0])
        spreads = {"min": -1.2, "q01": -1, "q99": 1, "max": 1.2}
        statistics[key] = {"mean": mean, "std": std, **{name: mean + std * by for name, by in spreads.items()}}
    pipelines = make_pre_post_processors(config, dataset_stats=statistics)
    for step in pipelines[0].steps:
        if hasattr(step, "model_name"):  # GR00T's, which always names the published backbone
            step.model_name = str(backbone)
    for part in (config, *pipelines):
        part.save_pretrained(folder)
    return folder


def draw(like: dict[str, Tensor], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """The same values on every call for one kind of device. Matrices are rounded to `dtype`."""
    generator, drawn = torch.Generator(device).manual_seed(0), {}
    for name, tensor in like.items():
        values = torch.empty(tensor.shape, device=device).normal_(0, 0.02, generator=generator)
        is_scale = tensor.ndim == 1 and name.endswith("weight")
        drawn[name] = values.add_(0.5) if is_scale else values.to(dtype if tensor.ndim > 1 else values.dtype)
    return drawn
