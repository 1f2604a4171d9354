"""The serving pass of π0 and π0.5, over the weights of LeRobot's modules.

Both are PaliGemma with a Gemma expert that attends to it in every layer. π0 gives its expert the state as a token,
and mixes the time into the actions. π0.5 writes the state into the prompt, and the time into adaptive norms.
"""

import logging
from typing import Any

import torch
from lerobot.policies.common.vla_utils import create_sinusoidal_pos_embedding, resize_with_pad_torch
from torch import Tensor, nn
from torch.nn import functional

from baton_client.messages import Resize, Size
from baton_service.engine.sampler import Prefix
from baton_service.kernels.plain import Own, Shared, Stream
from baton_service.policies.blocks import Block, decoder_parts
from baton_service.policies.expert import ActionEmbedding, Branches, apply_identity_attention
from baton_service.policies.family import Family, Weights
from baton_service.policies.frames import to_planes
from baton_service.policies.layers import Compute, Norm, Projection, apply, rotation
from baton_service.policies.processing import Processing
from baton_service.policies.siglip import SigLIP


class _PaliGemmaFlow(nn.Module):
    """Implements all of `FlowModel` but what depends on the time or the state."""

    backbone: Any  # both hold a Block for each depth
    expert: Any
    action_turn: Tensor

    def __init__(self, policy: Any, compute: Compute, state_tokens: int) -> None:
        super().__init__()
        config, pair = policy.config, policy.model.paligemma_with_expert
        vlm, expert = pair.paligemma.model, pair.gemma_expert.model
        self.image_size = tuple(config.image_resolution)
        self.vision = SigLIP(compute, vlm.vision_tower, vlm.vision_tower.embeddings.position_embedding.weight)
        self.connect = Projection(compute.unquantised(), vlm.multi_modal_projector.linear)
        text = vlm.language_model
        self.words = nn.Embedding.from_pretrained(text.embed_tokens.weight.to(compute.dtype))
        self.word_scale = text.embed_tokens.scalar_embed_scale
        self.backbone = nn.ModuleList(Block(compute, decoder_parts(layer), norm_offset=1) for layer in text.layers)

        compute = compute.unquantised()
        self.expert = nn.ModuleList(Block(compute, decoder_parts(layer), norm_offset=1) for layer in expert.layers)
        self.norm = Norm(compute, expert.norm, offset=1)
        self.read_out = Projection(compute.exact(), policy.model.action_out_proj)
        self.depth = len(self.expert)
        self.guidable_layers = tuple(range(self.depth))
        # The ACG authors perturb from three eighths to three quarters of the depth: here layers 7 to 13 of 18.
        self.default_layers = tuple(i for i in range(self.depth) if 3 * self.depth <= 8 * i < 6 * self.depth)

        self.noise_shape, self.step_size = (config.chunk_size, config.max_action_dim), -1 / config.num_inference_steps
        self.rope = (text.config.head_dim, text.config.rope_parameters["rope_theta"])
        token = torch.arange(state_tokens + config.chunk_size)
        self.register_buffer("action_turn", rotation(token.repeat(1, 2), *self.rope))
        is_state = token < state_tokens  # all see it, and it sees no action
        visible = is_state | ~is_state[:, None]
        self.branches = Branches(visible, visible)

    def _waves(self, config: Any) -> Tensor:
        """Each step's time, encoded: (steps, width)."""
        times = torch.tensor([1 + step * self.step_size for step in range(config.num_inference_steps)])
        width, periods = self.read_out.weight.shape[1], (config.min_period, config.max_period)
        return torch.as_tensor(create_sinusoidal_pos_embedding(times, width, *periods, times.device)).float()

    def fit_images(self, frames: Tensor) -> Tensor:
        images = to_planes(frames, self.action_turn.device) / 255
        return images if images.shape[2:] == self.image_size else resize_with_pad_torch(images, *self.image_size)

    def first_resize(self, trained: Size) -> Resize:
        return Resize(size=self.image_size, keep_aspect=True, filter="point-bilinear")

    def encode_prefix(self, images: Tensor, tokens: Tensor, token_counts: Tensor, state: Tensor) -> Prefix:
        seen = self.connect(self.vision(images.flatten(0, 1))).unflatten(0, images.shape[:2]).flatten(1, 2)
        stream = Stream(torch.cat([seen.float(), self.words(tokens).float() * self.word_scale], 1))
        # RoPE is relative, so count back from the expert's first token: then its positions are the same for all.
        counts = seen.shape[1] + token_counts
        turn = rotation(torch.arange(stream.x.shape[1], device=counts.device) - counts, *self.rope)

        keys, values = [], []
        for index, block in enumerate(self.backbone):
            x, query, key, value = block.project(stream, turn)
            keys.append(key)
            values.append(value)
            if index < self.depth - 1:  # nothing reads the last layer's output
                stream = block.finish(x, block.attend(query, Shared(key, value, counts)))
        return Prefix(keys, values, counts)

    def _layer(self, index: int, stream: Stream, prefix: Prefix, incoherent: bool, adapted: Tensor | None) -> Stream:
        block, tokens = self.expert[index], stream.x.shape[1]
        x, query, key, value = block.project(stream, self.action_turn[:, :tokens], adapted)
        shared = Shared(prefix.keys[index], prefix.values[index], prefix.counts)
        own = Own(key, value, self.branches.visible(tokens, incoherent))
        attended = block.attend(query, shared, own)
        if incoherent:
            apply_identity_attention(attended, value, self.noise_shape[0])
        after: Stream = block.finish(x, attended, adapted)
        return after

    def _velocity(self, stream: Stream, adapted: Tensor | None) -> Tensor:
        velocity: Tensor = self.read_out(self.norm(stream, torch.float32, adapted)[1])
        return velocity


