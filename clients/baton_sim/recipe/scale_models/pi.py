"""Scale models of π0 and π0.5, built and trained with LeRobot's own classes."""

from pathlib import Path
from typing import Any
from unittest import mock

import torch
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.utils.constants import ACTION, OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS, OBS_STATE
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from torch import Tensor, nn
from transformers import TokenizersBackend

from baton_sim.recipe.scale_models.pi_sizes import PiSizes, override_pi_sizes
from baton_sim.recipe.scale_models.vision import cache_columns, fit_patch_embedding, pretrain_vision
from baton_sim.recipe.training import (
    Dataset,
    compute_statistics,
    get_batch,
    get_common_config,
    get_images,
    train_module,
)
from baton_sim.world import IMAGE_SIZE, TASKS

SIZES = PiSizes(
    backbone_width=48,
    expert_width=64,
    mlp_width=128,
    depth=6,
    head_dim=16,
    vocab_size=64,
    vision={
        "patch_size": 32,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    },
)


def _save_tokenizer(directory: Path) -> None:
    """Each instruction is one token, and so is each digit of the state that π0.5 writes into its prompt."""
    words = ["<pad>", "<unk>", *TASKS.values(), *"0123456789"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    template = pre_tokenizers.Split(Regex(r"Task: |, State: |;\nAction: |\n| (?=[-\d])"), "removed")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([template, pre_tokenizers.Digits(individual_digits=True)])
    TokenizersBackend(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(directory)


def train_pi(family: str, data: Dataset, output_directory: Path, vision_steps: int, steps: int) -> None:
    """Trains a checkpoint of `family`, "pi0" or "pi05". Progress files go beside `output_directory`."""
    torch.manual_seed(0)
    work_directory, row_count = output_directory.parent, len(data["state"])
    _save_tokenizer(work_directory / "pi-tokenizer")
    config = make_policy_config(
        family,
        **get_common_config(),
        image_resolution=(IMAGE_SIZE, IMAGE_SIZE),
        text_tokenizer_name=str(work_directory / "pi-tokenizer"),
        tokenizer_max_length=16,
        device="cpu",
    )
    with override_pi_sizes(SIZES):
        policy = get_policy_class(family)(config).train()
    preprocess, postprocess = make_pre_post_processors(config, dataset_stats=compute_statistics(data))
    model, pair = policy.model, policy.model.paligemma_with_expert

    tower = nn.ModuleList([pair.paligemma.model.vision_tower, pair.paligemma.model.multi_modal_projector])
    patch_embedding = pair.paligemma.model.vision_tower.embeddings.patch_embedding
    fit_patch_embedding(patch_embedding, data)

    def embed_patches(rows: Tensor) -> dict[str, Tensor]:
        images = get_images(data, rows) * 2 - 1
        return {"patches": patch_embedding(images.flatten(0, 1)).unflatten(0, images.shape[:2])}

    patches = cache_columns(embed_patches, row_count)["patches"]

    def encode_rows(rows: Tensor) -> Tensor:
        with mock.patch.object(patch_embedding, "forward", lambda cached: cached):
            tokens: Tensor = pair.embed_image(patches[rows].flatten(0, 1))
        return tokens.reshape(len(rows), -1, tokens.shape[-1])

    # Both families use one progress file, so the second loads the tower that the first trained.
    pretrain_vision(tower, encode_rows, data, vision_steps, work_directory / "pi-vision-progress.pt")

    def compute_columns(rows: Tensor) -> dict[str, Tensor]:
        batch = preprocess(get_batch(data, rows))
        names = (OBS_LANGUAGE_TOKENS, OBS_LANGUAGE_ATTENTION_MASK, OBS_STATE, ACTION)
        return {"image_tokens": encode_rows(rows), **{name: batch[name] for name in names}}

    columns = cache_columns(compute_columns, row_count)
    token_count = int(columns[OBS_LANGUAGE_ATTENTION_MASK].sum(1).max())

    def compute_losses(rows: Tensor) -> dict[str, Tensor]:
        batch = {name: column[rows] for name, column in columns.items()}
        inputs: list[Any] = [[batch["image_tokens"]], [torch.ones(len(rows), dtype=torch.bool)]]
        inputs += [batch[name][:, :token_count] for name in (OBS_LANGUAGE_TOKENS, OBS_LANGUAGE_ATTENTION_MASK)]
        if family == "pi0":
            inputs.append(batch[OBS_STATE])
        noise, time = model.sample_noise(batch[ACTION].shape, "cpu"), model.sample_time(len(rows), "cpu")
        return {"flow": model(*inputs, batch[ACTION], noise, time).mean()}

    with mock.patch.object(pair, "embed_image", lambda image_tokens: image_tokens):
        progress_file = work_directory / f"{family}-progress.pt"
        train_module(policy, compute_losses, row_count, steps, progress_file, batch_size=32, learning_rate=3e-3)
    for artifact in (policy, preprocess, postprocess):
        artifact.save_pretrained(output_directory)
