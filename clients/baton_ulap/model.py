"""The ultra-lightweight local action predictor (VLA-ULAP, figure 2), without its frozen encoder.

The paper gives the parts and their parameter counts. The norms and position tables are chosen to meet those.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from baton_client.bundle import Manifest


@dataclass(frozen=True)
class Sizes:
    """The defaults are the paper's."""

    width: int = 192
    layers: int = 3
    heads: int = 3
    feedforward: int = 768
    motion_width: int = 512
    summary: int = 128


class Scaler(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    def fit(self, values: Tensor) -> None:
        # A joint that never moved in training must not turn its sensor noise into a huge input.
        self.mean, self.std = values.mean(0), values.std(0, correction=0).clamp_min(1e-3)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std


class Units(nn.Module):
    """Between the robot's units and the model's, which are standardised and, for some joints, relative."""

    anchors: Tensor

    def __init__(self, state_dim: int, anchors: Tensor) -> None:
        super().__init__()
        self.register_buffer("anchors", anchors)
        self.states, self.actions = Scaler(state_dim), Scaler(len(anchors))

    def fit(self, states: Tensor, chunks: Tensor, known: Tensor) -> None:
        self.states.fit(states)
        self.actions.fit((chunks - self._origin(states))[known])

    def to_model(self, chunks: Tensor, states: Tensor) -> Tensor:
        standard: Tensor = self.actions(chunks - self._origin(states))
        return standard

    def to_robot(self, chunks: Tensor, states: Tensor) -> Tensor:
        return chunks * self.actions.std + self.actions.mean + self._origin(states)

    def _origin(self, states: Tensor) -> Tensor:
        return (states[:, self.anchors.clamp_min(0)] * (self.anchors >= 0))[:, None]


class _Layer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.heads = sizes.width, sizes.heads
        self.norm, self.query, self.mix = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)
        self.key_and_value = nn.Linear(width, 2 * width)
        self.feedforward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, sizes.feedforward), nn.GELU(), nn.Linear(sizes.feedforward, width)
        )

    def forward(self, tokens: Tensor, kept: int | None) -> Tensor:
        """Gives only the first `kept` tokens, though they attend to all."""
        normed = self.norm(tokens)
        parts = (self.query(normed[:, :kept]), *self.key_and_value(normed).chunk(2, -1))
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens[:, :kept] + self.mix(attended)
        return torch.add(tokens, self.feedforward(tokens))


class _Instructions(nn.Module):
    table: Tensor

    def __init__(self, table: Tensor, width: int) -> None:
        super().__init__()
        self.register_buffer("table", table)
        self.project = nn.Sequential(nn.LayerNorm(table.shape[1]), nn.Linear(table.shape[1], width))

    def forward(self, task: Tensor) -> Tensor:
        return torch.as_tensor(self.project(self.table[task]))


class _Scene(nn.Module):
    """The compact Transformer."""

    def __init__(self, manifest: Manifest, sizes: Sizes, view_shape: tuple[int, ...], instructions: Tensor | None):
        super().__init__()
        width, self.cameras = sizes.width, len(manifest.cameras)
        self.embed_view = nn.Sequential(nn.Linear(view_shape[1], width), nn.LayerNorm(width))
        self.embed_history = nn.Linear(manifest.action_dim, width)
        self.embed_state = nn.Linear(manifest.state_dim, width)
        if instructions is None:
            self.embed_task: nn.Module = nn.Embedding.from_pretrained(_table(len(manifest.tasks), width), freeze=False)
        else:
            self.embed_task = _Instructions(instructions, width)
        self.aggregation, self.state_position = _table(width), _table(width)
        self.view_position, self.patch_position = (
            _table(self.cameras, 1, width),
            _table(self.cameras, view_shape[0], width),
        )
        self.moment_position = _table(2, 1, 1, width)  # now, and a chunk ago
        self.history_position = _table(manifest.steps, width)
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(_Layer(sizes) for _ in range(sizes.layers))
        self.summarise = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, sizes.summary))

    def forward(self, views: Tensor, state: Tensor, history: Tensor, task: Tensor) -> Tensor:
        seen = self.embed_view(views).unflatten(1, (-1, self.cameras))
        positions = self.moment_position[: seen.shape[1]] + self.view_position + self.patch_position
        parts = [
            (self.aggregation + self.embed_task(task))[:, None],
            (seen + positions).flatten(1, 3),
            self.embed_history(history) + self.history_position,
            (self.embed_state(state) + self.state_position)[:, None],
        ]
        tokens = self.norm(torch.cat(parts, 1))
        for layer in self.layers:
            tokens = layer(tokens, 1 if layer is self.layers[-1] else None)  # only the aggregation token is read
        return torch.as_tensor(self.summarise(tokens[:, 0]))


class _Head(nn.Module):
    def __init__(self, manifest: Manifest, sizes: Sizes) -> None:
        super().__init__()
        width = sizes.width
        self.widen = nn.Sequential(nn.LayerNorm(2 * sizes.summary), nn.Linear(2 * sizes.summary, width))
        self.step_position = nn.Parameter(torch.randn(manifest.horizon, width) * 0.2)
        self.read = nn.Sequential(
            nn.RMSNorm(width, 1e-6), nn.Linear(width, width), nn.GELU(), nn.Linear(width, manifest.action_dim)
        )

    def forward(self, joined: Tensor) -> Tensor:
        return torch.as_tensor(self.read(self.widen(joined)[:, None] + self.step_position))


class Ulap(nn.Module):
    def __init__(
        self,
        manifest: Manifest,
        sizes: Sizes,
        view_shape: tuple[int, ...],
        anchors: Tensor,
        instructions: Tensor | None = None,
    ) -> None:
        """`view_shape` is the encoder's output for one image: (tokens, width)."""
        super().__init__()
        self.units = Units(manifest.state_dim, anchors)
        self.scene, self.head = _Scene(manifest, sizes, view_shape, instructions), _Head(manifest, sizes)
        self.motion = nn.Sequential(
            nn.Linear(manifest.state_dim + manifest.steps * manifest.action_dim, sizes.motion_width),
            nn.GELU(),
            nn.Linear(sizes.motion_width, sizes.motion_width),
            nn.GELU(),
            nn.Linear(sizes.motion_width, sizes.summary),
        )

    def forward(self, views: Tensor, state: Tensor, history: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        """views (B, views, tokens, width), state (B, state_dim), history (B, steps, action_dim), task (B,).

        Returns the chunk in the model's units (B, horizon, action_dim), and the unit embedding for risk.
        """
        state, history = self.units.states(state), self.units.to_model(history, state)
        parts = (
            self.scene(views.float(), state, history, task),
            self.motion(torch.cat([state, history.flatten(1)], 1)),
        )
        joined = torch.cat([functional.layer_norm(part, part.shape[1:]) for part in parts], 1)
        return self.head(joined), functional.normalize(joined)


def _table(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * 0.02)
