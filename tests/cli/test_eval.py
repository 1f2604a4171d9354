"""`baton eval` against the real service."""

import json
import random
import signal
import subprocess

import numpy as np
import pytest
from typer.testing import CliRunner

from baton_cli.main import app
from baton_client import Robot
from baton_client.recording import Recording
from baton_service.demo import PREDICTOR
from baton_sim.capacity.replay import Kind
from baton_sim.evaluation.arm import Arm, Attempt
from baton_sim.evaluation.conditions import Condition
from baton_sim.evaluation.drivers import play
from baton_sim.evaluation.environments import Source
from tests.cli.test_serve import BATON
from tests.samples import PROMPT, eventually

TASK = "drawer-open-v3"


@pytest.fixture
def arguments(service, tmp_path):
    site = service.settings
    return ["eval", "--url", site.url, "--data-dir", str(site.data_dir), "--out", str(tmp_path), "--workers", "2"]


def evaluate(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_an_interrupted_study_goes_on_and_ends_in_a_report(arguments, admin, tmp_path):
    arguments += ["--task", TASK, "--episodes", "4", "--predictor", str(PREDICTOR), "--local-fractions", "0.5,1"]
    lines = tmp_path / "episodes.jsonl"
    with subprocess.Popen([BATON, *arguments]) as first:
        eventually(lambda: lines.exists() and lines.read_text(), 60)
        first.send_signal(signal.SIGTERM)
    before = lines.read_text()
    summary = evaluate(*arguments)
    assert before.count("\n") < lines.read_text().count("\n") == 6 * 4
    assert lines.read_text().startswith(before)

    points = {(point["method"], point["local_fraction"]): point for point in summary["points"]}
    assert points["fixed", 1]["calls"] == 1
    assert points["fixed", 1]["success"]["value"] == points["vla", 0]["success"]["value"] == 1
    for method in ("fixed", "risk", "longer"):
        assert 0.3 < points[method, 0.5]["against_vla"]["call_reduction"]["value"] < 0.6
    assert summary["recommendation"]["schedule"] == {"mode": "fixed", "local_fraction": 1}
    assert not summary["recommendation"]["is_certain"]
    assert "data:image/png" in (tmp_path / "report.html").read_text()
    assert not [robot for robot in admin.get("/robots").json()["robots"] if robot["id"].startswith("eval-")]
    assert "whose first_seed is" in CliRunner().invoke(app, [*arguments, "--seed", "1"]).output


def test_a_gymnasium_environment_is_recorded_for_training(arguments, tmp_path, capfd):
    env = ["--env", f"gym:tests.cli.printing_env:Baton/{TASK}", "--prompt", PROMPT, "--env-option", "image_size=32"]
    summary = evaluate(*arguments, *env, "--episodes", 1, "--max-steps", 12, "--record", tmp_path / "takes")
    (point,), (take,) = summary["points"], map(Recording.load, (tmp_path / "takes").iterdir())
    assert (point["ticks"], point["calls"], len(take.ticks), take.success) == (12, 2, 12, False)
    assert "simulator banner" not in capfd.readouterr().out  # it would corrupt --json


@pytest.fixture
def drawer():
    environment = Source.named("demo", TASK, {}, max_steps=40).open(TASK)
    yield environment
    environment.close()


def test_a_baseline_that_spares_nothing_moves_as_the_client_does(service, drawer):
    with Robot(service.settings.url, stepped=True, timeout_s=30) as robot:
        actions = []
        for method in ("vla", "longer", "extrapolate"):
            play(robot, Condition(method=method, guidance=0.5), attempt := Attempt(drawer, 3, 0))
            actions.append(attempt.actions)
    np.testing.assert_allclose(actions[1:], [actions[0]] * 2, atol=1e-3)


def test_under_delay_each_chunk_takes_over_three_ticks_after_its_observation(service, drawer, monkeypatch):
    with Robot(service.settings.url, stepped=True, timeout_s=30) as robot:
        attempt, chunks, infer = Attempt(drawer, 3, 0), {}, robot.infer
        monkeypatch.setattr(robot, "infer", lambda *a, **k: chunks.setdefault(len(attempt.actions), infer(*a, **k)))
        play(robot, Condition(guidance=0.5, delay=3, continuity=False), attempt)
    assert list(chunks) == [0, 9, 17, 25, 33]  # each is asked for in the tick of its observation, before this step
    expected = np.concatenate([chunks[0][:11], *(chunks[tick][3:11] for tick in (9, 17, 25, 33))])[:40]
    np.testing.assert_array_equal(attempt.actions, np.clip(expected, robot.limits.low, robot.limits.high).astype("f"))


def test_a_starved_arm_holds_still_and_keeps_its_grip(service, drawer):
    with Robot(service.settings.url, stepped=True, timeout_s=30) as robot:
        arm = Arm(Kind(predictor=False), robot, lambda: Attempt(drawer, 3, 0), random.Random(0), (0, 99))
        ask = arm.tick(arm.next_tick)
        arm.answer(ask, np.empty(0), ask.at)
        for _ in range(18):
            arm.tick(arm.next_tick)
    *_, last, held, _ = arm.attempt.actions
    assert (held.tolist(), arm.score.starved) == ([0, 0, 0, last[3]], 2)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (["--local-fractions", "0.5,80"], "local_fractions.1: Input should be less than or equal to 1, got '80'"),
        (["--methods", "fixed,ulap"], "methods.1: Input should be"),
        (["--guidance-layers", "1"], "expected no guidance_layers"),
        (["--record", "takes", "--delay", "3"], "expected no delay"),
    ],
)
def test_bad_options_are_named(arguments, options, error):
    result = CliRunner().invoke(app, [*arguments, *options], env={"COLUMNS": "200"})
    assert result.exit_code
    assert error in result.output
