"""Euler steps with Action Coherence Guidance and real-time chunking, for every flow-matching family."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from baton_client.messages import Resize, Size
from baton_service.engine.compiling import compile_stage
from baton_service.kernels.plain import Stream


class Prefix(NamedTuple):
    """All that the expert reads of an observation. Every tensor is (B, tokens, ...)."""

    keys: list[Tensor]
    values: list[Tensor]
    counts: Tensor
    """(B, 1): how many of the keys are not padding, which comes last."""
    lead: tuple[Tensor, ...] = ()
    """Expert tokens that come before the actions."""


class FlowModel(Protocol):
    """What a family provides. Nothing in it may synchronise with the host or mix the rows of a batch."""

    depth: int
    guidable_layers: tuple[int, ...]  # those in which actions attend to each other
    default_layers: tuple[int, ...]
    image_size: tuple[int, int]
    noise_shape: tuple[int, int]  # (steps of a chunk, padded action width)
    step_size: float  # negative if time runs from 1 to 0
    step_inputs: Tensor  # (steps, ...): whatever depends on the flow time alone

    def fit_images(self, frames: Tensor) -> Tensor:
        """From uint8 (N, any, any, 3) on the host to (N, 3, *image_size) in 0..1, by the family's own rule."""

    def first_resize(self, trained: Size) -> Resize | None:
        """The start of that rule, for a camera trained at this size: on its result, the rule does only the rest."""

    def encode_prefix(self, images: Tensor, tokens: Tensor, token_counts: Tensor, state: Tensor) -> Prefix:
        """Does all the work that the steps share."""

    def embed_actions(self, actions: Tensor, step: Tensor, prefix: Prefix) -> Tensor:
        """(B, *noise_shape) to (B, L, width), with the actions last."""

    def run_layer(self, index: int, stream: Stream, step: Tensor, prefix: Prefix, incoherent: bool) -> Stream:
        """The stream holds L tokens, or two branches of L. If `incoherent`, the second's actions see no other."""

    def read_velocity(self, stream: Stream, step: Tensor) -> Tensor:
        """(B, tokens, padded action width)."""


class Batch(NamedTuple):
    images: Tensor  # (B, cameras, 3, *image_size), in 0..1
    tokens: Tensor  # (B, T)
    token_counts: Tensor  # (B, 1): the rest are padding
    state: Tensor  # (B, state_dim), normalised
    noise: Tensor  # (B, *noise_shape)
    guidance: Tensor  # (B, 1, 1): λ
    target: Tensor  # (B, *noise_shape): the normalised actions to continue
    pull: Tensor  # (B, steps of a chunk, 1): how much each step of `target` counts. 0 where there is none


def _continuity_gains(steps: int) -> list[float]:
    """Real-time chunking's guidance weight at each step, times the step's length.

    With τ the share of the flow that is done, the weight is (τ² + (1 − τ)²) / (τ(1 − τ)). Its cap is the number of
    steps: LeRobot's 10 for ten steps, and never enough for one step to overshoot.
    """
    done = [step / steps for step in range(1, steps)]
    return [1.0, *(min((tau**2 + (1 - tau) ** 2) / (tau * (1 - tau)) / steps, 1) for tau in done)]


class Sampler:
    """Three stages: the prefix, the plain steps and the guided steps."""

    def __init__(self, model: FlowModel, layers: tuple[int, ...], *, backend: Any = None) -> None:
        """`layers` are ACG's incoherent ones, in order. `backend` is torch.compile's, or None for no compiling."""
        self._model, self._layers, self._steps = model, layers, model.step_inputs
        count = len(self._steps)
        timings = [[(count - index) * model.step_size, gain] for index, gain in enumerate(_continuity_gains(count))]
        self._timings = self._steps.new_tensor(timings)
        self._encode: Callable[..., Any] = model.encode_prefix
        self._plain: Callable[..., Tensor] = self._integrate
        self._guided: Callable[..., Tensor] = self._integrate
        if backend:
            self._encode = compile_stage(self._encode, (1, 2, 1, 1), backend)
            self._plain = compile_stage(self._integrate_in_graph, (1, 2, 1, 1), backend)
            self._guided = compile_stage(self._integrate_in_graph, (1, 2, 1, 1, 1), backend)

    def encode(self, batch: Batch) -> Prefix:
        prefix: Prefix = self._encode(batch.images, batch.tokens, batch.token_counts, batch.state)
        return prefix

    def sample(self, batch: Batch, *, guided: bool) -> Tensor:
        inputs = (batch.noise, self.encode(batch), batch.target, batch.pull)
        return self._guided(*inputs, batch.guidance) if guided else self._plain(*inputs)

    def _integrate(self, actions: Tensor, *conditions: Any) -> Tensor:
        for step, timing in zip(self._steps, self._timings, strict=True):
            actions = self._step(actions, step, timing, *conditions)
        return actions

    def _integrate_in_graph(self, *inputs: Any) -> Tensor:
        """A step is compiled once, not once for each time, and no Python runs between steps."""
        noise, *conditions = tree_map(torch.clone, inputs)  # a loop takes no two views of one buffer

        def advance(index: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
            step, timing = (table.index_select(0, index[None])[0] for table in (self._steps, self._timings))
            return index + 1, self._step(actions, step, timing, *conditions)

        count, start = len(self._steps), (torch.zeros((), dtype=torch.long), noise)
        actions: Tensor = torch.while_loop(lambda index, _: index < count, advance, start)[1]
        return actions

    def _step(
        self,
        actions: Tensor,
        step: Tensor,
        timing: Tensor,
        prefix: Prefix,
        target: Tensor,
        pull: Tensor,
        guidance: Tensor | None = None,
    ) -> Tensor:
        model, layers, horizon = self._model, () if guidance is None else self._layers, actions.shape[1]
        stream = Stream(model.embed_actions(actions, step, prefix))
        for index in range(model.depth):
            if index in layers[:1]:  # the branches are equal up to here
                stream = Stream(stream.total().repeat(1, 2, 1))
            stream = model.run_layer(index, stream, step, prefix, index in layers)
        velocity = model.read_velocity(stream, step)
        if guidance is None:
            velocity = velocity[:, -horizon:]
        else:  # ACG: v + λ(v − v_IC)
            velocity, incoherent = velocity.unflatten(1, (2, -1))[:, :, -horizon:].unbind(1)
            velocity = torch.addcmul(velocity, guidance, velocity - incoherent)
        # Real-time chunking steers by how far from the target this velocity would end, with the Jacobian taken as I.
        time_left, gain = timing
        miss = target - torch.addcmul(actions, time_left, velocity)
        return torch.addcmul(torch.add(actions, velocity, alpha=model.step_size), gain * pull, miss)
