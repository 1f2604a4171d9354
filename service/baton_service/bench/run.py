"""Times the engine beside LeRobot's own pipeline, on the same weights and threads."""

import dataclasses
import functools
import gc
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from baton_client.wire import Floats
from baton_service.bench.floor import Work, count_work, measure_limits
from baton_service.bench.lerobot_peer import LeRobotPeer
from baton_service.bench.timing import median_ms
from baton_service.engine.compiling import capture
from baton_service.engine.engine import Engine
from baton_service.engine.flow import FlowRunner
from baton_service.engine.request import Request
from baton_service.engine.sampler import Sampler
from baton_service.engine.shapes import batch_sizes
from baton_service.errors import SetupError
from baton_service.policies.untrained import PROMPTS
from baton_service.settings import PolicySettings

Cases = dict[tuple[str, int], Callable[[], object]]
_TIMED_GUIDANCE = 0.5  # where a family's default is 0; every nonzero value costs the same
_TURNS = 3  # of each lane, in one timing of sustained throughput


class Reference(NamedTuple):
    peer: LeRobotPeer
    actions: Floats | None


class Bench:
    """Both sides go from uint8 frames and prompt text to actions in the robot's units, on the host."""

    @torch.no_grad()
    def __init__(
        self,
        settings: PolicySettings,
        sizes: Sequence[int] = (),
        tokens: int | None = None,
        reference: Reference | None = None,
    ) -> None:
        """Loads and warms everything. `tokens` lengthens the first prompt of each batch to about so many.

        `reference` is that of a bench of the same policy and prompts, and saves loading LeRobot again.
        """
        self.settings, self.engine = settings, Engine(settings)
        self.sizes = sorted({1, *sizes}) if sizes else batch_sizes(settings.max_batch)
        if not 1 <= self.sizes[0] <= self.sizes[-1] <= settings.max_batch:
            raise SetupError(f"batch sizes: expected 1 to {settings.max_batch}, got {list(sizes)}")
        spec, default_guidance = self.engine.policy.spec, self.engine.policy.spec.guidance or _TIMED_GUIDANCE
        self._guidance = min(default_guidance, spec.max_guidance) if settings.guidance is None else spec.guidance
        self.requests = self._requests(tokens)
        self._seeded = [dataclasses.replace(r, guidance=0, seed=seed) for seed, r in enumerate(self.requests[:4])]
        expected = reference.actions if reference else self._exact_actions()
        gc.collect()  # of LeRobot's fp32 weights, before its next ones come
        torch.cuda.empty_cache()
        self.reference = reference or Reference(LeRobotPeer(settings), expected)
        self._lanes = ThreadPoolExecutor(self.engine.lanes)
        self._work = Work()
        self._cases: Cases = {("lerobot", 1): functools.partial(self.reference.peer.infer, self.requests[0])}
        for rows in self.sizes[::-1]:
            self._cases |= self._cases_for(self.requests[:rows])
        for (name, _), case in self._cases.items():
            if name in ("lerobot", "unguided"):
                case()

    def _requests(self, tokens: int | None) -> list[Request]:
        policy, rng, longest = self.engine.policy, np.random.default_rng(0), PROMPTS[0]
        if tokens and policy.processing.max_tokens:
            for word in itertools.cycle(" ".join(PROMPTS).split()):
                if policy.count_tokens(f"{longest} {word}") > min(tokens, policy.processing.max_tokens):
                    break
                longest += f" {word}"
        frame_sizes = list(policy.spec.cameras.values()) * len(policy.spec.frame_offsets)
        return [
            Request(
                images=[rng.integers(0, 256, (*size, 3), np.uint8) for size in frame_sizes],
                state=rng.random(policy.spec.state_shape, np.float32),
                prompt=PROMPTS[row % len(PROMPTS)] if row else longest,
                guidance=self._guidance,
            )
            for row in range(self.engine.max_batch)
        ]

    def _exact_actions(self) -> Floats | None:
        """LeRobot's in fp32, from the noise that the engine draws for each seed."""
        if not isinstance(self.engine.runner, FlowRunner):
            return None
        exact = LeRobotPeer(self.settings.model_copy(update={"precision": "fp32"}))
        draw = functools.partial(torch.randn, 1, *self.engine.runner.model.noise_shape)
        return np.stack(
            [exact.infer(r, draw(generator=torch.Generator().manual_seed(seed))) for seed, r in enumerate(self._seeded)]
        )

    def _action_error(self) -> dict[str, float] | None:
        if (expected := self.reference.actions) is None:
            return None
        error = np.stack([self.engine.infer([request])[0] for request in self._seeded]) - expected
        rms = np.sqrt(np.mean(error**2))
        return {"max": float(np.abs(error).max()), "rms_over_spread": float(rms / expected.std())}

    def _cases_for(self, requests: list[Request]) -> Cases:
        engine, runner, rows = self.engine, self.engine.runner, len(requests)
        cases: Cases = {("whole", rows): functools.partial(engine.infer, requests)}
        if engine.lanes > 1:
            cases["sustained", rows] = lambda: list(self._lanes.map(engine.infer, [requests] * _TURNS * engine.lanes))
        if isinstance(runner, FlowRunner):
            plain = [dataclasses.replace(request, guidance=0) for request in requests]
            cases["unguided", rows] = functools.partial(engine.infer, plain)
            engine.infer(requests)
            shape = runner.shape_for(requests)
            inputs, _, cases["model", rows] = runner.program(shape)
            prefix = functools.partial(runner.sampler.encode, inputs)
            cases["prefix", rows] = capture(prefix, runner.pool) if inputs.images.is_cuda else prefix
            if rows == 1:
                eager = functools.partial(
                    Sampler(runner.model, engine.policy.guidance_layers).sample, guided=shape.guided
                )
                self._work = count_work(runner.model, lambda: eager(inputs))  # type: ignore[arg-type]
        return cases

    @torch.no_grad()
    def measure(self, seconds: float) -> dict[str, Any]:
        policy, limits = self.engine.policy, measure_limits(self.engine.policy.hardware)
        ms, batches = median_ms(self._cases, seconds), []
        for rows in self.sizes:
            whole = ms["whole", rows]
            each = ms["sustained", rows] / _TURNS / self.engine.lanes if ("sustained", rows) in ms else whole
            batch: dict[str, Any] = {"batch_size": rows, "latency_ms": whole, "chunks_per_s": 1000 * rows / each}
            if ("model", rows) in ms:
                model, prefix = ms["model", rows], ms["prefix", rows]
                floor = limits.floor_ms(Work(rows * self._work.flops, self._work.weight_bytes))
                batch["stages_ms"] = {"host": max(whole - model, 0), "prefix": prefix, "expert": model - prefix}
                batch |= {"unguided_ms": ms["unguided", rows], "floor_ms": floor, "share_of_limit": floor / each}
            batches.append(batch)
        device, peer_ms = policy.hardware.device, ms["lerobot", 1]
        return {
            "policy": policy.spec.name,
            "family": policy.family,
            "device": device.type,
            "hardware": torch.cuda.get_device_name() if device.type == "cuda" else "CPU",
            "precision": str(policy.hardware.compute.quantised or policy.hardware.compute.dtype).removeprefix("torch."),
            "threads": self.settings.threads,
            "guidance": self._guidance,
            "prompt_tokens": policy.count_tokens(self.requests[0].prompt),
            "work": dataclasses.asdict(self._work),
            "limits": dataclasses.asdict(limits),
            "action_error": self._action_error(),
            "lerobot": {"latency_ms": peer_ms, "chunks_per_s": 1000 / peer_ms},
            "baton": batches,
            "latency_ratio": peer_ms / batches[0]["latency_ms"],
            "throughput_ratio": max(batch["chunks_per_s"] for batch in batches) * peer_ms / 1000,
        }

    def compile_peer(self) -> None:
        """Takes minutes. From then on, only `measure_compiled_peer` applies."""
        self.reference.peer.compile()
        for _ in range(3):  # it records its CUDA graphs on the second run
            self.reference.peer.infer(self.requests[0])

    def measure_compiled_peer(self, seconds: float) -> dict[str, float]:
        theirs, ours = median_ms({name: self._cases[name, 1] for name in ("lerobot", "whole")}, seconds).values()
        return {"latency_ms": theirs, "chunks_per_s": 1000 / theirs, "latency_ratio": theirs / ours}
