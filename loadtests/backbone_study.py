"""GR00T with its own backbone, and with vLLM's: `python loadtests/backbone_study.py CHECKPOINT URL`.

The two take turns in one run. Each call has new frames, so that no cache of vLLM's can help.
"""

import itertools
import json
import statistics
import time

import numpy as np
import torch
import typer

from baton_service.engine.engine import Engine
from baton_service.engine.request import Request
from baton_service.settings import PolicySettings


def main(checkpoint: str, url: str, precision: str = "auto", batch_sizes: str = "1,8", rounds: int = 9) -> None:
    sizes, rng = [int(size) for size in batch_sizes.split(",")], np.random.default_rng(0)
    fields = {"checkpoint": checkpoint, "precision": precision, "max_batch": max(sizes)}
    own = PolicySettings.model_validate(fields | {"compile": torch.cuda.is_available()})
    engines = {"vllm": Engine(own.model_copy(update={"backbone": url})), "own": Engine(own)}
    spec = engines["own"].policy.spec
    for size in sizes:
        seconds: dict[str, list[float]] = {name: [] for name in engines}
        chunks = {}
        for number, name in itertools.product(range(1 + rounds), engines):
            if name == "vllm":
                frames = [[rng.integers(0, 256, (*s, 3), np.uint8) for s in spec.cameras.values()] for _ in range(size)]
                state = np.zeros(spec.state_dim, np.float32)
                requests = [Request(images, state, "open the drawer", spec.guidance, number) for images in frames]
            started = time.perf_counter()
            chunks[name] = engines[name].infer(requests)
            seconds[name].append(time.perf_counter() - started)
        ms = {f"{name}_ms": round(1000 * statistics.median(taken[1:]), 1) for name, taken in seconds.items()}
        error = float(np.abs(chunks["vllm"] - chunks["own"]).max())
        print(json.dumps({"batch": size, **ms, "vllm_to_own": round(ms["vllm_ms"] / ms["own_ms"], 2), "error": error}))


if __name__ == "__main__":
    typer.run(main)
