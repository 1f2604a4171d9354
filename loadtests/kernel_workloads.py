"""The transformer stacks that `gpu_kernels.py` tunes, at their published sizes, and the tilings that it tries."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor, nn

from baton_service.engine.shapes import batch_sizes
from baton_service.kernels import attention, fused, plain
from baton_service.kernels.gated import GatedSite, GatedTiling
from baton_service.kernels.plain import Own, Shared, Stream
from baton_service.kernels.small_matmul import MatmulSite, MatmulTiling
from baton_service.kernels.tiling_table import CallSite
from baton_service.policies.blocks import Block, Parts
from baton_service.policies.layers import Compute

_PADDED_KEY_COUNT = 14
_MAX_MATMUL_ROWS = 4096  # above this, cuBLAS is bound by arithmetic


@dataclass(frozen=True)
class Stack:
    name: str
    width: int
    heads: tuple[int, int, int]
    """Query heads, key heads and their size."""
    mlp_width: int
    token_counts: tuple[int, ...]
    """Of one request. An expert has two: with one branch, and with ACG's two."""
    block_count: int
    """Enough that their weights exceed L2."""
    is_llama_style: bool = True
    """RoPE, RMSNorm, a gated MLP and no biases. Otherwise LayerNorm, a plain MLP and biases."""
    prefix_length: int = 0
    """The keys that an expert reads from the backbone."""
    has_cross_blocks: bool = False
    is_fp8: bool = False
    max_batch: int = 32

    def list_workloads(self) -> list["Workload"]:
        return [Workload(self, size, tokens) for size in batch_sizes(self.max_batch) for tokens in self.token_counts]

    def build_blocks(self, count: int | None = None, *, is_reference: bool = False) -> list[Any]:
        """The weights are the same on every call. The reference uses PyTorch's operations in fp32."""
        torch.manual_seed(0)
        compute = Compute(torch.bfloat16, fused, "fp8" if self.is_fp8 else None)
        compute = Compute(torch.float32, plain) if is_reference else compute
        return [self._build_block(compute, index) for index in range(count or self.block_count)]

    def _build_block(self, compute: Compute, index: int) -> Block:
        def build_linear(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=not self.is_llama_style, dtype=torch.bfloat16)

        heads, kv_heads, head_size = self.heads
        head_counts = [heads] if self.has_cross_blocks and index % 2 else [heads, kv_heads, kv_heads]
        norm = (nn.RMSNorm if self.is_llama_style else nn.LayerNorm)(self.width, 1e-6)
        parts = Parts(
            norms=(norm, norm),
            qkv=[build_linear(self.width, count * head_size) for count in head_counts],
            out=build_linear(heads * head_size, self.width),
            up=[build_linear(self.width, self.mlp_width) for _ in range(2 if self.is_llama_style else 1)],
            down=build_linear(self.mlp_width, self.width),
            activation="gelu_pytorch_tanh",
            head_dim=head_size,
        )
        return Block(compute, parts)


