"""What the coordinator knows about a robot."""

import hashlib
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from baton_client.errors import Refusal
from baton_client.messages import Message, Name, PredictorStatus
from baton_client.schedule import Schedule
from baton_fleet.layers import Level

Label = Annotated[str, Field(max_length=200)]


class Identity(Message):
    """A robot that has shown its key."""

    id: Name
    key_hash: str
    schedule: Schedule


class Presence(Message):
    policy: Name
    replica: str
    local_fraction: float
    """That in force, which overload may have raised."""


class RobotStatus(Message):
    """Counts are up to half a second old."""

    id: Name
    label: str | None = None
    group: Name | None = None
    created_at: datetime
    has_key: bool
    schedule: Schedule
    schedule_from: dict[str, Level]
    """The level that set each field. The others are at their defaults."""
    connected: Presence | None
    budget_left: float | None
    """Calls that it could make right now. None is no budget."""
    calls: int = 0
    """Those that were answered."""
    delayed_calls: int = 0
    """Of those, how many first waited for budget or for room."""
    refusals: dict[str, int]
    """By code."""
    local_decisions: int = 0
    latency_ms: float | None = None
    """Of its recent calls, from arrival to reply."""
    risk: float | None = None
    """The mean of its recent ones."""
    recent_risks: list[float]
    """Oldest first."""
    episodes: int = 0
    successes: int = 0
    failures: int = 0
    """The robot gave no outcome for the other episodes."""
    ticks: int = 0
    starved_ticks: int = 0
    """Those at which it had no action. `ticks` counts the others."""
    recently_starved: float = 0
    """The share of about its last 300 ticks."""
    prompt: str | None = None
    """The start of its latest."""
    predictors: PredictorStatus
    state_warning: str | None = None
    """Set while its state lies far outside the policy's training data."""


class PastDecision(Message):
    source: Literal["remote", "local", "refused"]
    risk: float | None


def hash_key(key: str) -> str:
    """Keys are 256 random bits, so a fast hash is enough."""
    return hashlib.sha256(key.encode()).hexdigest()


def unknown_key() -> Refusal:
    return Refusal("unauthorized", "Authorization: this key is unknown or has been revoked")


def missing(kind: str, name: str) -> Refusal:
    return Refusal("not_found", f"there is no {kind} named {name!r}")
