"""The client's own wheel, in clean environments. These need `uv` on the path, each Python, and a package index."""

import subprocess
from pathlib import Path

import pytest

from baton_service.demo import PREDICTOR
from tests.samples import PROMPT

pytestmark = pytest.mark.slow


def uv(*arguments, **options):
    return subprocess.check_output(["uv", "--no-config", *map(str, arguments)], text=True, **options)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    uv(
        "build",
        "--wheel",
        Path(__file__).parents[2] / "clients",
        "--out-dir",
        folder := tmp_path_factory.mktemp("wheel"),
    )
    return next(folder.glob("*-py3-none-any.whl"))


@pytest.mark.parametrize(("python", "numpy"), [("3.10", "1.26"), ("3.12", "2")])
def test_it_drives_a_robot_in_real_time_and_resolves_to_wheels_on_a_jetson(
    wheel, service, enrol, tmp_path, python, numpy
):
    wanted, program = [f"{wheel}[cpu]", f"numpy=={numpy}.*"], tmp_path / "bin/python"
    jetson = ["--python-version", python, "--python-platform", "aarch64-manylinux_2_35", "--only-binary", ":all:"]
    assert "onnxruntime==" in uv("pip", "compile", "-", *jetson, input="\n".join(wanted), cwd=tmp_path)
    uv("venv", "--python", python, "--no-project", tmp_path, cwd=tmp_path)
    uv("pip", "install", "--compile-bytecode", "--python", program, *wanted)
    script = f"""
import logging, time, numpy as np
from baton_client import Recorder, Robot
options = dict(predictor={str(PREDICTOR)!r}, recorder=Recorder("recorded"), control_hz=20, timeout_s=30)
with Robot({service.settings.url!r}, {enrol(local_fraction=0.5)[1]!r}, **options) as robot:
    with robot.episode({PROMPT!r}) as episode:
        for _ in range(30):
            image = np.random.randint(0, 255, (480, 640, 3), np.uint8)
            robot.act({{"images": {{"scene": image, "wrist": image}}, "state": [0, 0.6, 0.2, 1]}})
            time.sleep(0.05)
print([decision.source for decision in episode.decisions[:3]], episode.recording.exists(), logging.root.handlers)
"""
    said = subprocess.check_output([program, "-I", "-c", script], text=True, cwd=tmp_path)
    assert said == "['remote', 'local', 'remote'] True []\n"
