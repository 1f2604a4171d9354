"""Latency and throughput of a running service, from keyless robots that each call as soon as they have a reply."""

import asyncio
import io
import statistics
import time
from typing import Any, NamedTuple

import numpy as np
import uvloop
from PIL import Image
from websockets.asyncio.client import connect

from baton_client import PolicySpec
from baton_client.wire import pack, unpack

_WARM_UP_S = 1.0


class _CallRecord(NamedTuple):
    end_time: float
    latency_s: float
    reply: dict[str, Any]


def _make_jpeg(size: tuple[int, int], rng: np.random.Generator) -> bytes:
    """Return blurred noise, which compresses about as a photograph does."""
    coarse = rng.integers(0, 256, (size[0] // 8, size[1] // 8, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return file.getvalue()


def measure_closed_loop(url: str, spec: PolicySpec, prompt: str, robot_count: int, seconds: float) -> dict[str, float]:
    """Run `robot_count` robots against the socket at `url` for `seconds`, after a warm-up."""
    rng = np.random.default_rng(0)
    images = {camera: _make_jpeg(size, rng) for camera, size in spec.cameras.items()}
    message = pack({"images": images, "state": np.zeros(spec.state_dim, np.float32), "prompt": prompt})
    records: list[_CallRecord] = []
    window_start = time.monotonic() + _WARM_UP_S
    window_end = window_start + seconds

    async def run_robot() -> None:
        async with connect(url, compression=None, proxy=None) as stream:
            await stream.recv()
            while (send_time := time.monotonic()) < window_end:
                await stream.send(message)
                if isinstance(reply := await stream.recv(), str):
                    raise RuntimeError(reply)
                end_time = time.monotonic()
                if window_start < end_time < window_end:
                    records.append(_CallRecord(end_time, end_time - send_time, unpack(reply)))

    async def run_fleet() -> None:
        await asyncio.wait_for(asyncio.gather(*(run_robot() for _ in range(robot_count))), 60 + 10 * seconds)

    uvloop.run(run_fleet())
    # Replies arrive a batch at a time, so count complete rounds of the fleet.
    call_count = (len(records) - 1) // robot_count * robot_count
    if call_count <= 0:
        raise RuntimeError(f"expected over {robot_count} replies in {seconds} s, got {len(records)}; raise --seconds")
    return {
        "robots": robot_count,
        "latency_ms": 1000 * statistics.median(record.latency_s for record in records),
        "in_service_ms": statistics.median(record.reply["server_timing"]["infer_ms"] for record in records),
        "in_engine_ms": statistics.median(record.reply["policy_timing"]["infer_ms"] for record in records),
        "batch_size": statistics.mean(record.reply["policy_timing"]["batch_size"] for record in records),
        "chunks_per_s": call_count / (records[call_count].end_time - records[0].end_time),
    }
