"""Where a policy runs, and in what numbers."""

from dataclasses import dataclass

import torch

from baton_service.errors import SetupError
from baton_service.kernels import plain
from baton_service.policies.layers import Compute
from baton_service.settings import PolicySettings, Precision


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: Precision
    compute: Compute

    def autocast(self) -> torch.autocast:
        """How LeRobot's own code gets this precision."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.compute.dtype == torch.bfloat16)


def choose_hardware(settings: PolicySettings) -> Hardware:
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and torch.cuda.is_available())
    if on_gpu and not torch.cuda.is_available():
        raise SetupError("device: torch finds no CUDA GPU; check `nvidia-smi`, or pass --device cpu")
    capability = torch.cuda.get_device_capability() if on_gpu else (0, 0)
    usual: Precision = "bf16" if on_gpu else "fp32"
    precision = usual if settings.precision == "auto" else settings.precision
    use_kernels = settings.compile and capability >= (8, 0)
    if precision == "fp8" and not (use_kernels and capability >= (8, 9)):
        raise SetupError("precision: fp8 needs an Ada, Hopper or newer GPU, and does not go with --no-compile")
    if precision == "int8" and on_gpu:
        raise SetupError("precision: int8 is for CPUs; on a GPU use bf16 or fp8")
    ops = plain
    if use_kernels:
        from baton_service.kernels import fused as ops  # type: ignore[no-redef]
    dtype = torch.bfloat16 if precision in ("bf16", "fp8") else torch.float32
    quantised = precision if precision in ("fp8", "int8") else None
    return Hardware(torch.device("cuda" if on_gpu else "cpu"), precision, Compute(dtype, ops, quantised))
