"""The engine stage of `gpu.py`. Each model has a process: they load and compile together, and measure one at a time."""

import argparse
import contextlib
import gc
import json
import multiprocessing
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from baton_service.demo import policy_settings

_MAX_LATENCY_MS = 150
_BATCH_SIZES = {
    "random:pi05": [4, 8, 12, 16, 24],
    "random:pi0": [4, 8, 12, 16, 24],
    "random:smolvla": [8, 16, 32, 64],
    "random:groot": [8, 16, 32, 64],
}


class _Synchronization(NamedTuple):
    phase_barrier: Any
    measurement_lock: Any
    compilation_barrier: Any
    deadline: float


def _get_result_path(output_directory: Path, model: str) -> Path:
    return output_directory / f"engine-{model.rpartition(':')[2].replace('/', '-')}.json"


def _measure_model(model: str, options: argparse.Namespace, sync: _Synchronization) -> None:
    from baton_service.bench.run import Bench

    batch_sizes, result_path = _BATCH_SIZES.get(model, [8, 32]), _get_result_path(options.out, model)
    bench, reference = None, None
    results: dict[str, Any] = {}
    try:
        for precision in options.precisions:
            bench = None
            gc.collect()  # frees the previous engine's GPU memory
            if torch.cuda.is_initialized():
                # The next engine's graphs would use the previous one's workspace, which LeRobot's graphs then free.
                torch._C._cuda_clearCublasWorkspaces()
                torch.cuda.empty_cache()
            settings = policy_settings(model, precision=precision, max_batch=batch_sizes[-1])
            bench = Bench(settings, batch_sizes, tokens=options.tokens, reference=reference)
            reference = bench.reference
            sync.phase_barrier.wait()
            with sync.measurement_lock:
                results[precision] = bench.measure(3 * options.seconds)
                result_path.write_text(json.dumps(results, indent=1))
                torch.cuda.empty_cache()
            sync.phase_barrier.wait()
    except BaseException:
        sync.phase_barrier.abort()
        raise
    if options.compiled_peer and bench:
        try:
            bench.compile_peer()
        finally:  # another process's compilation would slow LeRobot, which is bound by the CPU
            with contextlib.suppress(threading.BrokenBarrierError):
                sync.compilation_barrier.wait(max(sync.deadline - time.monotonic() - 15, 0))
        with sync.measurement_lock:
            results[precision]["lerobot_compiled"] = bench.measure_compiled_peer(2)
        result_path.write_text(json.dumps(results, indent=1))


def _print_summary(model: str, results: dict[str, Any]) -> None:
    for precision, result in results.items():
        batches = result["baton"]
        within_limit = [batch for batch in batches if batch["latency_ms"] <= _MAX_LATENCY_MS] or batches
        best = max(within_limit, key=lambda batch: batch["chunks_per_s"])
        guidance_cost = max(batch["latency_ms"] / batch["unguided_ms"] for batch in batches)
        compiled_ms = result.get("lerobot_compiled", {}).get("latency_ms", float("nan"))
        print(
            f"{model} {precision} | {batches[0]['latency_ms']:.1f} | {best['chunks_per_s']:.0f} at "
            f"{best['batch_size']} ({best['latency_ms']:.0f}) | {guidance_cost:.2f} | "
            f"{result['lerobot']['latency_ms']:.0f}, {compiled_ms:.0f}"
        )


def measure_engines(options: argparse.Namespace) -> bool:
    """Benchmark each of `options.models` within `options.limit` seconds. Return whether all completed."""
    context, model_count = multiprocessing.get_context("spawn"), len(options.models)
    deadline = time.monotonic() + options.limit
    sync = _Synchronization(context.Barrier(model_count), context.Lock(), context.Barrier(model_count), deadline)
    workers = [context.Process(target=_measure_model, args=(model, options, sync)) for model in options.models]
    with contextlib.ExitStack() as stack:
        for model, worker in zip(options.models, workers, strict=True):
            _get_result_path(options.out, model).unlink(missing_ok=True)
            worker.start()
            stack.callback(worker.kill)
        for worker in workers:
            worker.join(max(deadline - time.monotonic(), 0))
        has_passed = all(worker.exitcode == 0 for worker in workers)
    print("model precision | batch 1 ms | chunks/s at batch (ms) | ACG cost | LeRobot, compiled ms")
    for model in options.models:
        if (path := _get_result_path(options.out, model)).exists():
            _print_summary(model, json.loads(path.read_text()))
    return has_passed
