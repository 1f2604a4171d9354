"""The demo predictor's frozen encoder: a small convolutional network that has learnt where things are."""

import numpy as np
import torch
from rich.progress import track
from torch import Tensor, nn

from baton_ulap.features import encode_views

_BATCH = 64


class Encoder(nn.Module):
    """(N, 3, 64, 64) to (N, 16, 64)."""

    def __init__(self) -> None:
        super().__init__()
        stages: list[nn.Module] = []
        for inputs, outputs in ((3, 24), (24, 48), (48, 64), (64, 64)):
            stages += [
                nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False),
                nn.BatchNorm2d(outputs),
                nn.ReLU(),
            ]
        self.stages = nn.Sequential(*stages[:-1])

    def forward(self, images: Tensor) -> Tensor:
        maps: Tensor = self.stages(images - 0.5)
        return maps.flatten(2).transpose(1, 2)


def train_encoder(data: dict[str, np.ndarray], steps: int) -> Encoder:
    """Regresses the simulator's landmarks from the demonstrations' frames. It never sees an action."""
    torch.manual_seed(0)
    encoder = Encoder()
    head = nn.Sequential(nn.Flatten(), nn.Linear(2 * 16 * 64, 128), nn.GELU(), nn.Linear(128, 6))
    optimizer = torch.optim.AdamW([*encoder.parameters(), *head.parameters()], fused=True)
    rate = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps, pct_start=0.05)
    images, decimetres = torch.from_numpy(data["images"]), torch.from_numpy(data["landmarks"]) * 10
    for _ in track(range(steps), "Training the encoder"):
        rows = torch.randint(len(images), (_BATCH,))
        loss = nn.functional.smooth_l1_loss(head(encode_views(encoder, images[rows])), decimetres[rows], beta=0.1)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        rate.step()
    return encoder.eval()
