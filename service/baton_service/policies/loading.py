"""From an operator's settings to a policy that an engine can run."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch
from lerobot.policies.chunk import ChunkPolicySpec

from baton_client.messages import PolicySpec
from baton_service.engine.backend import Served
from baton_service.engine.sampler import FlowModel
from baton_service.errors import SetupError, Untuned
from baton_service.policies import groot, pi0, smolvla, untuned
from baton_service.policies.checkpoint import Checkpoint
from baton_service.policies.family import Family
from baton_service.policies.hardware import Hardware, choose_hardware
from baton_service.policies.load_errors import explained
from baton_service.policies.processing import Processing
from baton_service.policies.weights import load_runnable, load_weights
from baton_service.settings import PolicySettings

# By LeRobot's policy type.
FAMILIES: dict[str, Family] = {"smolvla": smolvla.FAMILY, "pi0": pi0.PI0, "pi05": pi0.PI05, "groot": groot.FAMILY}


@dataclass(frozen=True)
class Policy(Served):
    family: str
    model: FlowModel | untuned.LeRobotModel
    processing: Processing
    hardware: Hardware
    guidance_layers: tuple[int, ...]


@explained("cannot load the policy")
@torch.no_grad()
def load_policy(settings: PolicySettings) -> Policy:
    hardware, checkpoint = choose_hardware(settings), Checkpoint(settings)
    kind, notes = checkpoint.config.type, ["Its weights are random: never move a robot with it."] * checkpoint.untrained
    family = FAMILIES.get(kind)
    make_processing = family.processing if family else Processing
    model: FlowModel | untuned.LeRobotModel
    try:
        if family is None:
            raise Untuned(f"Baton has no pass of its own for {kind}")
        processing = make_processing(checkpoint)
        processing.bypass_images()
        source = load_weights(checkpoint, family, hardware.device, hardware.compute.dtype)
        steps = _chunk_steps(source)
        with torch.device(hardware.device if checkpoint.untrained else "cpu"):
            model = family.model(source, processing, hardware.compute).to(hardware.device)
        layers = _guidance_layers(model, settings)
    except Untuned as reason:
        notes.append(f"LeRobot's own code runs it, batched but with no ACG or continuity: {reason}.")
        processing, source = make_processing(checkpoint, hardware.device.type), load_runnable(checkpoint)
        steps, layers = _chunk_steps(source), ()
        model = untuned.LeRobotModel(source, processing, hardware, settings)
    processing.guard_constant_state()
    if not layers and (settings.guidance or settings.guidance_layers):
        raise SetupError(f"guidance: expected 0, as this policy has no ACG. {' '.join(notes)}")

    usual = min(family.guidance, settings.max_guidance) if family and layers else 0
    low, high = processing.action_range or (None, None)
    state_low, state_high = processing.state_range or (None, None)
    spec = PolicySpec(
        **processing.parts | settings.declared(processing.state_dim, processing.action_dim),
        fingerprint=checkpoint.fingerprint(),
        cameras={camera.name: camera.size for camera in processing.cameras},
        optional_cameras=[camera.name for camera in processing.cameras if camera.optional],
        fixed_aspect=processing.fixed_aspect,
        resize={camera.name: rule for camera in processing.cameras if (rule := model.first_resize(camera.size))},
        frame_offsets=processing.frame_offsets,
        state_offsets=processing.state_offsets,
        state_dim=processing.state_dim,
        action_dim=processing.action_dim,
        horizon=steps.prediction_steps,
        executed_steps=settings.get_executed_steps(steps.execution_steps, steps.prediction_steps),
        action_low=low,
        action_high=high,
        state_low=state_low,
        state_high=state_high,
        guidance=usual if settings.guidance is None else settings.guidance,
        max_guidance=settings.max_guidance if layers else 0,
        continuity=processing.continuity,
        notes=notes + processing.notes,
    )
    count_tokens = functools.lru_cache(maxsize=4096)(copy.deepcopy(processing).count_tokens)
    return Policy(spec, processing.max_tokens, count_tokens, kind, model, processing, hardware, layers)


def _chunk_steps(source: Any) -> Any:
    if (config := source.config).type == "diffusion":
        # LeRobot cuts its chunks to `n_action_steps`. A real-time robot needs the rest while it waits for the next.
        executed_steps, config.n_action_steps = config.n_action_steps, config.horizon - config.n_obs_steps + 1
        with explained("config.json: n_action_steps"):
            return ChunkPolicySpec(prediction_steps=config.n_action_steps, execution_steps=executed_steps)
    with explained(
        "Baton answers a call with one chunk, and implements observation history only for Diffusion Policy and "
        f"NVIDIA's GR00T directories. It cannot serve this {config.type}"
    ):
        steps = source.chunk_inference_spec()
        if not steps.current_observation_only:
            raise ValueError("it needs earlier observations")
    return steps


def _guidance_layers(model: FlowModel, settings: PolicySettings) -> tuple[int, ...]:
    if settings.guidance_layers is None:
        return model.default_layers
    if not set(settings.guidance_layers) <= set(model.guidable_layers):
        expected = f"layers in which actions attend to each other, of {list(model.guidable_layers)}"
        raise SetupError(f"guidance_layers: expected {expected}, got {settings.guidance_layers}")
    return tuple(sorted(set(settings.guidance_layers)))
