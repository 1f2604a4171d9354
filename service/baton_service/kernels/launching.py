"""What the Triton kernels need to know of the GPU."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class Chip(NamedTuple):
    processors: int
    shared_bytes: int
    is_hopper: bool

    @property
    def launch(self) -> dict[str, Any]:
        """For a kernel that begins with `await_inputs`."""
        return {"OVERLAP": True, "launch_pdl": True} if self.is_hopper else {"OVERLAP": False}


@functools.cache
def chip(device: torch.device) -> Chip:
    if device.type != "cuda":  # Triton's interpreter
        return Chip(132, 227 * 1024, is_hopper=False)
    found = torch.cuda.get_device_properties(device)
    return Chip(found.multi_processor_count, found.shared_memory_per_block_optin, found.major == 9)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """On Hopper a kernel can be scheduled while the one before it ends. One request is thousands of them."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch_rows(rows: tl.tensor, element_count: tl.tensor) -> None:
    """Start loading `element_count` elements at each pointer of `rows` into L2. Needs Hopper, and 16-byte multiples."""
    byte_count = element_count * (rows.dtype.element_ty.primitive_bitwidth // 8)
    arguments = [rows.to(tl.int64), tl.full(rows.shape, 0, tl.int32) + byte_count]
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;", "=r,l,r", arguments, tl.int32, False, 1
    )
