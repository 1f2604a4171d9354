"""How well a predictor does on episodes that it did not learn from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from baton_client.bundle import Manifest
from baton_client.risk import RiskBank, neighbour_distance
from baton_client.wire import Floats
from baton_ulap.data import Examples, Trajectory, make_examples
from baton_ulap.features import seen_frames
from baton_ulap.model import Ulap
from baton_ulap.training import predict

_BANK_SIZE = 1024
_COMPARED_EPISODES, _COMPARED_PER_EPISODE = 12, 6


def calibrate(model: Ulap, training: Examples, held_out: Examples, tasks: int) -> list[RiskBank]:
    """Held-out episodes set the percentiles: training frames would find themselves in the bank."""
    banks, unseen = [], predict(model, held_out)[1]
    for task in range(tasks):
        own = (training.task == task).nonzero()[:, 0]
        familiar = predict(model, training.rows(own[torch.randperm(len(own))[:_BANK_SIZE]]))[1]
        bank = familiar.half().float().numpy()  # as the bundle stores it
        distances = [neighbour_distance(bank, query) for query in unseen[held_out.task == task].numpy()]
        banks.append(RiskBank(bank, np.sort(np.array(distances, dtype=np.float32))))
    return banks


@dataclass(frozen=True)
class Assessment:
    """Errors are (examples, horizon), squared, as shares of the actions' variance, and NaN where there is no target."""

    examples: Examples
    actions: Floats
    spread: Floats
    risks: Floats

    @classmethod
    def of(cls, model: Ulap, banks: Sequence[RiskBank], examples: Examples) -> "Assessment":
        chunks, embeddings = predict(model, examples)
        risks = [banks[task].risk(query) for task, query in zip(examples.task, embeddings.numpy(), strict=True)]
        actions = model.units.to_robot(chunks, examples.state).numpy()
        return cls(examples, actions, model.units.actions.std.numpy(), np.array(risks, np.float32))

    @property
    def errors(self) -> Floats:
        return self._errors(self.actions)

    @property
    def holding_errors(self) -> Floats:
        """Those of repeating the last action, which a predictor must beat to be of any use."""
        return self._errors(self.examples.history[:, -1:].numpy())

    def _errors(self, actions: Floats) -> Floats:
        squared = (((actions - self.examples.target.numpy()) / self.spread) ** 2).mean(2)
        return np.where(self.examples.known.numpy(), squared, np.nan).astype(np.float32)


def rms(squared: Floats) -> float:
    return float(np.sqrt(np.nanmean(squared)))


def sample_inputs(trajectories: Sequence[Trajectory], manifest: Manifest) -> Examples:
    """A few examples whose `views` are the frames themselves, from across the episodes."""
    parts = []
    for trajectory in _spread_over(trajectories, _COMPARED_EPISODES):
        examples = make_examples(trajectory, seen_frames(trajectory, manifest), manifest)
        parts.append(examples.rows(torch.tensor(_spread_over(range(len(examples.task)), _COMPARED_PER_EPISODE))))
    return Examples.join(parts)


def export_error(model: bytes, inputs: Examples, expected: Tensor, spread: Floats) -> float:
    """The RMS difference of an exported graph's actions from torch's, as a share of their standard deviation."""
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    rows = zip(*(column.numpy()[:, None] for column in inputs[:4]), strict=True)
    actions = np.concatenate([session.run(None, dict(zip(names, row, strict=True)))[0] for row in rows])
    return float(np.sqrt(np.mean(((actions - expected.numpy()) / spread) ** 2)))


def _spread_over[Item](items: Sequence[Item], most: int) -> list[Item]:
    return [items[index] for index in sorted(set(np.linspace(0, len(items) - 1, most).round().astype(int)))]
