"""Gathers what a robot has to tell the service, and sends it in few messages."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from baton_client.background import Background
from baton_client.errors import Refusal
from baton_client.link import Link
from baton_client.messages import MAX_REPORTED, Report, Shadowing

_MAX_UNSENT = 256
_SHADOWED_PER_REPORT = 8


class Reporter:
    """Any thread may call it. Reports outlast a lost connection, up to a bound."""

    def __init__(self, link: Link, background: Background) -> None:
        self._link, self._background = link, background
        self._risks: deque[float] = deque(maxlen=_MAX_UNSENT * MAX_REPORTED)
        self._disagreements: deque[tuple[str, float]] = deque()
        self._unsent: deque[Report] = deque(maxlen=_MAX_UNSENT)
        self._wanted = asyncio.Event()
        self.ticks = self.starved_ticks = 0
        """Totals, which only the control thread changes."""
        self._counted = (0, 0)

    def decided_locally(self, risk: float) -> None:
        self._risks.append(risk)
        if len(self._risks) == MAX_REPORTED:
            self.send()

    def disagreed(self, digest: str, disagreement: float) -> None:
        self._disagreements.append((digest, min(1e6, disagreement)))  # in this order, NaN counts as the worst
        if len(self._disagreements) == _SHADOWED_PER_REPORT:
            self.send()

    def send(self, report: Report | None = None) -> None:
        """Sends it soon, with whatever has gathered."""
        if report:
            self._unsent.append(report)
        self._background.soon(self._wanted.set)

    def take_tally(self) -> dict[str, Any]:
        """The fields of a `Tally` that are not empty, for a call to carry. On the event loop."""
        if self._link.trouble:
            return {}
        before, self._counted = self._counted, (self.ticks, self.starved_ticks)
        risks = [self._risks.popleft() for _ in range(min(len(self._risks), MAX_REPORTED))]
        tally = {
            "local_risks": risks,
            "ticks": self._counted[0] - before[0],
            "starved_ticks": self._counted[1] - before[1],
        }
        return {field: value for field, value in tally.items() if value}

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            with contextlib.suppress(Refusal):
                await self.flush()

    async def flush(self) -> None:
        for report in self._gathered():
            await self._link.report(report)

    def _gathered(self) -> Iterator[Report]:
        while self._unsent:
            yield self._unsent.popleft()
        while tally := self.take_tally():
            yield Report(**tally)
        while self._disagreements:
            digest, values = self._disagreements[0][0], list[float]()
            while self._disagreements and self._disagreements[0][0] == digest and len(values) < MAX_REPORTED:
                values.append(self._disagreements.popleft()[1])
            yield Report(shadowing=Shadowing(hash=digest, disagreements=values))
