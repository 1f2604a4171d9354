"""Takes batches from the queue, and runs the engine off the event loop."""

import asyncio
import atexit
import gc
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from baton_client.errors import Refusal
from baton_client.wire import Floats
from baton_fleet.latency import LatencyTable
from baton_fleet.queue import Call, DeadlineQueue, Refused, explain
from baton_service.engine.backend import Backend, Outcomes
from baton_service.engine.request import Request

logger = logging.getLogger(__name__)

MAX_QUEUED = 1024
MAX_QUEUED_BYTES = 2**31
_HUNG_S, _HUNG_FACTOR = 15.0, 10
_MEASUREMENT_INTERVAL_S = 1.0
_OVERLAP = 0.2  # of a batch's time, for the next to be prepared in


class EngineBroken(Exception):
    """Only a new process can serve again."""


@dataclass(frozen=True)
class Answer:
    actions: Floats
    batch_size: int
    infer_ms: float
    started: float
    """When its batch did, by the monotonic clock."""


class _Work(NamedTuple):
    request: Request
    answer: asyncio.Future[Answer]


class Batcher:
    """Never waits for company: the calls that come while one batch runs make up the next.

    A full batch has nothing to gain by waiting, so it is prepared on a free lane as the one before it ends.
    """

    def __init__(
        self, engine: Backend, seconds: dict[int, float] | None = None, threads: ThreadPoolExecutor | None = None
    ) -> None:
        self.policy, self.queue = engine.policy, DeadlineQueue(LatencyTable(seconds or engine.time_batches()))
        self._engine, self._threads = engine, threads or _threads_for(engine)
        self.on_batch: Callable[[int, float], None] = lambda size, seconds: None
        self._changed = asyncio.Event()
        self._running: list[list[Call]] = []
        self._ended_at, self._held_bytes = 0.0, 0
        self._needs_measurement = False

    @classmethod
    async def warm(cls, engine: Backend) -> Self:
        threads, loop = _threads_for(engine), asyncio.get_running_loop()
        await loop.run_in_executor(threads, engine.warm_up)
        gc.freeze()  # a full collection over torch and transformers would stop every robot for a while
        atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked
        return cls(engine, await loop.run_in_executor(threads, engine.time_batches), threads)

    def require_room(self) -> None:
        if len(self.queue) >= MAX_QUEUED or self._held_bytes >= MAX_QUEUED_BYTES:
            detail = f"{len(self.queue)} calls are already waiting, with {self._held_bytes >> 20} MiB of frames"
            raise Refusal("overloaded", detail, retry_after_ms=1000)

    async def submit(self, request: Request, call: Call) -> Answer:
        """If it is cancelled, the call leaves the queue."""
        self.require_room()
        size = sum(image.nbytes for image in request.images if image is not None)
        call.payload = work = _Work(request, asyncio.get_running_loop().create_future())
        self._held_bytes += size
        try:
            self._refuse(self.queue.push(call, time.monotonic()))
            self._changed.set()
            return await work.answer
        finally:
            self._held_bytes -= size
            self.queue.remove(call)

    async def run(self) -> None:
        """Raises EngineBroken if the engine hangs, or fails on an observation that is known to be good."""
        try:
            async with asyncio.TaskGroup() as lanes:
                for _ in range(self._engine.lanes):
                    lanes.create_task(self._run_lane())
        except* EngineBroken as broken:
            raise broken.exceptions[0] from None

    async def _run_lane(self) -> None:
        queue = self.queue
        while True:
            if self._needs_measurement and not (self._running or queue):
                await self._measure_latency()
            elif len(queue) < (queue.largest if self._running else 1):
                self._changed.clear()
                await self._changed.wait()
            elif (
                self._running
                and (early_s := queue.free_at - _OVERLAP * queue.table(queue.largest) - time.monotonic()) > 0
            ):
                await asyncio.sleep(early_s)
            else:
                batch, refused = queue.take(started := time.monotonic())
                self._refuse(refused)
                if batch:
                    self._running.append(batch)
                    is_usual = await self._answer(batch)
                    self._running.remove(batch)
                    started, self._ended_at = max(started, self._ended_at), time.monotonic()
                    seconds = self._ended_at - started if is_usual else queue.table(len(batch))
                    queue.finished(len(batch), seconds, self._ended_at, sum(map(len, self._running)))

    async def _measure_latency(self) -> None:
        """After a slow period the table can reject every call as late, and then no batch would correct it."""
        self._running.append([])  # other lanes see the engine as busy
        start_time = time.monotonic()
        outcomes = await self._infer([self._engine.probe])
        self._running.remove([])
        self._needs_measurement, self._ended_at = False, time.monotonic()
        seconds = self._ended_at - start_time
        has_succeeded = outcomes is not None and not isinstance(outcomes[0], Refusal)
        if has_succeeded and seconds < self.queue.table(1):
            self.queue.table.rescale(1, seconds)

    async def _answer(self, calls: list[Call]) -> bool:
        """Returns whether the time that it took says anything of the next batch's."""
        started = time.monotonic()
        if (chunks := await self._infer([call.payload.request for call in calls])) is None:
            if await self._infer([self._engine.probe]) is None:
                raise EngineBroken("the engine fails on an observation that it answered at warm-up")
            if len(calls) == 1:
                _settle(calls[0], Refusal("failed", "the engine failed on this observation; see the service's log"))
            else:  # so that only the call at fault fails
                for call in calls:
                    await self._answer([call])
            return False
        infer_ms = (time.monotonic() - started) * 1000
        self.on_batch(len(calls), infer_ms / 1000)
        for call, chunk in zip(calls, chunks, strict=True):
            if isinstance(chunk, Refusal):
                _settle(call, chunk)
            elif np.isfinite(chunk).all():
                _settle(call, Answer(chunk, len(calls), infer_ms, started))
            else:
                _settle(call, Refusal("failed", "the policy gave non-finite actions for this observation"))
        return not any(isinstance(chunk, Refusal) for chunk in chunks)

    async def _infer(self, requests: list[Request]) -> Outcomes | None:
        limit_s = _HUNG_S + _HUNG_FACTOR * self.queue.table(len(requests))
        running = asyncio.wrap_future(self._threads.submit(self._engine.infer, requests))
        if not (await asyncio.wait([running], timeout=limit_s))[0]:
            raise EngineBroken(f"the engine has spent {limit_s:.0f} s on a batch of {len(requests)}")
        if isinstance(error := running.exception(), Refusal):
            return [Refusal.from_wire(error.to_wire()) for _ in requests]
        if error:
            logger.error("The engine failed on a batch of %d.", len(requests), exc_info=error)
            return None
        return running.result()

    def _refuse(self, refused: Refused) -> None:
        for call, code in refused:
            _settle(call, explain(call, code))
        is_idle = not self._running and time.monotonic() - self._ended_at > _MEASUREMENT_INTERVAL_S
        if is_idle and any(code == "late" for _, code in refused):
            self._needs_measurement = True


def _threads_for(engine: Backend) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(engine.lanes, "baton-engine")


def _settle(call: Call, outcome: Answer | Refusal) -> None:
    answer = call.payload.answer
    if answer.done():  # its caller has gone
        return
    if isinstance(outcome, Refusal):
        answer.set_exception(outcome)
    else:
        answer.set_result(outcome)
