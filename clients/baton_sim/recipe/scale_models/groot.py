"""A scale model of GR00T N1.7, built and trained with LeRobot's own classes."""

from pathlib import Path
from typing import Any
from unittest import mock

import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.groot.groot_n1_7 import GR00TN17, CategorySpecificLinear, GR00TN17Config
from lerobot.policies.groot.modeling_groot import GrootPolicy
from lerobot.policies.groot.processor_groot import GrootN17VLMEncodeStep
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, BatchFeature, Qwen2VLImageProcessor

from baton_service.policies import untrained
from baton_sim.recipe.demonstrations import HORIZON
from baton_sim.recipe.scale_models.vision import cache_columns, fit_patch_embedding, pretrain_vision
from baton_sim.recipe.training import Dataset, compute_statistics, get_batch, get_common_config, train_module
from baton_sim.world import IMAGE_SIZE, TASKS

_WIDTH = 64


def _save_base_model(backbone_directory: Path) -> None:
    """Shrinks the full-size description in `backbone_directory`, and saves random weights for it."""
    tokenizer = AutoTokenizer.from_pretrained(backbone_directory)
    tokenizer.add_tokens(list(TASKS.values()))  # each instruction is one token
    tokenizer.save_pretrained(backbone_directory)
    image_processor = Qwen2VLImageProcessor.from_pretrained(backbone_directory, temporal_patch_size=1)
    image_processor.save_pretrained(backbone_directory)

    qwen = AutoConfig.from_pretrained(backbone_directory)
    qwen.vision_config.update({"depth": 1, "hidden_size": 48, "intermediate_size": 96, "num_heads": 2})
    qwen.vision_config.update({"out_hidden_size": _WIDTH, "num_position_embeddings": 16, "temporal_patch_size": 1})
    qwen.vision_config.deepstack_visual_indexes = []
    qwen.text_config.update({"hidden_size": _WIDTH, "intermediate_size": 128, "num_hidden_layers": 1})
    qwen.text_config.update({"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "dtype": "float32"})
    qwen.text_config.update({"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0})
    qwen.text_config.rope_parameters["mrope_section"] = [8, 4, 4]
    qwen.save_pretrained(backbone_directory)

    config = GR00TN17Config(
        model_name=str(backbone_directory),
        dtype="float32",
        select_layer=1,
        backbone_embedding_dim=_WIDTH,
        hidden_size=_WIDTH,
        input_embedding_dim=_WIDTH,
        max_state_dim=4,
        max_action_dim=4,
        action_horizon=HORIZON,
        max_seq_len=HORIZON,
        max_num_embodiments=11,  # `new_embodiment` has index 10
    )
    attention = {"num_attention_heads": 4, "attention_head_dim": _WIDTH // 4, "dropout": 0.0}
    config.diffusion_model_cfg.update(attention, num_layers=8, output_dim=_WIDTH)
    config.vl_self_attention_cfg.update(attention, num_layers=1)
    model = GR00TN17(config, load_backbone_weights=False)
    for module in model.action_head.modules():  # the default std of 0.02 suits widths above 1,000
        if isinstance(module, CategorySpecificLinear):
            nn.init.normal_(module.W, std=module.W.shape[1] ** -0.5)
    nn.init.normal_(model.action_head.position_embedding.weight, std=0.3)
    model.save_pretrained(backbone_directory / "base")


def _select_rows(columns: dict[str, Tensor], rows: Tensor) -> Any:
    return BatchFeature({name: column[rows] for name, column in columns.items()})


def train_groot(data: Dataset, output_directory: Path, vision_steps: int, steps: int) -> None:
    """Trains the action head on a frozen backbone. The base model and progress files go beside `output_directory`."""
    torch.manual_seed(0)
    work_directory, row_count = output_directory.parent, len(data["state"])
    base_directory = untrained.describe("random:groot", work_directory / "groot-base", **get_common_config())
    config = PreTrainedConfig.from_pretrained(base_directory)
    backbone_directory = Path(config.base_model_path).parent
    _save_base_model(backbone_directory)
    policy = GrootPolicy(config).train()
    preprocess, postprocess = make_pre_post_processors(config, dataset_stats=compute_statistics(data))
    (encode_step,) = (step for step in preprocess.steps if isinstance(step, GrootN17VLMEncodeStep))
    encode_step.model_name = str(backbone_directory)
    encode_step.image_target_size = encode_step.image_crop_size = [IMAGE_SIZE, IMAGE_SIZE]
    backbone, action_head = policy._groot_model.backbone, policy._groot_model.action_head

    patch_embedding = backbone.visual.requires_grad_(True).patch_embed
    fit_patch_embedding(patch_embedding.proj, data)

    def preprocess_rows(rows: Tensor) -> dict[str, Tensor]:
        batch = preprocess(get_batch(data, rows))
        batch["pixel_values"] = patch_embedding(batch["pixel_values"])
        # The processor concatenates the images of all rows along the first axis.
        per_image = {name: batch[name].unflatten(0, (len(rows), -1)) for name in ("pixel_values", "image_grid_thw")}
        names = ("input_ids", "attention_mask", "state", "action", "action_mask", "embodiment_id")
        return {**per_image, **{name: batch[name] for name in names}}

    inputs = cache_columns(preprocess_rows, row_count)
    patches, grids = inputs.pop("pixel_values"), inputs.pop("image_grid_thw")

    def encode_rows(rows: Tensor) -> Tensor:
        tokens: Tensor = backbone.visual(patches[rows].flatten(0, 1), grids[rows].flatten(0, 1)).pooler_output
        return tokens.reshape(len(rows), -1, tokens.shape[-1])

    def run_backbone(rows: Tensor) -> Any:
        images = {"pixel_values": patches[rows].flatten(0, 1), "image_grid_thw": grids[rows].flatten(0, 1)}
        return backbone({**_select_rows(inputs, rows), **images})

    with mock.patch.object(patch_embedding, "forward", lambda cached: cached):
        pretrain_vision(backbone.visual, encode_rows, data, vision_steps, work_directory / "groot-vision-progress.pt")
        features = cache_columns(run_backbone, row_count)

    def compute_losses(rows: Tensor) -> dict[str, Tensor]:
        return {"flow": action_head(_select_rows(features, rows), _select_rows(inputs, rows))["loss"]}

    progress_file = work_directory / "groot-progress.pt"
    train_module(action_head, compute_losses, row_count, steps, progress_file, batch_size=32, learning_rate=2e-3)
    for artifact in (policy, preprocess, postprocess):
        artifact.save_pretrained(output_directory)
