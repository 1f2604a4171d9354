"""The loop from recording to roll-out, on the real service."""

import contextlib
import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner

from baton_cli.main import app
from baton_client import Recorder, Robot
from baton_client.bundle import Bundle
from baton_service.demo import PREDICTOR
from baton_sim.fleet import Rollout, run_episode
from baton_sim.world import World
from tests.samples import eventually

TASK = "button-press-v3"


@pytest.fixture
def baton(service, admin):
    def run(*arguments):
        environment = {"BATON_URL": service.settings.url, "BATON_DATA_DIR": str(service.settings.data_dir)}
        result = CliRunner().invoke(app, ["ulap", *map(str, arguments)], env=environment, catch_exceptions=False)
        return json.loads(result.stdout) if "--json" in arguments and not result.exit_code else result.output

    yield run
    while admin.post("/predictors/rollback").is_success:
        pass


def test_from_no_predictor_through_record_train_publish_and_swap_to_fewer_calls(service, enrol, baton, tmp_path):
    (canary_id, canary_key), (_, other_key) = enrol(local_fraction=0.6), enrol(local_fraction=0.6)
    with contextlib.ExitStack() as stack:
        world = stack.enter_context(contextlib.closing(World(TASK)))
        canary, other = (
            stack.enter_context(Robot(service.settings.url, key, stepped=True, timeout_s=60, recorder=recorder))
            for key, recorder in ((canary_key, None), (other_key, Recorder(tmp_path / "recordings")))
        )

        def episodes(robot, seeds):
            rollouts = [Rollout(TASK, seed) for seed in seeds]
            for rollout in rollouts:
                run_episode(world, robot, rollout)
            return (
                sum(r.calls for r in rollouts),
                sum(len(r.decisions) for r in rollouts),
                sum(r.success for r in rollouts),
            )

        def next_predictor(robot):
            with robot.episode(world.prompt):
                return robot.predictor and robot.predictor.hash

        episodes(other, range(8))
        baton("convert", tmp_path / "recordings", "--out", tmp_path / "data")
        bundle = tmp_path / "press.ulap"
        trained = baton(
            "train", tmp_path / "data", "--out", bundle, "--image-size", 128, "--epochs", 60, "--batch", 24, "--json"
        )
        assert trained["training"]["error"] < trained["training"]["error_of_repeating"]
        assert Path(trained["report"]).read_bytes() == Bundle.load(bundle).report

        assert "in shadow" in baton("publish", bundle, "--shadow")
        eventually(lambda: next_predictor(canary) or canary._updates.shadow)
        calls_before, decisions, successes_before = episodes(canary, range(100, 104))
        assert calls_before == decisions

        def listed():
            return next(p for p in baton("list", "--json")["predictors"] if p["hash"] == trained["hash"])

        eventually(lambda: listed()["shadowed_calls"] > decisions / 2)
        assert 0 < listed()["disagreement"] < 0.25

        baton("publish", trained["hash"][:8], "--robot", canary_id)
        eventually(lambda: next_predictor(canary) == trained["hash"])
        calls, _, successes = episodes(canary, range(100, 104))
        assert calls < 0.7 * calls_before
        assert successes >= successes_before - 1 > 1
        assert next_predictor(other) is None
        assert baton("list", "--json")["robots"][canary_id]["provider"] == "cpu"
        assert "press.ulap" in baton("list")

        assert f"to {canary_id}" in baton("rollback")
        eventually(lambda: next_predictor(canary) is None)


def test_what_cannot_be_published_is_refused_with_the_reason(service, admin, baton, tmp_path):
    whole, path = Bundle.load(PREDICTOR), tmp_path / "other.ulap"
    dataclasses.replace(whole, manifest=whole.manifest.model_copy(update={"policy_fingerprint": "other"})).save(path)
    assert "trained for the policy with fingerprint other" in baton("publish", path)
    assert "no robot named 'nobody'" in baton("publish", PREDICTOR, "--robot", "nobody")
    assert "not a whole predictor bundle" in baton("publish", tmp_path / "missing.ulap")
    assert "not a whole predictor bundle" in admin.post("/predictors", content=path.read_bytes()[:99_999]).text
    assert "no publication to roll back" in baton("rollback")
    digest = baton("publish", PREDICTOR, "--json")["hash"]
    assert "roll it back" in baton("remove", digest)
    url = f"{service.settings.url}/v1/predictors/{digest}"
    assert httpx.get(url, trust_env=False).content == PREDICTOR.read_bytes()
    assert httpx.get(url, headers={"Authorization": "Api-Key wrong"}, trust_env=False).status_code == 401
    assert httpx.post(f"{admin.base_url}predictors/rollback", trust_env=False).status_code == 401
    baton("rollback")
    baton("remove", digest)
    assert httpx.get(url, trust_env=False).status_code == 404


def test_the_gymnasium_example_succeeds(service):
    command = [sys.executable, Path(__file__).parents[2] / "examples/gymnasium_env.py", "--url", service.settings.url]
    assert "success True" in subprocess.check_output([*command, "--episodes", "2"], text=True)
