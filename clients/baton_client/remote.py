"""A robot's way to the service: its threads, its link and its reports, opened and closed together."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from baton_client.address import Address
from baton_client.background import Background
from baton_client.body import Sensed
from baton_client.errors import Refusal
from baton_client.history import encode_observation
from baton_client.link import Link
from baton_client.reporter import Reporter
from baton_client.wire import Floats


class Remote:
    def __init__(self, address: Address, jpeg_quality: int | None, timeout_s: float) -> None:
        self.link, self._jpeg_quality, self.timeout_s = Link(address), jpeg_quality, timeout_s
        with contextlib.ExitStack() as opened:
            self.background = background = opened.enter_context(contextlib.closing(Background()))
            self.reporter = Reporter(self.link, background)
            background.wait(self.link.open())
            background.soon(lambda: self.link.spawn(self.reporter.run()))
            opened.callback(lambda: background.wait(self._hang_up()))
            opened.callback(background.finish_work)
            self.close = opened.pop_all().close

    def message(self, sensed: Sensed, past: Mapping[int, Sensed], prompt: str) -> dict[str, Any]:
        return {**encode_observation(self.link.policy, sensed, past, self._jpeg_quality), "prompt": prompt}

    async def call(self, message: dict[str, Any], options: dict[str, Any], timeout_s: float) -> Floats:
        reply = await self.link.call(message, {**options, **self.reporter.take_tally()}, timeout_s)
        try:
            return np.array(reply["actions"], dtype=np.float32)
        except (KeyError, TypeError, ValueError) as error:
            raise Refusal("failed", "the reply holds no array of actions") from error

    async def _hang_up(self) -> None:
        if not self.link.trouble:
            await self.reporter.flush()
        await self.link.close()
