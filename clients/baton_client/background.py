"""The threads that keep work off a robot's control loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


class Background:
    """An event loop for the network, and a thread for each kind of computing, so that none waits for another."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="baton-network", daemon=True)
        self._thread.start()
        self.encoding, self.predicting, self.shadowing = self._workers = [
            ThreadPoolExecutor(1, f"baton-{job}") for job in ("encode", "predict", "shadow")
        ]
        for worker in self._workers:
            worker.submit(int)  # starts its thread now, and not in the middle of a tick

    def wait(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def soon(self, callback: Callable[[], object]) -> None:
        """Calls it on the event loop."""
        self._loop.call_soon_threadsafe(callback)

    def finish_work(self) -> None:
        for worker in self._workers:
            worker.shutdown()

    def close(self) -> None:
        self.finish_work()
        self.soon(self._loop.stop)
        self._thread.join()
        self._loop.close()
