"""SmolVLA's serving pass, over the weights of LeRobot's module."""

import copy
import math
from typing import Any

import torch
from lerobot.policies.common.vla_utils import create_sinusoidal_pos_embedding, resize_with_pad
from torch import Tensor, nn
from torch.nn import functional

from baton_client.messages import Resize, Size
from baton_service.engine.sampler import Prefix
from baton_service.errors import Untuned
from baton_service.kernels.plain import Own, Shared, Stream
from baton_service.policies.blocks import Block, decoder_parts
from baton_service.policies.expert import ActionEmbedding, Branches, apply_identity_attention
from baton_service.policies.family import Family
from baton_service.policies.frames import to_planes
from baton_service.policies.layers import Compute, Norm, Projection, rotation
from baton_service.policies.processing import Processing
from baton_service.policies.siglip import SigLIP

_ROPE_BASE = 10_000  # LeRobot ignores the backbone's own


class _Vision(nn.Module):
    def __init__(self, compute: Compute, vlm: Any, size: tuple[int, int]) -> None:
        super().__init__()
        tower = vlm.vision_model
        # A black image's embedding is the patch bias plus the positions that this image size selects.
        everywhere = torch.ones(1, size[0] // tower.patch_size, size[1] // tower.patch_size, dtype=torch.bool)
        embeddings = copy.deepcopy(tower.embeddings).float()
        positions = embeddings(torch.zeros(1, 3, *size), everywhere)[0] - embeddings.patch_embedding.bias
        self.tower = SigLIP(compute, tower, positions)
        self.side, self.merge = math.isqrt(len(positions)), vlm.connector.scale_factor
        self.connect = Projection(compute.unquantised(), vlm.connector.modality_projection.proj)

    def forward(self, images: Tensor) -> Tensor:
        """(N, 3, H, W) to (N, tokens, width)."""
        blocks = self.tower(images).unflatten(1, (self.side // self.merge, self.merge) * 2)
        tokens: Tensor = self.connect(blocks.transpose(2, 3).flatten(3).flatten(1, 2))
        return tokens.float()


class SmolVLA(nn.Module):
    """Implements `FlowModel`. An expert layer is joint (prefix and actions) or cross (the prefix alone)."""

    backbone: Any  # both hold a Block for each depth
    expert: Any
    readers: Any  # a cross layer's key and value projections
    action_turn: Tensor
    image_start: Tensor
    image_end: Tensor

    def __init__(self, policy: Any, processing: Processing, compute: Compute) -> None:
        super().__init__()
        config, model = policy.config, policy.model
        source = model.vlm_with_expert
        if config.adapt_to_pi_aloha:
            raise Untuned("it sets adapt_to_pi_aloha")
        if config.empty_cameras and config.add_image_special_tokens:
            raise Untuned("it sets both empty_cameras and add_image_special_tokens")
        if source.num_expert_layers != source.num_vlm_layers:
            raise Untuned("its expert is shallower than its backbone")
        if config.resize_imgs_with_padding is None:
            raise Untuned("it does not resize its images")
        self.image_size = (config.resize_imgs_with_padding[1], config.resize_imgs_with_padding[0])
        self.vision = _Vision(compute, source.get_vlm_model(), self.image_size)

        text = source.get_vlm_model().text_model
        self.words = nn.Embedding.from_pretrained(text.embed_tokens.weight.to(compute.dtype))
        marks = self.words.weight[[model.fake_image_token, model.global_image_token]].float()
        self.register_buffer("image_start", marks[: 2 * config.add_image_special_tokens])
        self.register_buffer("image_end", marks[: 1 * config.add_image_special_tokens])
        self.embed_state = Projection(compute.exact(), model.state_proj)
        self.backbone = nn.ModuleList(Block(compute, decoder_parts(layer)) for layer in text.layers)

        compute, every, self.depth = compute.unquantised(), config.self_attn_every_n_layers, source.num_vlm_layers
        self.guidable_layers = joint = tuple(
            i for i in range(self.depth) if "cross" not in config.attention_mode or (every > 0 and i % every == 0)
        )
        # The ACG authors perturb the middle of the network: here layers 6, 8 and 10 of 16.
        self.default_layers = tuple(i for i in joint if 3 * self.depth <= 8 * i <= 5 * self.depth) or joint[-1:]
        self.expert, self.readers = nn.ModuleList(), nn.ModuleList()
        for index, layer in enumerate(source.lm_expert.layers):
            self.expert.append(Block(compute, decoder_parts(layer, cross=index not in joint)))
            reads = () if index in joint else (layer.self_attn.k_proj, layer.self_attn.v_proj)
            self.readers.append(nn.ModuleList(Projection(compute, part) for part in reads))

        horizon, self.head_dim = config.chunk_size, source.config.text_config.head_dim
        self.noise_shape, self.step_size = (horizon, config.max_action_dim), -1 / config.num_steps
        self.register_buffer("action_turn", rotation(torch.arange(horizon).repeat(1, 2), self.head_dim, _ROPE_BASE))
        causal = torch.ones(horizon, horizon).tril().bool()
        self.branches = Branches(causal, causal)
        times = torch.tensor([1 + step * self.step_size for step in range(config.num_steps)])
        periods = (config.min_period, config.max_period)
        waves = create_sinusoidal_pos_embedding(times, source.expert_hidden_size, *periods, times.device)
        mlp = (model.action_time_mlp_in, model.action_time_mlp_out)
        self.embed_action = ActionEmbedding(compute, model.action_in_proj, *mlp, waves)
        self.norm = Norm(compute, source.lm_expert.norm)
        self.read_out = Projection(compute.exact(), model.action_out_proj)

    @property
    def step_inputs(self) -> Tensor:
        return self.embed_action.constants

    def fit_images(self, frames: Tensor) -> Tensor:
        images = to_planes(frames, self.action_turn.device) / 255
        return torch.as_tensor(resize_with_pad(images, *self.image_size, pad_value=0))

    def first_resize(self, trained: Size) -> Resize:
        return Resize(size=self.image_size, keep_aspect=True, filter="point-bilinear")

    def encode_prefix(self, images: Tensor, tokens: Tensor, token_counts: Tensor, state: Tensor) -> Prefix:
        batch, cameras = images.shape[:2]
        scale = math.sqrt(self.words.embedding_dim)
        seen = self.vision(images.flatten(0, 1)) * scale
        start, end = (marks.expand(batch * cameras, -1, -1) for marks in (self.image_start, self.image_end))
        seen = torch.cat([start, seen, end], 1).unflatten(0, (batch, cameras)).flatten(1, 2)
        state = functional.pad(state, (0, self.embed_state.weight.shape[1] - state.shape[1]))
        x = torch.cat([seen, self.embed_state(state)[:, None], self.words(tokens).float() * scale], 1)

        # The state's position is after the text, but it lies before it, so that all padding comes last.
        slot, counts = torch.arange(x.shape[1], device=x.device), seen.shape[1] + 1 + token_counts
        is_state = slot == seen.shape[1]
        positions = torch.where(is_state, counts - 1, slot - (slot > seen.shape[1]).long())
        visible = (slot < counts)[:, None] & (is_state[:, None] | ~is_state)  # only the state token sees the state
        turn = rotation(positions, self.head_dim, _ROPE_BASE)
        # In a joint layer the actions follow the prefix. RoPE is relative, so count back from the first action
        # instead: then actions have the same positions in every request, as they do in cross layers.
        turn_back = rotation(positions - counts, self.head_dim, _ROPE_BASE)

        stream, keys, values = Stream(x), [], []
        for index, (block, reader) in enumerate(zip(self.backbone, self.readers, strict=True)):
            x, query, key, value = block.project(stream, turn if len(reader) else turn_back)
            keys.append(reader[0](key.flatten(2)).view_as(key) if len(reader) else key)
            values.append(reader[1](value.flatten(2)).view_as(value) if len(reader) else value)
            if index < self.depth - 1:  # nothing reads the last layer's output
                stream = block.finish(x, block.attend(query, None, Own(key, value, visible)))
        return Prefix(keys, values, counts)

    def embed_actions(self, actions: Tensor, step: Tensor, prefix: Prefix) -> Tensor:
        hidden: Tensor = self.embed_action(actions, step)
        return hidden

    def run_layer(self, index: int, stream: Stream, step: Tensor, prefix: Prefix, incoherent: bool) -> Stream:
        block, tokens = self.expert[index], stream.x.shape[1]
        x, query, key, value = block.project(stream, self.action_turn[:, :tokens])
        own = Own(key, value, self.branches.visible(tokens, incoherent)) if block.kv_heads else None
        shared = Shared(prefix.keys[index], prefix.values[index], prefix.counts)
        attended = block.attend(query, shared, own)
        if incoherent:
            apply_identity_attention(attended, value, self.noise_shape[0])
        after: Stream = block.finish(x, attended)
        return after

    def read_velocity(self, stream: Stream, step: Tensor) -> Tensor:
        velocity: Tensor = self.read_out(self.norm(stream, torch.float32)[1])
        return velocity


# The least λ tried, and within a point of the best success on two scale models (docs/evaluation.md#guidance).
FAMILY = Family(SmolVLA, guidance=0.5)
