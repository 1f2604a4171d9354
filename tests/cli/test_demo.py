import json
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from PIL import Image

from baton_client.bundle import Bundle
from baton_service.policies.checkpoint import Checkpoint
from baton_service.settings import PolicySettings

BATON = Path(sys.executable).with_name("baton")


def baton(folder, *arguments):
    return json.loads(subprocess.check_output([BATON, *arguments, "--json"], cwd=folder))


def test_the_demo_fleet_succeeds_with_far_fewer_calls(tmp_path):
    result = baton(tmp_path, "demo", "--episodes", "32")
    alone, mixed = result["vla_only"], result["vla_ulap"]
    assert (result["episodes"], result["robots"], len(mixed["tasks"]), result["guidance"]) == (32, 8, 8, 0.5)
    assert alone["calls"] == alone["decisions"]
    assert result["call_reduction"] == 1 - mixed["calls"] / alone["calls"] > 0.65
    assert min(result["success_rate"], alone["success_rate"]) > 0.75
    with Image.open(tmp_path / "baton-demo.gif") as film:
        assert film.n_frames > 10


@pytest.mark.slow
def test_ulap_removes_most_calls_and_keeps_the_policys_success(tmp_path):
    result = baton(tmp_path, "demo", "--episodes", "400")
    assert result["vla_only"]["success_rate"] >= 0.85
    assert result["success_rate"] >= 0.95 * result["vla_only"]["success_rate"]
    assert result["call_reduction"] >= 0.7


def test_a_missing_renderer_is_named(tmp_path):
    no_driver = {**os.environ, "__EGL_VENDOR_LIBRARY_FILENAMES": str(tmp_path / "none.json")}
    result = subprocess.run([BATON, "demo"], cwd=tmp_path, env=no_driver, capture_output=True, text=True)
    assert result.returncode == 1
    assert "apt install libegl1" in result.stderr


def test_bench_derives_its_ratios_from_both_engines(tmp_path):
    result = baton(tmp_path, "bench", "demo", "--seconds", "0", "--max-batch", "2", "--no-compile")
    ours, theirs = result["baton"], result["lerobot"]
    assert (result["guidance"], [row["batch_size"] for row in ours]) == (0.5, [1, 2])
    assert result["latency_ratio"] == pytest.approx(theirs["latency_ms"] / ours[0]["latency_ms"])
    assert result["throughput_ratio"] == pytest.approx(
        max(row["chunks_per_s"] for row in ours) / theirs["chunks_per_s"]
    )


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_recipe_builds_a_policy_and_a_predictor_for_it(tmp_path):
    subprocess.check_call(
        [sys.executable, "-m", "baton_sim.recipe", tmp_path / "work", "--out", tmp_path, "--scale", "0.1"]
    )
    manifest = Bundle.load(tmp_path / "predictor.ulap").manifest
    assert manifest.policy_fingerprint == Checkpoint(PolicySettings(checkpoint=str(tmp_path / "policy"))).fingerprint()


@pytest.mark.slow
def test_a_kept_demo_goes_on_and_obeys_the_link_that_it_prints(tmp_path):
    command = [BATON, "demo", "--episodes", "2", "--robots", "1", "--no-compile", "--keep"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as demo:
        try:
            url, token = next(line for line in demo.stderr if line.startswith("Still")).split()[-1].split("/ui#token=")
            with httpx.Client(base_url=f"{url}/admin/v1/robots", headers={"Authorization": f"Bearer {token}"}) as admin:
                for paused in (False, True, False):
                    admin.patch("/sim-0/schedule", json={"paused": paused}).raise_for_status()
                    time.sleep(1)
                    before = admin.get("/sim-0").json()["calls"]
                    time.sleep(3)
                    assert (admin.get("/sim-0").json()["calls"] == before) == paused
        finally:
            demo.terminate()
        assert demo.wait(30) == 0
