"""What `baton serve` would serve, found without starting it."""

import asyncio
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from torchvision.utils import save_image

from baton_client.errors import Refusal
from baton_client.wire import Pixels, unpack
from baton_service.api.images import read_frame
from baton_service.api.observations import Reader, from_json
from baton_service.policies.load_errors import explained
from baton_service.policies.loading import Policy, load_policy
from baton_service.policies.untuned import LeRobotModel
from baton_service.settings import PolicySettings


def check(settings: PolicySettings, observation: Path | None, images: dict[str, Path], out: Path) -> dict[str, Any]:
    """Raises SetupError if the policy would not load, and Refusal if it would refuse what is given."""
    with explained("cannot read an image"):
        files = {camera: path.read_bytes() for camera, path in images.items()}
    policy = load_policy(settings.model_copy(update={"device": "cpu", "compile": False}))
    spec, model, frames = policy.spec, policy.model, {}
    reader, warning = Reader(policy, settings.mapping), ""
    if observation:
        body = observation.read_bytes()
        is_msgpack = bool(body) and (body[0] >> 4 == 8 or body[0] == 0xDE)  # the first byte of a map
        valid = asyncio.run(reader.read(unpack(body) if is_msgpack else from_json(body)))
        warning = valid.warning
        current_frames = zip(spec.cameras, valid.images[-len(spec.cameras) :], strict=True)
        frames = {camera: frame for camera, frame in current_frames if frame is not None}
    if not files.keys() <= spec.cameras.keys():
        raise Refusal.invalid("--image", f"the cameras {list(spec.cameras)}", str(list(files)))
    frames |= {camera: read_frame(camera, data, spec) for camera, data in files.items()}
    return {
        "family": policy.family,
        "policy": spec.model_dump(),
        "relative": policy.processing.relative,
        "max_tokens": policy.max_tokens,
        "warning": warning or None,
        "guidance_layers": policy.guidance_layers,
        "steps": None if isinstance(model, LeRobotModel) else len(model.step_inputs),
        "images": {camera: _save(policy, camera, frame, out) for camera, frame in frames.items()},
    }


def _save(policy: Policy, camera: str, frame: Pixels, out: Path) -> str:
    model, pixels, path = policy.model, torch.tensor(frame), out / f"{quote(camera, safe='')}.png"
    if isinstance(model, LeRobotModel):
        image = model.fit_image(pixels, policy.spec.cameras[camera])
    else:
        image = model.fit_images(pixels[None])[0]
    with explained(f"cannot write {path}"):
        out.mkdir(parents=True, exist_ok=True)
        save_image(image, path)
    return str(path)