class Pi0(_PaliGemmaFlow):
    def __init__(self, policy: Any, processing: Processing, compute: Compute) -> None:
        super().__init__(policy, compute, state_tokens=1)
        model = policy.model
        self.embed_state = Projection(compute.exact(), model.state_proj)
        mlp = (model.action_time_mlp_in, model.action_time_mlp_out)
        self.embed_action = ActionEmbedding(compute, model.action_in_proj, *mlp, self._waves(policy.config))

    @property
    def step_inputs(self) -> Tensor:
        return self.embed_action.constants

    def first_resize(self, trained: Size) -> Resize:
        return Resize(size=self.image_size, keep_aspect=True, filter="point-bilinear")

    def encode_prefix(self, images: Tensor, tokens: Tensor, token_counts: Tensor, state: Tensor) -> Prefix:
        keys, values, counts, _ = super().encode_prefix(images, tokens, token_counts, state)
        state = functional.pad(state, (0, self.embed_state.weight.shape[1] - state.shape[1]))
        return Prefix(keys, values, counts, (self.embed_state(state)[:, None],))

    def embed_actions(self, actions: Tensor, step: Tensor, prefix: Prefix) -> Tensor:
        return torch.cat([*prefix.lead, self.embed_action(actions, step)], 1)

    def run_layer(self, index: int, stream: Stream, step: Tensor, prefix: Prefix, incoherent: bool) -> Stream:
        return self._layer(index, stream, prefix, incoherent, None)

    def read_velocity(self, stream: Stream, step: Tensor) -> Tensor:
        return self._velocity(stream, None)


class Pi05(_PaliGemmaFlow):
    step_inputs: Tensor  # (steps, 2 × depth + 1 norms, scale and shift and gate, width)

    def __init__(self, policy: Any, processing: Processing, compute: Compute) -> None:
        super().__init__(policy, compute, state_tokens=0)
        model, expert = policy.model, policy.model.paligemma_with_expert.gemma_expert.model
        self.embed_action = Projection(compute.exact(), model.action_in_proj)
        # The norms depend on the time alone, so their 116M weights reduce to this table.
        time = functional.silu(apply(model.time_mlp_in, self._waves(policy.config)))
        time = functional.silu(apply(model.time_mlp_out, time))
        norms = [norm for layer in expert.layers for norm in decoder_parts(layer).norms] + [expert.norm]
        table = torch.stack([apply(norm.dense, time).unflatten(1, (3, -1)) for norm in norms], 1)
        table[:, :, 0] += 1
        self.register_buffer("step_inputs", table)

    def embed_actions(self, actions: Tensor, step: Tensor, prefix: Prefix) -> Tensor:
        hidden: Tensor = self.embed_action(actions)
        return hidden

    def run_layer(self, index: int, stream: Stream, step: Tensor, prefix: Prefix, incoherent: bool) -> Stream:
        return self._layer(index, stream, prefix, incoherent, step[2 * index : 2 * index + 2])

    def read_velocity(self, stream: Stream, step: Tensor) -> Tensor:
        return self._velocity(stream, step[-1])


def _from_openpi(policy: Any, weights: Weights) -> Weights:
    """Checkpoints converted from openpi have other names, and hold the word embeddings only as the tied head."""
    logging.disable(logging.WARNING)  # it warns of every patch embedding
    try:
        fixed = policy._fix_pytorch_state_dict_keys(weights, policy.config)
    finally:
        logging.disable(logging.NOTSET)
    return {f"model.{name.removeprefix('model.')}": tensor for name, tensor in fixed.items()}


# Measured on scale models (docs/evaluation.md#default-guidance): λ = 0.25 lowered the action variation of π0 at
# equal success, and no λ was confirmed to do so for π0.5.
PI0 = Family(Pi0, guidance=0.25, rename=_from_openpi)
PI05 = Family(Pi05, guidance=0.0, rename=_from_openpi)
