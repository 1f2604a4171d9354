"""Shares a live fleet among processes, since one GPU holds more robots than one process can tick."""

import asyncio
import math
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

from baton_service.deploy.processes import allow_many_sockets
from baton_sim.capacity.live import LiveFleet
from baton_sim.capacity.replay import Score, Trial

_ROBOTS_A_PROCESS = 250


def spread_trial(fleet: LiveFleet, executed_steps: int, seconds: float, processes: int | None = None) -> Trial:
    """By default it leaves half of the cores to a service on this machine."""
    count = len(fleet.keys)
    processes = processes or min(math.ceil(count / _ROBOTS_A_PROCESS), max(len(os.sched_getaffinity(0)) // 2, 1))
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        connected = manager.Barrier(processes)
        shares = [
            pool.submit(_run, fleet.share(number, processes), executed_steps, seconds, connected.wait, connected.abort)
            for number in range(processes)
        ]
        shares.sort(key=lambda share: isinstance(share.exception(), threading.BrokenBarrierError))  # the cause first
        scores, lags_ms = zip(*(share.result() for share in shares), strict=True)
    return Trial.of_scores(count, [score for some in scores for score in some], seconds, max(lags_ms))


def _run(
    fleet: LiveFleet, executed_steps: int, seconds: float, wait: Callable[[], object], abort: Callable[[], None]
) -> tuple[list[Score], float]:
    allow_many_sockets()
    try:
        trial = asyncio.run(fleet.run(executed_steps, seconds, connected=wait))
    except BaseException:
        abort()
        raise
    return [robot.score for robot in fleet.robots], trial.generator_lag_ms
