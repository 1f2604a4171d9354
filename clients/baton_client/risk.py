"""Risk: how unfamiliar a scene is to the predictor, as a percentile (VLA-ULAP, appendix C)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from baton_client.wire import Floats

NEIGHBOURS = 32


def neighbour_distance(embeddings: Floats, query: Floats) -> float:
    """The mean squared distance to the nearest embeddings. All have unit length, so |a − b|² = 2 − 2 a·b."""
    return float(2 - 2 * np.sort(embeddings @ query)[-NEIGHBOURS:].mean())


@dataclass(frozen=True)
class RiskBank:
    """One task's training embeddings, and the sorted distances to them of held-out decisions."""

    embeddings: Floats  # (count, width)
    calibration: Floats

    def risk(self, query: Floats) -> float:
        distance = neighbour_distance(self.embeddings, query)
        return int(np.searchsorted(self.calibration, distance, side="right")) / len(self.calibration)
