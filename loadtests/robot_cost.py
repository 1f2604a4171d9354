"""What the client costs a robot: a paper-size local decision beside eager torch, and `act` in a 50 Hz loop.

    python loadtests/robot_cost.py

It starts the demo service, and makes an untrained predictor of the paper's size. It prints one JSON line for each case.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from baton_client import PolicySpec, Predictor, Recorder, Robot, RobotStop
from baton_client.wire import Pixels

_PROMPT, _HZ, _STATE = "open the drawer", 50, np.array([0, 0.6, 0.2, 1], np.float32)
_PAPER_SIZE = "deit_tiny_patch16_224.fb_in1k"  # Theia-Tiny's architecture
_SIZES = ((64, 64), (480, 640), (720, 1280))


def _frames(size: tuple[int, int], count: int) -> list[dict[str, Pixels]]:
    """A gradient under a sensor's noise."""
    rng, ramp = np.random.default_rng(0), np.add.outer(np.linspace(0, 100, size[0]), np.linspace(0, 130, size[1]))
    noisy = [(ramp[..., None] + rng.integers(0, 8, (*size, 3), np.uint8)).astype(np.uint8) for _ in range(count + 1)]
    return [{"scene": noisy[index], "wrist": noisy[index + 1]} for index in range(count)]


def _median_ms(cases: dict[str, Callable[[], object]]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(40):
        for name, case in cases.items():
            started = time.perf_counter()
            case()
            times[name].append(time.perf_counter() - started)
    return {name: float(np.median(taken)) * 1000 for name, taken in times.items()}


def _decisions(policy: PolicySpec, path: Path) -> None:
    """Saves the bundle, and times it on one core."""
    import torch

    from baton_client.bundle import Bundle
    from baton_client.frames import stretch
    from baton_client.risk import RiskBank
    from baton_ulap import Sizes, Variant, load_encoder
    from baton_ulap.export import OnRobot, to_onnx
    from baton_ulap.model import Ulap

    encoder, variant = load_encoder(_PAPER_SIZE), Variant()
    manifest = variant.manifest(policy, [_PROMPT], dict.fromkeys(policy.cameras, encoder.image_size))
    module = OnRobot(encoder, Ulap(manifest, Sizes(), (49, 192), variant.anchors(policy)))
    bank = RiskBank(
        np.random.default_rng(0).normal(0, 1 / 16, (1024, 256)).astype(np.float32),
        np.linspace(0, 4, 500, dtype=np.float32),
    )
    exact, int8 = to_onnx(module, manifest, int8=True)
    Bundle(manifest, exact, [bank]).save(path)
    fp32 = Predictor(path, "cpu")
    Bundle(manifest, exact, [bank], int8).save(path)
    quantised, history = Predictor(path, "cpu"), np.zeros((manifest.steps, manifest.action_dim), np.float32)
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    def compare(images: dict[str, Pixels]) -> dict[str, float]:
        @torch.inference_mode()
        def eager() -> float:
            views = np.stack([stretch(frame, encoder.image_size) for frame in images.values()])
            inputs = (torch.from_numpy(part[None]) for part in (views, _STATE, history, np.array(0)))
            return bank.risk(module(*inputs)[1][0].numpy())

        arguments = ({"images": images, "state": _STATE}, history, _PROMPT)
        return _median_ms(
            {
                "torch_ms": eager,
                "fp32_ms": lambda: fp32.predict(*arguments),
                "int8_ms": lambda: quantised.predict(*arguments),
            }
        )

    for size in ((224, 224), *_SIZES[1:]):
        ms = compare(_frames(size, 1)[0])
        print(
            json.dumps({"case": "decision", "frames": size, **ms, "ratio": ms["torch_ms"] / ms["int8_ms"]}), flush=True
        )


def _drive(url: str, key: str, path: Path, size: tuple[int, int], record: bool, seconds: float) -> dict[str, Any]:
    frames, taken = _frames(size, 3), []
    recorder = Recorder(path.parent / "recordings") if record else None
    with Robot(url, key, predictor=path, control_hz=_HZ, recorder=recorder) as robot, robot.episode(_PROMPT) as episode:
        due = time.monotonic()
        for tick in range(round(seconds * _HZ)):
            observation, started = {"images": frames[tick % len(frames)], "state": _STATE}, time.perf_counter()
            with contextlib.suppress(RobotStop):
                if episode.ticks or robot.ready(observation):
                    robot.act(observation)
            taken.append((time.perf_counter() - started) * 1000)
            due = max(due + 1 / _HZ, time.monotonic())
            time.sleep(max(0, due - time.monotonic()))
    status = dict(
        line.split(":") for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("Vm")
    )
    return {
        **{f"p{rank}_ms": float(np.percentile(taken, rank)) for rank in (50, 99, 100)},
        "calls": episode.calls,
        "decisions": len(episode.decisions),
        "starved_ticks": episode.starved_ticks,
        "recorded": bool(episode.recording),
        "peak_mb": int(status["VmHWM"].split()[0]) * 1024 / 1e6,
    }


def _alone[Result](work: Callable[..., Result], *arguments: object) -> Result:
    """In a process of its own, which holds only what the work imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main() -> None:
    from baton_service.demo import policy_settings
    from baton_sim.demo import scratch_service

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=20, help="of each loop")
    seconds = parser.parse_args().seconds
    with (
        scratch_service(policy_settings("demo")) as service,
        service.admin() as admin,
        tempfile.TemporaryDirectory() as folder,
    ):
        _alone(_decisions, service.policy(), path := Path(folder) / "paper.ulap")
        key = admin.post("/robots", json={"id": "arm", "schedule": {"local_fraction": 0.75}}).json()["key"]
        for size, record in [*((size, False) for size in _SIZES), (_SIZES[1], True)]:
            figures = _alone(_drive, service.settings.url, key, path, size, record, seconds)
            print(json.dumps({"case": "act", "frames": size, **figures}), flush=True)


if __name__ == "__main__":
    main()
