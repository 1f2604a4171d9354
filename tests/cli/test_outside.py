"""Installed as a user would, with no lock file, away from the checkout. These need `uv` on the path and an index."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.client.test_wheel import uv

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs(source, tmp_path):
    wanted = f"baton-vla @ git+{ROOT.as_uri()}"
    if source == "wheel":
        uv("build", "--wheel", ROOT, "--out-dir", tmp_path)
        (wanted,) = tmp_path.glob("*.whl")
    uv("venv", "--python", "3.12", "--no-project", tmp_path / "env", cwd=tmp_path)
    uv("pip", "install", "--compile-bytecode", "--python", tmp_path / "env/bin/python", wanted, cwd=tmp_path)
    command = [tmp_path / "env/bin/baton", "demo", "--episodes", "8", "--no-compile", "--json"]
    result = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert (result["episodes"], result["success_rate"] >= 0.75, result["call_reduction"] > 0.5) == (8, True, True)
    assert list(tmp_path.glob("env/lib/*/site-packages/baton_service/ui/index.html"))
