"""LeRobot's own pipeline, as its users run it. It is the benchmark's peer and the tests' oracle."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton_client.wire import Floats
from baton_service.engine.request import Request
from baton_service.policies.checkpoint import Checkpoint
from baton_service.policies.hardware import choose_hardware
from baton_service.policies.loading import FAMILIES
from baton_service.policies.processing import Processing
from baton_service.policies.weights import load_runnable, load_weights, make_runnable
from baton_service.settings import PolicySettings


class LeRobotPeer:
    """It has no FP8 or int8, and runs beside those in bf16 and fp32."""

    def __init__(self, settings: PolicySettings) -> None:
        self._hardware, checkpoint = choose_hardware(settings), Checkpoint(settings)
        device, dtype = self._hardware.device, self._hardware.compute.dtype
        family = FAMILIES.get(checkpoint.config.type)
        self.processing = (family.processing if family else Processing)(checkpoint, device.type)
        if family and checkpoint.untrained:
            self.policy: Any = make_runnable(load_weights(checkpoint, family, device, dtype))
        else:
            self.policy = load_runnable(checkpoint)
        for weight in self.policy.parameters():  # or else autocast would convert each on every call
            weight.data = weight.data.to(device, dtype if weight.ndim > 1 else torch.float32)
        for module in self.policy.to(device).modules():
            if hasattr(module, "precision"):  # by which π0 and π0.5 set their vision tower's autocast
                module.precision = dtype
        self.policy.config.device, self.policy.config.use_bf16 = device.type, dtype == torch.bfloat16

    def compile(self) -> None:
        """As `compile_model` does where a family has it, but with no autotuning; else as `--use_torch_compile`."""
        if hasattr(self.policy.config, "compile_model"):
            self.policy.model.sample_actions = torch.compile(self.policy.model.sample_actions, mode="reduce-overhead")
        else:
            self.policy.predict_action_chunk = torch.compile(self.policy.predict_action_chunk)

    @torch.no_grad()
    def infer(self, request: Request, noise: Tensor | None = None, **options: Any) -> Floats:
        """One unguided chunk, (horizon, action_dim)."""
        device = self._hardware.device
        images = [
            None if image is None else torch.tensor(image).to(device).permute(2, 0, 1).contiguous()[None] / 255
            for image in request.images
        ]
        batch = self.processing.build_batch(images, torch.tensor(request.state)[None], {"task": request.prompt})
        if noise is not None:
            options["noise"] = noise.to(device)
        with self._hardware.autocast():
            chunk = self.policy.predict_action_chunk(batch, **options)
        return np.asarray(self.processing.robot_actions(chunk.float())[0])
