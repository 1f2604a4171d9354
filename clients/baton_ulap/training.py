"""The paper's recipe: Smooth-L1 on standardised actions, AdamW, warm-up and cosine decay, best epoch by validation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from baton_ulap.data import Examples
from baton_ulap.errors import TrainingError
from baton_ulap.features import fingerprint, save_whole
from baton_ulap.model import Ulap

_WARM_UP_SHARE = 8 / 120


@dataclass(frozen=True)
class Recipe:
    """The defaults are the paper's."""

    epochs: int = 120
    batch: int = 96
    learning_rate: float = 6e-4
    weight_decay: float = 0.05
    seed: int = 0

    def rate_at(self, done: float) -> float:
        if done < _WARM_UP_SHARE:
            return self.learning_rate * done / _WARM_UP_SHARE
        return self.learning_rate * (1 + math.cos(math.pi * (done - _WARM_UP_SHARE) / (1 - _WARM_UP_SHARE))) / 2


class Training:
    """Given a `folder`, it saves itself after each epoch, and a run on the same data and recipe goes on from there."""

    def __init__(
        self, model: Ulap, training: Examples, validation: Examples, recipe: Recipe, folder: Path | None
    ) -> None:
        self._model, self._training, self._validation, self._recipe = model, training, validation, recipe
        self._device = model.units.anchors.device
        self._optimizer = torch.optim.AdamW(model.parameters(), weight_decay=recipe.weight_decay, fused=True)
        self._best: dict[str, Tensor] = {}
        self.losses: list[list[float]] = []
        """For each epoch, on the training and the validation examples."""
        run = fingerprint([*model.state_dict().values(), *training, *validation], recipe) if folder else None
        self._path = folder and folder / f"{run}.safetensors"
        if self._path and self._path.exists():
            self._restore(load_file(self._path))

    @property
    def best_epoch(self) -> int:
        """Counted from 1."""
        return 1 + min(range(len(self.losses)), key=lambda epoch: self.losses[epoch][1])

    def run(self) -> Iterator[float]:
        """Yields the epochs done, at each step. Leaves the model with its best weights."""
        recipe, count = self._recipe, len(self._training.task)
        for epoch in range(len(self.losses), recipe.epochs):
            order = torch.randperm(count, generator=torch.Generator().manual_seed(recipe.seed * 100_003 + epoch))
            batches, total = order.split(recipe.batch), torch.zeros((), device=self._device)
            for step, rows in enumerate(batches):
                self._optimizer.param_groups[0]["lr"] = recipe.rate_at(
                    (epoch + (step + 0.5) / len(batches)) / recipe.epochs
                )
                total += self._step(self._training.rows(rows, self._device)) * len(rows)
                yield epoch + (step + 1) / len(batches)
            loss = float(self._loss(predict(self._model, self._validation)[0], self._validation))
            if not math.isfinite(loss):
                raise TrainingError(f"the loss is not finite after epoch {epoch + 1}; try a lower learning rate")
            self.losses.append([float(total) / count, loss])
            if self.best_epoch == epoch + 1:
                self._best = {name: tensor.clone() for name, tensor in self._model.state_dict().items()}
            self._save()
        self._model.load_state_dict(self._best)

    def _step(self, batch: Examples) -> Tensor:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=_has_fast_bf16(self._device)):
            chunks = self._model(*batch[:4])[0]
        loss = self._loss(chunks.float(), batch)
        self._optimizer.zero_grad()
        torch.autograd.backward(loss)
        self._optimizer.step()
        return loss.detach()

    def _loss(self, chunks: Tensor, examples: Examples) -> Tensor:
        target, state, known = (part.to(self._device) for part in (examples.target, examples.state, examples.known))
        return functional.smooth_l1_loss(
            chunks.to(self._device)[known], self._model.units.to_model(target, state)[known]
        )

    def _save(self) -> None:
        if self._path:
            moments = {str(index): state for index, state in self._optimizer.state_dict()["state"].items()}
            groups = {"model": self._model.state_dict(), "best": self._best, **moments}
            tensors = {f"{group}/{name}": tensor for group, held in groups.items() for name, tensor in held.items()}
            save_whole({**tensors, "run/losses": torch.tensor(self.losses, dtype=torch.float64)}, self._path)

    def _restore(self, tensors: dict[str, Tensor]) -> None:
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = tensor
        self.losses, self._best = groups.pop("run")["losses"].tolist(), groups.pop("best")
        self._model.load_state_dict(groups.pop("model"))
        moments = {int(index): state for index, state in groups.items()}
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": moments})


@torch.no_grad()
def predict(model: Ulap, examples: Examples) -> tuple[Tensor, Tensor]:
    """The model's chunks and embeddings for every example, on the CPU."""
    batches = (examples.rows(rows, model.units.anchors.device) for rows in torch.arange(len(examples.task)).split(256))
    chunks, embeddings = zip(*(model(*batch[:4]) for batch in batches), strict=True)
    return torch.cat(chunks).cpu(), torch.cat(embeddings).cpu()


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())
