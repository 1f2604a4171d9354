"""Elastic budgets: which robots leave more decisions to their predictors, so that a replica's calls fit its engine."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

# Shares of capacity. Between the outer two nothing changes, and a change aims for the middle.
RELAX_BELOW, TARGET, RELIEVE_ABOVE = 0.6, 0.75, 0.85
_CALM_S = 3.0
_STEPS = 20
_RISK_MOVED = 0.2  # a smaller change does not rank a robot anew, or similar ones would keep changing places


class Claim(NamedTuple):
    robot: Hashable
    decisions_per_s: float
    local_fraction: float
    ceiling: float
    priority: int
    risk: float


class Allocator:
    def __init__(self) -> None:
        self.raised: dict[Hashable, float] = {}
        """The local fractions that stand in for the operator's."""
        self.relief = 0.0
        """The calls a second that they save."""
        self._wanted_relief = 0.0
        self._calm_since = math.inf
        self._ranked: dict[Hashable, float] = {}

    def update(self, claims: Sequence[Claim], demand: float, capacity: float, now: float) -> None:
        """`demand` is in calls a second, at the operator's fractions."""
        load = (demand - self.relief) / capacity
        self._calm_since = min(self._calm_since, now) if load < RELAX_BELOW else math.inf
        if load > RELIEVE_ABOVE or now - self._calm_since >= _CALM_S:
            self._wanted_relief = demand - TARGET * capacity if demand > RELIEVE_ABOVE * capacity else 0
        elif demand < RELAX_BELOW * capacity:
            self._wanted_relief = 0
        ranked, self._ranked, self.raised, self.relief = self._ranked, {}, {}, 0
        if self._wanted_relief <= 0:
            return
        for claim in claims:
            held = ranked.get(claim.robot, math.inf)
            self._ranked[claim.robot] = held if abs(claim.risk - held) < _RISK_MOVED else claim.risk
        for claim in sorted(claims, key=lambda claim: (claim.priority, self._ranked[claim.robot])):
            if (lacking := self._wanted_relief - self.relief) <= 1e-9:
                break
            enough = math.ceil((claim.local_fraction + lacking / claim.decisions_per_s) * _STEPS) / _STEPS
            if (fraction := min(claim.ceiling, enough)) > claim.local_fraction:
                self.raised[claim.robot] = fraction
                self.relief += (fraction - claim.local_fraction) * claim.decisions_per_s
