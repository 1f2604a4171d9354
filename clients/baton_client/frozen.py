"""Notices a camera that keeps giving the same frame. A live sensor's noise changes every one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from baton_client.errors import Refusal
from baton_client.frames import snapshot
from baton_client.wire import Pixels


@dataclass
class _Seen:
    sample: bytes
    since: float
    whole: Pixels | None = None


class FreezeWatch:
    """Each tick compares one row of pixels. Only a camera that has long passed that test is compared whole."""

    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s
        self._seen: dict[str, _Seen] = {}

    def check(self, images: Mapping[str, Pixels], now: float) -> None:
        for camera, frame in images.items():
            sample = frame[len(frame) // 2].tobytes()
            seen = self._seen.get(camera)
            if seen is None or seen.sample != sample:
                self._seen[camera] = _Seen(sample, now)
            elif seen.whole is None:
                if now - seen.since > self._limit_s / 2:
                    seen.whole = snapshot(frame)
            elif now - seen.since > self._limit_s:
                if np.array_equal(frame, seen.whole):
                    received = f"the same frame for {now - seen.since:.1f} s: it is frozen"
                    raise Refusal.invalid(f"images.{camera}", "a live camera", received)
                self._seen[camera] = _Seen(sample, now)
