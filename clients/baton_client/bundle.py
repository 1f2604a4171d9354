"""A trained predictor as one file: a zip of a manifest, ONNX models, each task's risk bank and a report."""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from baton_client.errors import PredictorError
from baton_client.messages import Message, PolicySpec, Size
from baton_client.risk import RiskBank

FORMAT = 2
MAX_BUNDLE_BYTES = 256 * 2**20
_MAX_UNPACKED_BYTES = 2 * MAX_BUNDLE_BYTES
_FILES = {"model": "model.onnx", "int8_model": "model.int8.onnx", "report": "report.html"}


class Manifest(Message):
    policy_fingerprint: str
    tasks: list[str] = Field(min_length=1)
    """The prompts that it was trained on. A task's id is its index."""
    cameras: dict[str, Size] = Field(min_length=1)
    """In the order of the model's views, with the size that it sees them at."""
    state_dim: int
    action_dim: int
    steps: int
    """The length of the history that it reads: the policy's executed steps."""
    horizon: int
    """The length of the chunk that it predicts."""
    previous_frames: bool = False
    """Whether it also reads the frames of `steps` ticks ago, after the current ones."""
    training: dict[str, Any] = Field(default={})
    """For people: how it was made, and its errors on held-out episodes."""

    def require(self, policy: PolicySpec) -> None:
        if policy.fingerprint != self.policy_fingerprint:
            raise PredictorError(
                f"the predictor was trained for the policy with fingerprint {self.policy_fingerprint[:12]}, "
                f"but {policy.name!r} has {policy.fingerprint[:12]}; train one for this policy, or run without"
            )
        if self.steps != policy.executed_steps:
            raise PredictorError(
                f"executed_steps: the predictor was trained for {self.steps}, but {policy.name!r} is served with "
                f"{policy.executed_steps}; serve it with --executed-steps {self.steps}, or train another predictor"
            )
        ours = (self.state_dim, self.action_dim)
        if ours != (theirs := (policy.state_dim, policy.action_dim)):
            raise PredictorError(f"state and actions: the predictor has {ours}, but the policy {theirs}")
        if not self.cameras.keys() <= policy.cameras.keys():
            raise PredictorError(f"cameras: the predictor has {[*self.cameras]}, but the policy {[*policy.cameras]}")


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    model: bytes
    banks: list[RiskBank]
    int8_model: bytes | None = None
    """For CPUs. A GPU's providers take `model`."""
    report: bytes | None = None

    def save(self, path: Path) -> None:
        partial = path.with_name(path.name + ".partial")
        partial.write_bytes(self.to_bytes())
        partial.replace(path)

    def to_bytes(self) -> bytes:
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("manifest.json", json.dumps({"format": FORMAT, **self.manifest.model_dump()}, indent=2))
            for field, name in _FILES.items():
                if (content := getattr(self, field)) is not None:
                    archive.writestr(name, content)
            for task, bank in enumerate(self.banks):
                with archive.open(f"risk/{task}.npz", "w") as file:
                    np.savez(file, embeddings=bank.embeddings.astype(np.float16), calibration=bank.calibration)
        return data.getvalue()

    @classmethod
    def load(cls, source: Path | bytes) -> Bundle:
        name = "the file" if isinstance(source, bytes) else source
        try:
            with zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source) as archive:
                if (size := sum(member.file_size for member in archive.infolist())) > _MAX_UNPACKED_BYTES:
                    raise ValueError(f"expected at most {_MAX_UNPACKED_BYTES} bytes unpacked, got {size}")
                fields = json.loads(archive.read("manifest.json"))
                if (found := fields.pop("format")) not in range(1, FORMAT + 1):
                    raise PredictorError(f"{name}: expected bundle format 1 to {FORMAT}, got {found}; upgrade Baton")
                manifest = Manifest.model_validate({"horizon": fields["steps"], **fields} if found == 1 else fields)
                banks = []
                for task in range(len(manifest.tasks)):
                    arrays = np.load(io.BytesIO(archive.read(f"risk/{task}.npz")))
                    banks.append(RiskBank(arrays["embeddings"].astype(np.float32), arrays["calibration"]))
                held = {*archive.namelist(), _FILES["model"]}
                return cls(manifest, banks=banks, **{f: archive.read(n) for f, n in _FILES.items() if n in held})
        except (OSError, zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, AttributeError) as error:
            raise PredictorError(f"{name} is not a whole predictor bundle: {error}") from error


def file_hash(path: Path) -> str:
    """A bundle's name, wherever it is published or cached."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(2**20):
            digest.update(piece)
    return digest.hexdigest()
