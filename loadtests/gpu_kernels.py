"""Tunes the Triton kernels for each call site on a Hopper GPU, and writes the table that the engine reads.

    python loadtests/gpu_kernels.py

Each candidate runs inside a CUDA graph of transformer blocks that have a model's sizes, and more weights than L2 holds.
It enters the table only if its output matches PyTorch's and it is faster than the default. With `--compile-only`, which
needs no GPU, every candidate is compiled for Hopper and nothing is run.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from baton_service.kernels import launching
from baton_service.kernels.tiling_table import TABLE_PATH, TILING_TABLE, CallSite
from kernel_workloads import STACKS, Stack, Workload, list_candidates

_MIN_SPEEDUP = 1.01
_MAX_ERROR_RATIO = 1.5  # of a candidate's error against PyTorch to that of the default kernels
_H100 = launching.Chip(processors=132, shared_bytes=227 * 1024, is_hopper=True)

type Tiling = tuple[int, ...]
type Candidate = tuple[Workload, CallSite, Tiling]


@contextlib.contextmanager
def emulate_hopper(*, compiles: bool) -> Iterator[None]:
    """Put tensors on the meta device, and replace each kernel launch by its compilation for sm_90, or by nothing."""
    launch = triton.JITFunction.run

    def compile_kernel(kernel: Any, *arguments: Any, **options: Any) -> None:
        if compiles:
            launch(kernel, *arguments, **options | {"warmup": True})

    driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", 90, 32))
    launching.chip.cache_clear()
    with (
        torch.device("meta"),
        mock.patch.object(launching, "Chip", return_value=_H100),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_kernel),
    ):
        yield
    launching.chip.cache_clear()


def _set_tiling(site: CallSite, tiling: Tiling | None) -> None:
    if tiling is None:
        TILING_TABLE.tilings.pop(site, None)
    else:
        TILING_TABLE.tilings[site] = tiling


def plan_sites(stack: Stack) -> dict[Workload, list[CallSite]]:
    """Assign each call site of `stack` to the first workload that has it."""
    plan = {}
    with emulate_hopper(compiles=False):
        for workload in stack.list_workloads():
            known_count = len(TILING_TABLE.requested_sites)
            workload.prepare(stack.build_blocks(2))()
            plan[workload] = list(TILING_TABLE.requested_sites)[known_count:]
    return {workload: sites for workload, sites in plan.items() if sites}


def compile_candidates(candidates: list[Candidate]) -> None:
    """Fill Triton's cache on disk. All `candidates` are of one workload."""
    workload = candidates[0][0]
    with emulate_hopper(compiles=True):
        run = workload.prepare(workload.stack.build_blocks(2))
        for _, site, tiling in candidates:
            TILING_TABLE.tilings = {site: tiling}
            run()


def _compile_all(plan: dict[Workload, list[CallSite]]) -> None:
    distinct: dict[tuple[Any, ...], Candidate] = {}
    for workload, sites in plan.items():
        for site in sites:
            for tiling in list_candidates(site):  # the row count, site[1], is not a compile-time constant
                distinct.setdefault((site[0], *site[2:], tiling), (workload, site, tiling))
    by_workload = itertools.groupby(distinct.values(), key=lambda candidate: candidate[0])
    chunks = [list(chunk) for _, candidates in by_workload for chunk in itertools.batched(candidates, 4)]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_candidates, chunks))
    print(f"Compiled {len(distinct)} candidates.", flush=True)


def _capture_graph(run: Callable[[], Tensor], pool: Any = None) -> torch.cuda.CUDAGraph:
    """Unlike `torch.cuda.graph`, this keeps the allocator's cache, whose release would take most of the time."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool)
    run()
    graph.capture_end()
    return graph


def _time_graph_us(graph: torch.cuda.CUDAGraph, duration_ms: float) -> float:
    def time_replays_ms(count: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        for _ in range(count):
            graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end) / count)

    return 1000 * time_replays_ms(max(3, round(duration_ms / time_replays_ms(1))))


def _tune_workload(workload: Workload, sites: list[CallSite], blocks: list[Any], reference_blocks: list[Any]) -> None:
    run, expected = workload.prepare(blocks), workload.prepare(reference_blocks)()

    def measure_error() -> float:
        return float((run() - expected).norm() / expected.norm())

    def measure_us(site: CallSite, tiling: Tiling | None, duration_ms: float) -> float:
        _set_tiling(site, tiling)
        try:
            error = measure_error()
        except OutOfResources:
            return float("inf")
        if not error <= max_error:
            print(f"  Rejected {tiling} for {site}: its error is {error:.2g}, and the limit is {max_error:.2g}")
            return float("inf")
        return _time_graph_us(_capture_graph(run, initial_graph.pool()), duration_ms) / len(blocks)

    max_error = _MAX_ERROR_RATIO * measure_error()
    initial_graph = _capture_graph(run)
    for site in sites:
        if candidates := list_candidates(site):
            best = min((measure_us(site, tiling, 3), tiling) for tiling in candidates)[1]
            # Timed again beside the default, since the minimum of many timings is biased.
            timings = [measure_us(site, tiling, 8) for tiling in (None, best, best, None)]
            is_faster = timings[0] + timings[3] > _MIN_SPEEDUP * (timings[1] + timings[2])
            _set_tiling(site, best if is_faster else None)
    run()
    graphs = (initial_graph, _capture_graph(run, initial_graph.pool()))
    before_us, after_us = (_time_graph_us(graph, 10) / len(blocks) for graph in graphs)
    print(f"{workload}: {before_us:.1f} -> {after_us:.1f} µs a block", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=TABLE_PATH, help="the table to write; by default the engine's")
    parser.add_argument("--stacks", nargs="+", choices=list(STACKS), default=list(STACKS))
    parser.add_argument("--compile-only", action="store_true")
    parser.add_argument("--limit", type=float, default=580, help="seconds after which no more workloads are started")
    options = parser.parse_args()
    if not (options.compile_only or (torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9)):
        parser.error("expected a Hopper GPU or --compile-only, got neither")
    deadline = time.monotonic() + options.limit
    plans = {STACKS[name]: plan_sites(STACKS[name]) for name in options.stacks}
    _compile_all({workload: sites for plan in plans.values() for workload, sites in plan.items()})
    if options.compile_only:
        return
    with torch.device("cuda"), torch.cuda.stream(torch.cuda.Stream()):
        for stack, plan in plans.items():
            blocks, reference_blocks = stack.build_blocks(), stack.build_blocks(is_reference=True)
            for workload, sites in plan.items():
                if time.monotonic() < deadline:
                    _tune_workload(workload, sites, blocks, reference_blocks)
                    TILING_TABLE.save(options.out)
                    torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
