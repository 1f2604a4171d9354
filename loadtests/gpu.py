"""Everything that needs a GPU: robots per GPU under `baton serve`, the GPU tests, and the engine beside LeRobot.

    python loadtests/gpu.py --out results

It needs no hub, and about 60 GB of GPU memory: name fewer `--cases` or `--models` for less. Guidance is always on.
Without a GPU it runs the demo policy on the CPU.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

import gpu_engine
from baton_service.policies.untrained import PROMPTS
from closed_loop import measure_closed_loop
from gpu_fleet import ServeProcess, start_service

_STAGES = ["fleet", "tests", "engine"]
_GUIDANCE = 0.5  # every nonzero value costs the same, and a family's default may be 0
_TEST_SELECTIONS = [
    *([f"tests/service/test_{name}.py"] for name in ("kernels", "engine", "untuned", "vllm")),
    ["tests/ulap/test_predictor.py"],
    *(["tests/service/test_families.py", "-k", family] for family in ("smolvla", "pi0", "groot")),
]


def _run_gpu_tests(log_path: Path) -> bool:
    """Run each of `_TEST_SELECTIONS` in its own process, and return whether all passed."""
    pytest = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
    with log_path.open("w") as log:
        processes = [
            subprocess.Popen([*pytest, *selection], stdout=log, stderr=log, cwd=Path(__file__).parents[1])
            for selection in _TEST_SELECTIONS
        ]
        exit_codes = [process.wait() for process in processes]
    return not any(exit_codes)


def _measure_service(case: str, service: ServeProcess, options: argparse.Namespace) -> None:
    result: dict[str, Any] = {"closed_loops": [], "capacity": {}}
    for robot_count in options.robot_counts:
        loop = measure_closed_loop(service.socket_url, service.get_policy(), PROMPTS[0], robot_count, options.seconds)
        result["closed_loops"].append(loop)
        print(f"{case}, {robot_count} in closed loop: {loop['latency_ms']:.1f} ms, {loop['chunks_per_s']:.0f} chunks/s")
    for local_fraction in options.local_fractions:
        result["capacity"][local_fraction] = capacity = service.measure_capacity(local_fraction, options.trial_seconds)
        print(f"{case}, local fraction {local_fraction}: {capacity['robots']} robots", flush=True)
        file_name = f"fleet-{Path(case).name.rpartition(':')[2].replace(',', '-')}.json"
        (options.out / file_name).write_text(json.dumps(result, indent=1))


def _parse_options() -> argparse.Namespace:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a directory for the results and the tests' log")
    parser.add_argument("--stages", nargs="+", choices=_STAGES, default=_STAGES)
    parser.add_argument("--seconds", type=float, default=3, help="of each closed loop; the engine stage takes 3 times")

    fleet = parser.add_argument_group("fleet")
    cases = ["random:pi05,bf16", "random:pi05,fp8", "random:groot,bf16"] if has_gpu else ["demo,fp32"]
    fleet.add_argument("--cases", nargs="+", default=cases, metavar="MODEL,PRECISION")
    fleet.add_argument("--robot-counts", nargs="*", type=int, default=[1, 96], help="of the closed loops")
    fleet.add_argument("--local-fractions", nargs="+", type=float, default=[0, 0.9])
    fleet.add_argument("--trial-seconds", type=float, default=15, help="of each trial of `baton capacity`")

    engine = parser.add_argument_group("engine")
    models = ["random:pi05", "random:groot", "random:smolvla"] if has_gpu else ["demo"]
    engine.add_argument("--models", nargs="+", default=models)
    engine.add_argument("--precisions", nargs="+", default=["fp8", "bf16"] if has_gpu else ["fp32"])
    engine.add_argument("--tokens", type=int, default=50, help="the length of the prompts")
    engine.add_argument("--compiled-peer", action=argparse.BooleanOptionalAction, default=True)
    engine.add_argument("--limit", type=float, default=580, help="seconds after which this stage is ended")
    return parser.parse_args()


def main() -> None:
    options, start_time = _parse_options(), time.monotonic()
    options.out.mkdir(parents=True, exist_ok=True)
    has_passed = True
    with contextlib.ExitStack() as stack:
        services = {}
        for case in options.cases if "fleet" in options.stages else []:
            model, precision = case.split(",")
            service = start_service(model, f"--precision={precision}", f"--guidance={_GUIDANCE}")
            services[case] = stack.enter_context(service)
        if "tests" in options.stages:  # while the services load
            has_passed &= _run_gpu_tests(options.out / "tests.log")
        for running in services.values():  # one that is still loading would slow the one that is measured
            running.wait_until_ready()
        for case, running in services.items():
            _measure_service(case, running, options)
    if "engine" in options.stages:
        has_passed &= gpu_engine.measure_engines(options)
    print(f"{'All passed' if has_passed else 'Something failed'} in {time.monotonic() - start_time:.0f} s.")
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
