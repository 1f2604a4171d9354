"""Qwen3-VL, cut short, as GR00T's backbone: a fixed run of images, and then each request's own text."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from baton_service.kernels.plain import Own, Stream
from baton_service.policies.blocks import Block, Parts, decoder_parts
from baton_service.policies.layers import Affine, Compute, Norm, Projection


def _turn(rotary: Any, positions: Tensor) -> Tensor:
    """Qwen's own rotary module, built again because the loaded one has empty buffers, in the layout of `rotate`."""
    cos, sin = type(rotary)(rotary.config)(positions.float(), positions)
    half = cos.shape[-1] // 2
    return torch.cat([cos[..., :half], sin[..., :half]], -1).reshape(1, -1, 2 * half)


def _vision_parts(block: Any, activation: str) -> Parts:
    attention, mlp = block.attn, block.mlp
    norms = (block.norm1, block.norm2)
    return Parts(
        norms, [attention.qkv], attention.proj, [mlp.linear_fc1], mlp.linear_fc2, activation, attention.head_dim
    )


class _Merger(nn.Module):
    """Joins each square of patches into one token of the language model."""

    def __init__(self, compute: Compute, source: Any) -> None:
        super().__init__()
        self.norm, self.norm_width = Norm(compute, source.norm), source.norm.normalized_shape[0]
        self.up, self.down = (
            Projection(compute.unquantised(), part) for part in (source.linear_fc1, source.linear_fc2)
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(Stream(x.reshape(len(x), -1, self.norm_width)), self.up.takes)[1]
        tokens: Tensor = self.down(functional.gelu(self.up(normed.reshape(len(x), -1, self.up.weight.shape[1]))))
        return tokens


class _Vision(nn.Module):
    positions: Tensor
    turn: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, compute: Compute, tower: Any, image_processor: Any, grid: Tensor) -> None:
        super().__init__()
        self.patch, self.merge, self.taps = tower.patch_size, tower.spatial_merge_size, tower.deepstack_visual_indexes
        self.register_buffer("mean", torch.tensor(image_processor.image_mean)[:, None, None])
        self.register_buffer("std", torch.tensor(image_processor.image_std)[:, None, None])
        embed = tower.patch_embed.proj  # it takes a still image as two equal frames
        self.embed = Projection(compute.unquantised(), Affine(embed.weight.float().sum(2), embed.bias))
        corners, shares = get_vision_interpolation_indices_and_weights(
            grid, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, self.merge
        )
        self.register_buffer("positions", (tower.pos_embed.weight[corners].float() * shares[:, :, None]).sum(1))
        self.register_buffer("turn", _turn(tower.rotary_pos_emb, get_vision_position_ids(grid, self.merge)))
        self.blocks = nn.ModuleList(Block(compute, _vision_parts(b, tower.config.hidden_act)) for b in tower.blocks)
        self.mergers = nn.ModuleList(_Merger(compute, part) for part in (*tower.deepstack_merger_list, tower.merger))

    def forward(self, images: Tensor) -> list[Tensor]:
        """(N, 3, H, W) in 0..1 to (N, tokens, width): once for each tapped block, and last for the tower's output."""
        pixels = ((images - self.mean) / self.std).to(self.embed.takes)
        squares = pixels.unflatten(3, (-1, self.merge, self.patch)).unflatten(2, (-1, self.merge, self.patch))
        patches = squares.permute(0, 2, 5, 3, 6, 1, 4, 7).flatten(5).flatten(1, 4)
        stream, tapped = Stream(self.embed(patches) + self.positions), []
        for index, block in enumerate(self.blocks):
            stream = block(stream, self.turn)
            if index in self.taps:
                stream = Stream(stream.total())
                tapped.append(stream.x)
        return [merger(x) for merger, x in zip(self.mergers, [*tapped, stream.total()], strict=True)]


class Qwen3VL(nn.Module):
    blocks: Any
    head: Tensor
    image_slots: Tensor
    turn: Tensor

    def __init__(
        self, compute: Compute, model: Any, image_processor: Any, head: Tensor, grids: Tensor, max_tokens: int
    ) -> None:
        """head (L,) is the tokens that start every request, with a run of placeholders for each of `grids`."""
        super().__init__()
        self.vision = _Vision(compute, model.visual, image_processor, grids[:1])
        text = model.language_model
        self.words = nn.Embedding.from_pretrained(text.embed_tokens.weight.to(compute.dtype))
        self.blocks = nn.ModuleList(Block(compute, decoder_parts(layer)) for layer in text.layers)
        self.register_buffer("head", self.words(head).float()[None])
        is_image = functional.pad(head == model.config.image_token_id, (0, max_tokens))
        self.register_buffer("image_slots", is_image.nonzero()[:, 0])
        positions, _ = model.get_rope_index(is_image[None].long(), is_image[None].int(), grids)
        self.register_buffer("turn", _turn(text.rotary_emb, positions))

    def forward(self, images: Tensor, tokens: Tensor) -> Stream:
        """The last layer's output, before any norm. Text is padded on the right, where nothing real can see it."""
        batch = len(images)
        *tapped, seen = (part.reshape(batch, -1, part.shape[2]).float() for part in self.vision(images.flatten(0, 1)))
        if (repeats := len(self.image_slots) // seen.shape[1]) > 1:  # `GrootProcessing.frame_repeats`
            *tapped, seen = (part.repeat(1, repeats, 1) for part in (*tapped, seen))
        x = torch.cat([self.head.expand(batch, -1, -1), self.words(tokens).float()], 1)
        stream, order = Stream(x.index_copy_(1, self.image_slots, seen)), torch.arange(x.shape[1], device=x.device)
        causal, turn = (order[:, None] >= order)[None], self.turn[:, : x.shape[1]]
        for index, block in enumerate(self.blocks):
            # `tapped` goes in after its layer. GR00T reads the last layer from before that.
            if 0 < index <= len(tapped):
                stream = Stream(stream.total().index_add_(1, self.image_slots, tapped[index - 1]))
            x, query, key, value = block.project(stream, turn)
            stream = block.finish(x, block.attend(query, None, Own(key, value, causal)))
        return stream
