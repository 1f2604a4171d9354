"""Saves a GR00T checkpoint's backbone as a Qwen3-VL folder that a stock vLLM serves."""

import copy
from pathlib import Path

import torch
from safetensors.torch import save_file

from baton_service.errors import SetupError
from baton_service.policies import groot
from baton_service.policies.checkpoint import Checkpoint
from baton_service.policies.groot_processing import GrootProcessing
from baton_service.policies.load_errors import explained
from baton_service.policies.weights import load_weights
from baton_service.settings import PolicySettings


def export_backbone(settings: PolicySettings, out: Path) -> list[str]:
    """Returns the command that serves it."""
    if out.exists() and any(out.iterdir()):
        raise SetupError(f"--out: expected a new or empty folder, got {out}")
    checkpoint = Checkpoint(settings)
    if checkpoint.config.type != "groot":
        raise SetupError(f"checkpoint: expected GR00T, as others need each layer's keys, got {checkpoint.config.type}")
    processing = GrootProcessing(checkpoint)
    qwen = load_weights(checkpoint, groot.FAMILY, torch.device("cpu"), torch.float32)._groot_model.backbone.model
    weights = {f"model.{name}": tensor.contiguous() for name, tensor in qwen.model.state_dict().items()}
    # GR00T reads the states from before this norm, and its own LayerNorm undoes one that only scales.
    weights["model.language_model.norm.weight"] = torch.ones_like(weights["model.language_model.norm.weight"])
    config = copy.deepcopy(qwen.config)
    config.architectures = [type(qwen).__name__]
    config.text_config.num_hidden_layers = len(qwen.model.language_model.layers)
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = True  # so that no head is needed
    with explained(f"cannot write {out}"):
        config.save_pretrained(out)
        processing.save_processor(out)
        save_file(weights, out / "model.safetensors", {"format": "pt"})
    head, grids = processing.layout()
    pixels = processing.image_size
    limits = f'{{"image":{{"count":{len(grids)},"height":{pixels[0]},"width":{pixels[1]}}},"video":0}}'
    return [
        *("vllm", "serve", str(out), "--host", "127.0.0.1", "--port", "8001"),
        *("--runner", "pooling", "--convert", "embed", "--pooler-config", '{"task":"token_embed"}'),
        *("--max-model-len", str(len(head) + processing.max_tokens), "--limit-mm-per-prompt", limits),
        *("--mm-processor-cache-gb", "0", "--no-enable-prefix-caching"),
    ]