@dataclass(frozen=True)
class Workload:
    stack: Stack
    batch_size: int
    token_count: int

    def __str__(self) -> str:
        return f"{self.stack.name}, {self.batch_size} × {self.token_count} tokens"

    def prepare(self, blocks: list[Any]) -> Callable[[], Tensor]:
        """Return a function that runs `blocks` on seeded inputs, and gives the change of the residual stream."""
        torch.manual_seed(1)
        stack, (_, kv_heads, head_size) = self.stack, self.stack.heads
        x = 0.1 * torch.randn(self.batch_size, self.token_count, stack.width)
        angles = torch.randn(1, self.token_count, head_size // 2)
        cos_sin = torch.cat([angles.cos(), angles.sin()], -1) if stack.is_llama_style else None
        counts = torch.full((self.batch_size, 1), (stack.prefix_length or self.token_count) - _PADDED_KEY_COUNT)
        visible = torch.ones(1, self.token_count, self.token_count, dtype=torch.bool)
        # Large keys make attention selective, so that a wrong one changes the output.
        prefix_shape = (len(blocks), self.batch_size, stack.prefix_length, 2, kv_heads, head_size)
        prefixes = (3 * torch.randn(prefix_shape)).bfloat16().to(blocks[0].out.takes)

        def run() -> Tensor:
            stream = Stream(x)
            for block, prefix in zip(blocks, prefixes, strict=True):
                if not stack.prefix_length:
                    stream = block(stream, cos_sin, counts if stack.is_llama_style else None)
                    continue
                total, query, key, value = block.project(stream, cos_sin)
                own = Own(key, value, visible) if block.kv_heads else None
                # GR00T's self-attention blocks do not read the prefix.
                shared = None if own and not stack.is_llama_style else Shared(prefix[:, :, 0], prefix[:, :, 1], counts)
                stream = block.finish(total, block.attend(query, shared, own))
            return stream.total() - x

        return run


STACKS = {
    stack.name: stack
    for stack in (
        Stack("pi-backbone-fp8", 2048, (8, 1, 256), 16384, (832,), 2, is_fp8=True, max_batch=16),
        Stack("pi-backbone", 2048, (8, 1, 256), 16384, (832,), 2, max_batch=16),
        Stack("pi-expert", 1024, (8, 1, 256), 4096, (50, 100), 8, prefix_length=832),
        Stack("pi-vision", 1152, (16, 16, 72), 4304, (256,), 8, is_llama_style=False, max_batch=6),
        Stack("groot-expert", 1536, (32, 32, 48), 6144, (41, 82), 8, False, prefix_length=64, has_cross_blocks=True),
        Stack("smolvla-expert", 720, (15, 5, 64), 2048, (50, 100), 16, prefix_length=177, has_cross_blocks=True),
    )
}


def list_candidates(site: CallSite) -> list[tuple[int, ...]]:
    if isinstance(site, MatmulSite):
        return list(_list_matmul_tilings(site))
    if isinstance(site, GatedSite):
        return list(_list_gated_tilings(site))
    assert isinstance(site, attention.AttentionSite)
    return list(_list_attention_tilings(site))


def _list_matmul_tilings(site: MatmulSite) -> list[MatmulTiling]:
    """Those that give about one to three programs for each multiprocessor, and the largest tiles for more."""
    tiles = [(64, 32, 128, 4), (64, 64, 128, 3), (64, 64, 128, 5), (64, 128, 64, 5), (128, 64, 64, 5, 8)]
    tiles += [(64, 16, 128, 5)] if site.rows <= 128 else [(128, 128, 64, 3, 8), (128, 128, 64, 5, 8)]
    tilings = []
    for tile in tiles if site.rows <= _MAX_MATMUL_ROWS else []:
        for split_count in (1, 2, 4, 8) if site.epilogue == "split" else (1,):
            program_count = triton.cdiv(site.rows, tile[0]) * triton.cdiv(site.outputs, tile[1]) * split_count
            is_largest = tile[:2] == (128, 128) and split_count == 1
            if program_count >= 45 and (program_count <= (200 if split_count > 1 else 400) or is_largest):
                tilings.append(MatmulTiling(*tile)._replace(splits=split_count))
    return tilings


def _list_gated_tilings(site: GatedSite) -> list[GatedTiling]:
    depth = 128 // site.element_size
    tilings = [
        (128, 64, depth, 5, 4, 1),
        (128, 64, depth, 3, 4, 2),
        (128, 128, depth, 3, 8, 1),
        (256, 64, depth, 4, 8, 1),
    ]
    return [GatedTiling(*tiling) for tiling in tilings] if site.rows > 256 else []


def _list_attention_tilings(site: attention.AttentionSite) -> list[attention.Tiling]:
    if site.head_size < 256:
        tiles = [(64, 64, 4, 2), (64, 64, 4, 3), (64, 128, 4, 1), (16, 64, 4, 2), (32, 64, 2, 3)]
        return [attention.Tiling(*tile, splits=1, prefetch=site.shared_keys > 0) for tile in tiles]
    tilings = []
    for queries, warps, stages, unmasked_keys in [(64, 4, 3, 32), (64, 4, 2, 64), (128, 8, 3, 32), (128, 8, 2, 64)]:
        split_count = min(max(132 // triton.cdiv(8 * site.rows, queries), 1), 8) if site.has_own_keys else 1
        for uses_descriptors in (False, True):
            options = (split_count, unmasked_keys, uses_descriptors, site.has_own_keys and site.rows <= 512)
            tilings.append(attention.Tiling(queries, 32, warps, stages, *options))
    return tilings
