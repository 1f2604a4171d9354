"""Overrides the sizes of π0 and π0.5, which LeRobot hard-codes."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from lerobot.policies.pi0 import modeling_pi0
from lerobot.policies.pi05 import modeling_pi05

_HEAD_COUNT = 8  # LeRobot's training pass hard-codes it


@dataclass(frozen=True)
class PiSizes:
    backbone_width: int
    expert_width: int
    mlp_width: int
    depth: int
    head_dim: int
    vocab_size: int
    vision: dict[str, int]
    """Fields of the SigLIP config."""


@contextlib.contextmanager
def override_pi_sizes(sizes: PiSizes) -> Iterator[None]:
    """A checkpoint does not record `sizes`, so both building and loading it must run inside this context."""

    def get_gemma_config(variant: str) -> Any:
        width = sizes.backbone_width if variant == "gemma_2b" else sizes.expert_width
        return modeling_pi05.GemmaConfig(width, sizes.depth, sizes.mlp_width, _HEAD_COUNT, 1, sizes.head_dim)

    def wrap_constructor(model_class: Any) -> Callable[[Any], Any]:
        def build_model(config: Any) -> Any:
            config.get_text_config().vocab_size = sizes.vocab_size
            if vision_config := getattr(config, "vision_config", None):
                vision_config.update({**sizes.vision, "projection_dim": sizes.backbone_width})
            return model_class(config=config)

        return build_model

    with contextlib.ExitStack() as patches:
        for module in (modeling_pi0, modeling_pi05):
            patches.enter_context(mock.patch.object(module, "get_gemma_config", get_gemma_config))
            for name in ("PaliGemmaForConditionalGenerationWithPiGemma", "PiGemmaForCausalLM"):
                patches.enter_context(mock.patch.object(module, name, wrap_constructor(getattr(module, name))))
        yield
