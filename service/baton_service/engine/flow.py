"""Runs a tuned family's batches on static shapes."""

import contextlib
import functools
import math
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from baton_client.wire import Floats
from baton_service.engine.buffers import PackedInputs
from baton_service.engine.compiling import capture
from baton_service.engine.lane import Lane
from baton_service.engine.request import Request
from baton_service.engine.sampler import Batch, FlowModel, Sampler
from baton_service.engine.shapes import Shape, Shapes
from baton_service.engine.vllm_backbone import VllmBackbone
from baton_service.policies.loading import Policy
from baton_service.settings import PolicySettings


class Program(NamedTuple):
    inputs: Batch
    packed: Tensor
    """The memory of all of `inputs` but the images."""
    run: Callable[[], Tensor]


class FlowRunner:
    """Up to `lanes` threads may call `infer` at once. They take turns at the input buffers and the graphs."""

    def __init__(
        self, policy: Policy, model: FlowModel, settings: PolicySettings, backbone: VllmBackbone | None
    ) -> None:
        spec, device, rows = policy.spec, policy.hardware.device, settings.max_batch
        self.model = model
        frame_count = len(spec.frame_offsets)  # each earlier frame counts as another camera
        cameras, tokens = len(spec.cameras) * frame_count, policy.processing.max_tokens or 0
        counts = range(cameras - len(spec.optional_cameras) * frame_count, cameras + 1, frame_count)
        frame_shape: tuple[int, ...] = (3, *model.image_size)
        if backbone:  # its states stand where one camera's image would
            cameras, counts, frame_shape = 1, range(1, 2), backbone.states_shape
        self.shapes = Shapes(rows, counts, tokens, can_guide=bool(policy.guidance_layers))
        self._on_gpu, self._compiled = device.type == "cuda", settings.compile and device.type == "cpu"
        self.sampler = Sampler(model, policy.guidance_layers, backend="inductor" if self._compiled else None)
        self._images = torch.zeros(rows * cameras, *frame_shape, device=device)
        self._state_dim = math.prod(spec.state_shape)
        self.lanes = 2 if self._on_gpu or backbone else 1
        self._idle: queue.SimpleQueue[Lane] = queue.SimpleQueue()
        for _ in range(self.lanes):
            self._idle.put(Lane(policy, model, self.shapes, backbone))
        self._turn = threading.Lock()
        if self._on_gpu:
            self.pool, self._free = torch.cuda.graph_pool_handle(), torch.cuda.Event()
            torch.cuda.synchronize()  # the lanes' streams do not wait for the one that loaded the weights
        self.program = functools.cache(self._program)

    def company(self, request: Request) -> int:
        """These families mask a camera that is left out, which is the same as not having it: only the count matters."""
        return sum(image is not None for image in request.images)

    def shape_for(self, requests: Sequence[Request]) -> Shape:
        with self._lane() as lane:
            return lane.prepare(requests)[0]

    def warm_up(self) -> None:
        with self._lane():
            for shape in self.shapes:
                self.program(shape)

    def infer(self, requests: Sequence[Request]) -> Floats:
        with self._lane() as lane:
            shape, images, packed = lane.prepare(requests)
            with self._turn:
                if lane.stream:
                    lane.stream.wait_event(self._free)
                # Rows past the batch keep the images that an earlier one left: no row reads another.
                self._images[: len(images)].copy_(images)
                program = self.program(shape)
                program.packed.copy_(packed, non_blocking=True)
                actions = program.run()[: len(requests)].to("cpu", non_blocking=True)
                if lane.stream:
                    self._free.record()
            if lane.stream:
                lane.stream.synchronize()
            return lane.finish(requests, actions)

    @contextlib.contextmanager
    def _lane(self) -> Iterator[Lane]:
        lane = self._idle.get()
        try:
            with lane.active():
                yield lane
        finally:
            self._idle.put(lane)

    def _program(self, shape: Shape) -> Program:
        images = self._images[: shape.rows * shape.cameras].unflatten(0, (shape.rows, -1)).detach()
        packed, fields = PackedInputs(shape, self._state_dim, self.model.noise_shape, images.device).of(shape)
        inputs = Batch(images, *fields)
        run: Callable[[], Tensor] = functools.partial(self.sampler.sample, inputs, guided=shape.guided)
        if self._compiled or self._on_gpu:  # eager CPU code has nothing to warm
            run()
        return Program(inputs, packed, capture(run, self.pool) if self._on_gpu else run)
