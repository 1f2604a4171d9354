"""The tuner's candidates compile for Hopper. This runs in a subprocess, because other tests interpret the kernels."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
from gpu_kernels import compile_candidates, plan_sites
from kernel_workloads import STACKS, list_candidates

for name in ("pi-backbone-fp8", "pi-expert"):
    workload, sites = next(iter(plan_sites(STACKS[name]).items()))
    compile_candidates([(workload, site, tiling) for site in sites for tiling in list_candidates(site)[-1:]])
"""


@pytest.mark.slow
def test_candidates_compile_for_hopper(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(tmp_path)
    subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[2] / "loadtests", env=environment, check=True
    )
    assert {"_attend", "_gated", "_multiply"} <= {path.stem for path in tmp_path.glob("*/*.cubin")}
