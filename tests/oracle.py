"""LeRobot's own models as the reference: plain ACG and LeRobot's real-time chunking around their own steps."""

import contextlib
import functools
from unittest import mock

import numpy as np
import torch
from lerobot.policies.common import flow_matching
from lerobot.policies.groot import groot_n1_7
from lerobot.policies.pi0 import modeling_pi0
from lerobot.policies.pi05 import modeling_pi05
from lerobot.policies.rtc.configuration_rtc import RTCConfig
from lerobot.policies.rtc.modeling_rtc import RTCProcessor
from lerobot.policies.smolvla import modeling_smolvla

from baton_service.bench.lerobot_peer import LeRobotPeer
from baton_service.engine.engine import Engine
from baton_service.engine.request import Request
from baton_service.settings import PolicySettings

EXACT = {"atol": 1e-4, "rtol": 0}
PROMPTS = ["open the drawer", "carry the puck to the goal", "put the red cube into the bowl\n", "x" * 46]
_MODULES = {"smolvla": modeling_smolvla, "pi0": modeling_pi0, "pi05": modeling_pi05, "groot": groot_n1_7}


def request(spec, number, sizes=((64, 64), (64, 64)), guidance=0.0, **fields):
    rng = np.random.default_rng(number)
    images = [size and rng.integers(0, 256, (*size, 3), np.uint8) for size in sizes]
    state = rng.uniform(0, 0.6, spec.state_dim).astype(np.float32)
    return Request(images, state, PROMPTS[number % len(PROMPTS)], guidance, seed=number, **fields)


def ahead(engine, steps, committed):
    actions = np.random.default_rng(steps).uniform(-0.5, 0.5, (steps, engine.policy.spec.action_dim))
    return {"ahead": actions.astype(np.float32), "committed": committed}


def load(checkpoint, device="cpu", **settings):
    chosen = {"precision": "fp32", "compile": device == "cuda", "max_batch": 6, **settings}
    return Engine(PolicySettings(checkpoint=str(checkpoint), device=device, **chosen))


class Oracle(LeRobotPeer):
    def __init__(self, checkpoint, device="cpu", **settings):
        super().__init__(PolicySettings(checkpoint=str(checkpoint), device=device, precision="fp32", **settings))
        self.family = self.policy.config.type
        self.horizon = (
            self.policy._groot_model.config.action_horizon if self.family == "groot" else self.policy.config.chunk_size
        )

    def actions(self, request, incoherent_layers=()):
        """LeRobot's pipeline from the request's noise. With layers, plain ACG: two whole passes at each step."""

        def integrate(denoise, noise, steps, **options):
            def guided(*inputs):
                velocity = denoise(*inputs)
                with self._incoherent(incoherent_layers):
                    return (1 + request.guidance) * velocity - request.guidance * denoise(*inputs)

            if request.ahead is not None:
                options.update(
                    rtc_processor=RTCProcessor(RTCConfig(max_guidance_weight=steps, execution_horizon=self.horizon)),
                    rtc_enabled=True,
                    prev_chunk_left_over=self._as_in_training(request).to(noise.device),
                    inference_delay=request.committed,
                )
            return flow_matching.euler_integrate(guided if incoherent_layers else denoise, noise, steps, **options)

        generator = torch.Generator().manual_seed(request.seed)
        noise = torch.randn(1, self.horizon, self.policy.config.max_action_dim, generator=generator)
        with mock.patch.object(_MODULES[self.family], "euler_integrate", integrate):
            return self.infer(request, noise)

    def _as_in_training(self, request):
        state, ahead = torch.tensor(request.state), torch.tensor(request.ahead)[None]
        return self.processing.before({"observation.state": state, "task": "x", "action": ahead})["action"][
            :, : len(request.ahead)
        ]

    @contextlib.contextmanager
    def _incoherent(self, layers):
        with contextlib.ExitStack() as patches:

            def patch(owner, name, replacement):
                wrapped = functools.partial(replacement, getattr(owner, name))
                patches.enter_context(mock.patch.object(owner, name, wrapped))

            alone = torch.eye(self.horizon, dtype=torch.bool)
            if self.family == "smolvla":

                def attention(usual, model_layers, embeddings, index, positions, mask, *rest, **options):
                    if index in layers:
                        mask = torch.zeros_like(mask)
                        mask[:, :, -self.horizon :] = alone
                    return usual(model_layers, embeddings, index, positions, mask, *rest, **options)

                patch(self.policy.model.vlm_with_expert, "forward_attn_layer", attention)
            elif self.family == "groot":
                for index in layers:  # as the ACG authors do: the output is the projected value
                    own = self.policy._groot_model.action_head.model.transformer_blocks[index].attn1
                    patch(own, "forward", lambda _, x, own=own, **__: own.to_out[0](own.to_v(x)))
            else:

                def masked(usual, *inputs, attention_mask, **options):
                    mask = attention_mask.clone()
                    mask[..., -self.horizon :, :] = -1e30  # the prefix and π0's state are hidden too
                    mask[..., -self.horizon :, -self.horizon :] = torch.where(alone, 0, -1e30)
                    return usual(*inputs, attention_mask=mask, **options)

                for index in layers:
                    patch(self.policy.model.paligemma_with_expert.gemma_expert.model.layers[index], "forward", masked)
            yield
