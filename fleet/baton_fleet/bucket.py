"""A token bucket in memory. Time is passed in, in seconds."""

from dataclasses import dataclass


@dataclass(slots=True)
class Bucket:
    tokens: float
    at: float

    def take(self, now: float, per_s: float, burst: float) -> float:
        """Takes a token and returns 0, or else returns how long it is until there is one."""
        self.tokens, self.at = min(burst, self.tokens + max(0, now - self.at) * per_s), now
        if self.tokens < 1:
            return (1 - self.tokens) / per_s
        self.tokens -= 1
        return 0
