"""Camera frames on their way to a model."""

import torch
from torch import Tensor


def to_planes(frames: Tensor, device: torch.device) -> Tensor:
    """uint8 (N, H, W, 3) on the host to uint8 (N, 3, H, W) on the device. They cross as bytes."""
    return frames.to(device, non_blocking=True).permute(0, 3, 1, 2).contiguous()
