"""What a policy's training ranges say about a robot's state: whether its units are right, and what it measures."""

from __future__ import annotations

import math

import numpy as np

from baton_client.messages import PolicySpec
from baton_client.wire import Floats

_MAX_DISTANCE_WIDTHS = 2
# A joint that hardly moved in training gets a margin, which follows the units of the other joints.
_MIN_MARGIN, _MARGIN_MEDIAN_WIDTHS = 0.1, 0.25
_MIN_WIDTH_IN_DEGREES = 4 * math.pi  # no joint in radians spans more
_MIN_DEGREE_JOINTS = 3
_RADIAN_DISTANCE_WIDTHS = 0.1
_RANGE_TOLERANCE_WIDTHS = 0.25


def describe_unit_error(state: Floats, policy: PolicySpec) -> str:
    """Return an empty string unless `state`, (state_dim,), is far from the training range or seems to be in radians."""
    if not (policy.state_low and policy.state_high):
        return ""
    ranges, wide_joints = list(zip(policy.state_low, policy.state_high, strict=True)), []
    median_width = sorted(high - low for low, high in ranges)[len(ranges) // 2]
    margin = max(_MIN_MARGIN, _MARGIN_MEDIAN_WIDTHS * median_width)
    for index, (value, (low, high)) in enumerate(zip(state.tolist(), ranges, strict=True)):
        distance = max(low - value, value - high)
        if distance > _MAX_DISTANCE_WIDTHS * (high - low) + margin:
            return f"{_describe_value(index, value, ranges[index], policy)}; check units and order"
        if high - low > _MIN_WIDTH_IN_DEGREES:
            wide_joints.append((distance / (high - low), index, value))
    # Degrees near zero are a valid pose, unless training never had that pose.
    if len(wide_joints) >= _MIN_DEGREE_JOINTS and all(abs(value) <= 2 * math.pi for *_, value in wide_joints):
        distance, index, value = max(wide_joints)
        if distance > _RADIAN_DISTANCE_WIDTHS:
            return f"{_describe_value(index, value, ranges[index], policy)}; the state seems to be in radians"
    return ""


def _describe_value(index: int, value: float, value_range: tuple[float, float], policy: PolicySpec) -> str:
    name = policy.state_names[index] if policy.state_names else index
    low, high = value_range
    return f"state.{name} is {value:.4g}, but was {low:.3g} to {high:.3g} in training"


def find_position_indices(policy: PolicySpec) -> list[int] | None:
    """Return, for each action, the index of the state value that measures it, or None if that is not certain."""
    if policy.action_type in ("delta", "velocity"):
        return None
    if policy.joint_names and policy.state_names:
        if not set(policy.joint_names) <= set(policy.state_names):
            return None
        indices = [policy.state_names.index(name) for name in policy.joint_names]
        if policy.action_type == "absolute":
            return indices
    elif policy.state_dim == policy.action_dim:
        indices = list(range(policy.action_dim))
    else:
        return None
    if not (policy.action_low and policy.action_high and policy.state_low and policy.state_high):
        return None
    action_range = np.array([policy.action_low, policy.action_high])
    state_range = np.array([policy.state_low, policy.state_high])[:, indices]
    if policy.action_type is None and np.abs(action_range).max() <= 1:  # normalized deltas have such ranges too
        return None
    widths = action_range[1] - action_range[0]
    tolerance = _RANGE_TOLERANCE_WIDTHS * np.maximum(widths, 0.05 * np.median(widths))
    return indices if (np.abs(action_range - state_range) <= tolerance).all() else None
