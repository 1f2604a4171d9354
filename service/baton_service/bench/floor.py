"""The least time that a batch could take here: that of its arithmetic, or of reading its weights."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from baton_service.bench.timing import median_ms
from baton_service.kernels.plain import Stream
from baton_service.policies.blocks import Attention
from baton_service.policies.hardware import Hardware
from baton_service.policies.layers import Affine, Projection


@dataclass
class Work:
    flops: float = 0
    weight_bytes: float = 0
    """Counted at each use: no cache holds a full-size expert from one step to the next."""


def count_work(model: nn.Module, run: Callable[[], object]) -> Work:
    """The matrix products and the attention that `run`, which must not be compiled, asks of the model."""
    work = Work()

    def count(module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        if isinstance(module, Projection):
            x = inputs[0] if isinstance(inputs[0], Tensor) else inputs[0].values  # FP8 rows come with their scales
            work.flops += 2 * x.shape[:-1].numel() * module.weight.numel()
            work.weight_bytes += module.weight.numel() * (1 if module.quantised else module.weight.element_size())
        else:
            work.flops += 4 * output.numel() * sum(keys.key.shape[1] for keys in inputs[1:] if keys is not None)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, Projection | Attention):
                hooks.enter_context(module.register_forward_hook(count))
        run()
    return work


@dataclass(frozen=True)
class Limits:
    flops_per_s: float
    bytes_per_s: float

    def floor_ms(self, work: Work) -> float:
        return 1000 * max(work.flops / self.flops_per_s, work.weight_bytes / self.bytes_per_s)


def measure_limits(hardware: Hardware) -> Limits:
    """One large matrix product in the served precision, and one large copy."""
    side, compute = 8192 if hardware.device.type == "cuda" else 1024, hardware.compute
    with hardware.device:
        if compute.quantised == "int8":  # whose quantising is slow until compiled
            whole = torch.randint(-127, 127, (side, side), dtype=torch.int8)
            product: Callable[[], object] = lambda: torch._int_mm(whole, whole.T)  # noqa: E731
        else:
            layer = Projection(compute, Affine(torch.randn(side, side)))
            _, rows = compute.ops.normalise(
                Stream(torch.randn(2, side // 2, side)), None, None, 0.0, False, layer.takes
            )
            product = lambda: layer(rows)  # noqa: E731
        source, copy = torch.ones(side * 32768), torch.zeros(side * 32768)
    ms = median_ms({"product": product, "copy": lambda: copy.copy_(source)}, 0)
    return Limits(2000 * side**3 / ms["product"], 2000 * source.nbytes / ms["copy"])
