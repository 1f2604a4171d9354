"""The errors that a robot can meet."""

from __future__ import annotations

import reprlib
from typing import Any

STATUS_BY_CODE = {
    "invalid": 422,
    "too_large": 413,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "conflict": 409,
    "superseded": 409,
    "stale": 412,
    "paused": 423,
    "over_budget": 429,
    "failed": 500,
    "overloaded": 503,
    "unavailable": 503,
    "late": 504,
}
_PASSING = {"over_budget", "overloaded", "unavailable", "late", "superseded"}
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxother, _BRIEF.maxlevel = 80, 64, 2


def describe(value: Any) -> str:
    """What came, for an error's text. Short, however large the value."""
    if hasattr(value, "__array_function__"):  # NumPy's arrays, which the commands should not have to import
        return f"{value.dtype} of shape {value.shape}"
    if isinstance(value, bytes):
        return f"{len(value)} bytes"
    return "nothing" if value is None else _BRIEF.repr(value)


class BatonError(Exception):
    """The base of this package's errors."""


class Refusal(BatonError):
    """A request that got no result. `code` is a key of `STATUS_BY_CODE`."""

    def __init__(self, code: str, detail: str, retry_after_ms: int | None = None) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail
        self.retry_after_ms = retry_after_ms

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.detail, self.retry_after_ms)

    @classmethod
    def invalid(cls, field: str, expected: str, received: str) -> Refusal:
        return cls("invalid", f"{field}: expected {expected}, got {received}")

    @classmethod
    def paused(cls) -> Refusal:
        return cls("paused", "an operator paused this robot")

    @classmethod
    def from_wire(cls, fields: dict[str, Any]) -> Refusal:
        return cls(fields["code"], fields["detail"], fields.get("retry_after_ms"))

    def to_wire(self) -> dict[str, Any]:
        retry = {} if self.retry_after_ms is None else {"retry_after_ms": self.retry_after_ms}
        return {"code": self.code, "detail": self.detail, **retry}

    @property
    def is_passing(self) -> bool:
        """Whether the same call may succeed later, with nobody changing anything."""
        return self.code in _PASSING


class RobotStop(BatonError):
    """There is no action that is safe to execute: stop the arm. `reason` says why."""

    def __init__(self, reason: Refusal) -> None:
        super().__init__(f"stop ({reason.code}): {reason.detail}")
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reason,)


class PredictorError(BatonError):
    """A predictor bundle is damaged, or was made for another policy."""
