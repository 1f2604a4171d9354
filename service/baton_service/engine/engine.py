"""Turns a batch of valid observations into action chunks."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from baton_client.wire import Floats
from baton_service.engine.backend import Backend
from baton_service.engine.compiling import require_toolchain
from baton_service.engine.flow import FlowRunner
from baton_service.engine.request import Request
from baton_service.engine.vllm_backbone import VllmBackbone
from baton_service.policies.loading import Policy, load_policy
from baton_service.policies.untuned import LeRobotModel
from baton_service.settings import PolicySettings


class Engine(Backend):
    policy: Policy

    @torch.no_grad()
    def __init__(self, settings: PolicySettings) -> None:
        torch.set_num_threads(settings.threads)
        self.policy = policy = load_policy(settings)
        self.max_batch = settings.max_batch
        self.runner: FlowRunner | LeRobotModel
        backbone = VllmBackbone(policy, settings) if settings.backbone else None
        if isinstance(policy.model, LeRobotModel):
            self.runner = policy.model
        else:
            if settings.compile:
                require_toolchain()
            self.runner = FlowRunner(policy, policy.model, settings, backbone)
            self.lanes = self.runner.lanes

    @torch.no_grad()
    def warm_up(self) -> None:
        """Compiles or captures every shape, which otherwise happens at its first batch."""
        if isinstance(self.runner, FlowRunner):
            self.runner.warm_up()

    @torch.no_grad()
    def infer(self, requests: Sequence[Request]) -> Floats:
        """Returns (len(requests), horizon, action_dim), in the robot's units. Takes up to `max_batch`."""
        groups = defaultdict(list)
        for row, request in enumerate(requests):
            groups[self.runner.company(request)].append(row)
        spec = self.policy.spec
        chunks = np.empty((len(requests), spec.horizon, spec.action_dim), np.float32)
        for rows in groups.values():
            chunks[rows] = self.runner.infer([requests[row] for row in rows])[:, : spec.horizon]
        return chunks
