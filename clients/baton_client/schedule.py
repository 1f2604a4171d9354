"""Which decisions call the VLA and which stay on the robot (VLA-ULAP, section 3 and appendix C)."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Literal

from pydantic import Field, model_validator

from baton_client.messages import ANY_CASE, Guidance, Message, Name, Share

# How many calls a risky decision may run ahead of the even pace. The paper gives no figure; this fits its counts.
_RISK_CREDIT = Fraction(1, 4)


class Schedule(Message):
    """An operator's orders for one robot. The default calls the VLA at every decision, with no budget."""

    mode: Annotated[Literal["remote", "fixed", "risk"], ANY_CASE] = "fixed"
    """`remote` always calls; `fixed` spreads calls evenly; `risk` moves them to unfamiliar scenes."""
    local_fraction: Share = 0.0
    """The share of decisions that the robot's predictor makes."""
    max_local_fraction: Share | None = None
    """How far an overloaded replica may raise `local_fraction`. None is not at all."""
    risk_threshold: Share = 0.6
    """In `risk` mode, the risk from which a call is brought forward."""
    gap_factor: float = Field(default=1.2, ge=1, le=100)
    """In `risk` mode, the longest gap between calls, as a multiple of the even gap."""
    calls_per_minute: float | None = Field(default=None, ge=0.01, le=1e6)
    """The call budget. None is no budget."""
    burst: int = Field(default=10, ge=1, le=10**6)
    """How many unused calls the budget can save up."""
    priority: int = Field(default=0, ge=-100, le=100)
    """When not all calls can be in time, those of a lower priority give way."""
    guidance: Guidance | None = None
    """ACG's λ for this robot. None takes the policy's."""
    paused: bool = False
    policy: Name | None = None
    """The policy that the robot is pinned to. None is the one that it connects to."""

    @model_validator(mode="after")
    def _within_ceiling(self) -> Schedule:
        if self.max_local_fraction is not None and self.local_fraction > self.max_local_fraction:
            raise ValueError(
                f"local_fraction: expected at most max_local_fraction, {self.max_local_fraction}, "
                f"got {self.local_fraction}"
            )
        return self

    @property
    def call_share(self) -> Fraction:
        """p = 1 − r, exactly: in floats, ⌈1.2 / (1 − 0.8)⌉ is 7."""
        return Fraction(1) if self.mode == "remote" else 1 - _exact(self.local_fraction)


@dataclass(frozen=True)
class Pace:
    """The decisions made so far in an episode, under one call share."""

    decisions: int = 0
    calls: int = 0
    last_call: int = 0

    def after(self, *, called: bool) -> Pace:
        return Pace(self.decisions + 1, self.calls + called, self.decisions if called else self.last_call)

    def since_last_call(self) -> Pace:
        """Forgets what came before that, so that it neither pays for a long local run nor calls for a burst."""
        return Pace(self.decisions - self.last_call, min(1, self.calls))


def should_call(schedule: Schedule, pace: Pace, risk: float | None = None) -> bool:
    share = schedule.call_share
    due = (pace.decisions + 1) * share
    if pace.calls == 0 or pace.calls < due:
        return True
    if schedule.mode != "risk" or share == 0:
        return False
    if pace.decisions - pace.last_call >= math.ceil(_exact(schedule.gap_factor) / share):
        return True
    return risk is not None and risk >= schedule.risk_threshold and pace.calls < due + _RISK_CREDIT


@functools.lru_cache
def _exact(value: float) -> Fraction:
    return Fraction(str(value))
