"""The last word on an action before it reaches the motors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from baton_client.body import Body
from baton_client.errors import Refusal, describe
from baton_client.wire import Floats

_QUICKEST_SWEEP_S = 0.2
_FULL_TURNS = (360, 2 * math.pi)

Bound: TypeAlias = float | Sequence[float] | Floats | Mapping[str, float] | None


@dataclass(frozen=True)
class Limits:
    """Each is a number for all joints, one for each in the robot's order, or a map from the names of some.

    What is left out is derived from the policy's training range. Infinity lifts a limit.
    """

    low: Bound = None
    high: Bound = None
    step: Bound = None
    """The most that an action may differ from the one before."""
    period: Bound = None
    """The full turn of a joint whose angle wraps, such as 360. Infinity declares that it does not wrap."""


class Limiter:
    """Works in the policy's order."""

    def __init__(self, limits: Limits, body: Body, control_hz: float) -> None:
        policy, self._body = body.policy, body
        endless = np.full(policy.action_dim, np.inf, np.float32)
        low = np.array(policy.action_low or -endless, np.float32)
        high = np.array(policy.action_high or endless, np.float32)
        # The range of a delta or a velocity already bounds each step of the arm.
        moves = policy.action_type in ("delta", "velocity")
        step = endless if moves else (high - low) / np.float32(_QUICKEST_SWEEP_S * control_hz)
        self._low, self._high = self._read("low", limits.low, low), self._read("high", limits.high, high)
        self._step = self._read("step", limits.step, step)
        period = self._read("period", limits.period, np.full_like(endless, np.nan))  # NaN is undeclared
        if (period <= 0).any():
            raise Refusal.invalid("limits.period", "positive numbers", describe(limits.period))
        self._period, self._wrapping = np.where(np.isnan(period), endless, period), np.flatnonzero(np.isfinite(period))
        spans_turn = np.isclose((high - low)[:, None], _FULL_TURNS, rtol=0.02).any(1)
        self._may_wrap = np.flatnonzero(spans_turn & np.isnan(period) & np.isfinite(self._step))
        self._half_width = (high - low) / 2
        is_lifted = limits.step is not None and bool(np.isinf(self._step).all())
        self.needs_start_position = not (moves or is_lifted)
        """Whether an action from rest could make the arm jump, unless it is limited against the arm's position."""
        if (self._low > self._high).any() or (self._step < 0).any():
            raise Refusal.invalid("limits", "low at most high, and no negative step", str(self.in_force))

    @property
    def in_force(self) -> Limits:
        return Limits(
            *(self._body.to_robot(bound).tolist() for bound in (self._low, self._high, self._step, self._period))
        )

    def within_range(self, actions: Floats) -> Floats:
        return np.minimum(np.maximum(actions, self._low), self._high)

    def apply(self, action: Floats, previous: Floats | None) -> Floats:
        """The step limit wins, so an arm that starts outside the range walks into it.

        Raises Refusal for a jump that may be a wrapping angle, where a limited step would swing the joint.
        """
        action = self.within_range(action)
        if previous is None:
            return action
        limited: Floats = np.minimum(np.maximum(action, previous - self._step), previous + self._step)
        for index in self._may_wrap:
            if abs(action[index] - previous[index]) > self._half_width[index]:
                joint = names[index] if (names := self._body.policy.joint_names) else index
                raise Refusal(
                    "invalid",
                    f"limits.period: joint {joint} goes from {previous[index]:.4g} to {action[index]:.4g}, and its "
                    "range is a full turn. Give that turn if its angle wraps, or math.inf if it does not",
                )
        for index in self._wrapping:
            period, step, low = self._period[index], self._step[index], self._low[index]
            change = (action[index] - previous[index] + period / 2) % period - period / 2  # the shorter way
            limited[index] = action[index]
            if abs(change) > step:
                origin = low if np.isfinite(low) else 0
                limited[index] = origin + (previous[index] + math.copysign(step, change) - origin) % period
        return limited

    def _read(self, name: str, bound: Bound, usual: Floats) -> Floats:
        if bound is None:
            return usual
        names = self._body.policy.joint_names or []
        try:
            if isinstance(bound, Mapping):
                values = usual.copy()
                values[[names.index(joint) for joint in bound]] = list(bound.values())
            else:
                values = self._body.to_policy(np.broadcast_to(np.asarray(bound, np.float32), usual.shape))
            if np.isnan(np.asarray(list(bound.values()) if isinstance(bound, Mapping) else bound, np.float32)).any():
                raise ValueError
        except (ValueError, TypeError):
            expected = f"a number or {len(usual)} numbers" + f", or a map from some of {names}" * bool(names)
            raise Refusal.invalid(f"limits.{name}", expected, describe(bound)) from None
        return values
