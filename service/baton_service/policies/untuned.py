"""Any other LeRobot chunk policy, run by its own code."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from lerobot import processor
from lerobot.utils.constants import OBS_STATE
from torch import Tensor
from torchvision.transforms.v2 import functional

from baton_client.messages import Resize, Size
from baton_client.wire import Floats
from baton_service.engine.request import Request
from baton_service.errors import SetupError
from baton_service.policies.frames import to_planes
from baton_service.policies.hardware import Hardware
from baton_service.policies.load_errors import explained
from baton_service.policies.processing import Processing
from baton_service.settings import PolicySettings

_READS_NO_PROMPT = {"act", "diffusion"}
# By policy type, the config field that makes the policy resize each camera's frames itself.
_RESIZE_FIELDS = {
    **dict.fromkeys(("smolvla", "xvla"), "resize_imgs_with_padding"),
    **dict.fromkeys(("pi0", "pi05", "pi0_fast"), "image_resolution"),
    "vla_jepa": "resize_images_to",
}


class LeRobotModel:
    def __init__(self, policy: Any, processing: Processing, hardware: Hardware, settings: PolicySettings) -> None:
        if hardware.compute.quantised:
            raise SetupError(f"precision: expected fp32 or bf16 for LeRobot's own code, got {settings.precision}")
        self._policy, self._processing, self._hardware = policy.to(hardware.device), processing, hardware
        policy.config.device = hardware.device.type
        if hasattr(policy.config, "use_bf16"):  # GR00T's own autocast, which would override `precision`
            policy.config.use_bf16 = hardware.compute.dtype == torch.bfloat16
        tokenizing = processing.step(processor.TokenizerProcessorStep)
        self._mixes_prompts = policy.name in _READS_NO_PROMPT or bool(tokenizing and tokenizing.padding == "max_length")
        # Other policies get frames at the training size, since their config does not say that they resize.
        self._resizes_frames = bool(getattr(policy.config, _RESIZE_FIELDS.get(policy.name, ""), None))
        processing.fixed_aspect, processing.continuity = not self._resizes_frames, False
        blank = [np.zeros((*camera.size, 3), np.uint8) for camera in processing.cameras]
        states = np.zeros((len(processing.state_offsets), processing.state_dim), np.float32)
        state = states if len(states) > 1 else states[0]
        chunks = self._probe(Request(blank * len(processing.frame_offsets), state, "move", seed=0))
        if chunks.shape[2] != processing.action_dim:
            processing.action_dim = chunks.shape[2]
            processing.action_range = processing.estimate_action_range()

    def _probe(self, request: Request) -> Floats:
        """Run the seeded `request`. Raises SetupError if the policy fails, or reads an input that robots lack."""
        extra_inputs = {key: torch.ones(1, *shape) for key, shape in self._processing.extra_inputs.items()}
        with explained("the policy fails on an observation of its own shapes"):
            chunks = self.infer([request], extra_inputs)
        for key in extra_inputs:
            message = f"robots send cameras, a state and a prompt, but this policy also reads {key!r}"
            with explained(f"{message}; train it without that input, or with its values in {OBS_STATE}"):
                others = {name: value for name, value in extra_inputs.items() if name != key}
                if not np.allclose(self.infer([request], others), chunks, rtol=0, atol=1e-6):
                    raise ValueError("its actions depend on it")
        return chunks

    def company(self, request: Request) -> Hashable:
        """Requests may share a batch if this is equal. Padding and shared noise would make replies depend on others."""
        if request.seed is not None:
            return id(request)
        shapes = tuple(image is not None and (not self._resizes_frames or image.shape) for image in request.images)
        return shapes, self._mixes_prompts or request.prompt

    def fit_image(self, frame: Tensor, size: tuple[int, int]) -> Tensor:
        """uint8 (height, width, 3) to (3, *size) in 0..1. A policy that resizes frames gets (3, height, width)."""
        image = to_planes(frame[None], self._hardware.device)[0] / 255
        return image if self._resizes_frames else torch.as_tensor(functional.resize(image, list(size)))

    def first_resize(self, trained: Size) -> Resize | None:
        return None if self._resizes_frames else Resize(size=trained, keep_aspect=False, filter="bilinear")

    @torch.no_grad()
    def infer(self, requests: Sequence[Request], extra_inputs: dict[str, Tensor] | None = None) -> Floats:
        """The requests must be of one `company`."""
        images = [
            None
            if requests[0].images[index] is None
            else torch.stack([self.fit_image(torch.tensor(r.images[index]), camera.size) for r in requests])
            for index, camera in enumerate(self._processing.cameras * len(self._processing.frame_offsets))
        ]
        state = torch.from_numpy(np.stack([request.state for request in requests]))
        fields = {**(extra_inputs or {}), "task": [request.prompt for request in requests]}
        batch = self._processing.build_batch(images, state, fields)
        self._policy.reset()  # it would otherwise remember another robot
        seed, device = requests[0].seed, self._hardware.device
        gpus = [device] * (device.type == "cuda")
        with torch.random.fork_rng(gpus, enabled=seed is not None), self._hardware.autocast():
            if seed is not None:
                torch.manual_seed(seed)
            chunks = self._policy.predict_action_chunk(batch)
        return self._processing.robot_actions(chunks.float())
