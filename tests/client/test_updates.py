"""Published predictors on the robot."""

import dataclasses
import hashlib

import numpy as np
import pytest

from baton_client import Predictor, PredictorError, Robot, predictor
from baton_client.bundle import Bundle
from baton_service.demo import PREDICTOR
from tests.client.mock import PREDICTING
from tests.samples import PROMPT, eventually, observation

BUNDLE = Bundle.load(PREDICTOR)


def variant(**changes):
    return dataclasses.replace(BUNDLE, manifest=BUNDLE.manifest.model_copy(update=changes)).to_bytes()


def offer(server, data, served=None):
    digest = hashlib.sha256(data).hexdigest()
    server.bundles[digest] = data if served is None else served
    return digest


def cached(digest):
    return predictor.cache_folder() / "predictors" / f"{digest}.ulap"


def next_predictor(robot):
    with robot.episode(PROMPT):
        return robot.predictor and robot.predictor.hash


def problems(server):
    return " ".join(report.get("predictors", {}).get("problem", "") for report in server.reports)


def test_a_robot_swaps_between_episodes_caches_and_returns_to_its_own(server):
    digest = offer(server, variant(training={"n": 1}))
    with Robot(server.url, stepped=True, predictor=PREDICTING) as robot:
        with robot.episode(PROMPT):
            server.assign(robot, acting=digest)
            eventually(cached(digest).exists)
            robot.act(observation())
            assert robot.predictor is PREDICTING
        assert next_predictor(robot) == digest
        with Robot(server.url) as another:
            assert (another.predictor.hash, another.predictor.provider, server.downloads) == (digest, "cpu", 1)
        server.assign(robot)
        assert next_predictor(robot) == PREDICTING.hash


@pytest.mark.parametrize(
    ("data", "served", "problem"),
    [
        (variant(training={"n": 2}), slice(100_000), "the download is damaged"),
        (variant(training={"n": 3})[:100_000], slice(None), "not a whole predictor bundle"),
        (variant(policy_fingerprint="other"), slice(None), "trained for the policy with fingerprint other"),
        (variant(horizon=9), slice(None), "does not run here"),
        (variant(cameras={"scene": (64, 64), "top": (64, 64)}), slice(None), "cameras: the predictor has"),
    ],
    ids=["cut short on the way", "cut short before", "other policy", "other model", "other cameras"],
)
def test_a_truncated_or_mismatched_bundle_is_refused_and_the_old_one_kept(server, data, served, problem):
    server.assignment = {"acting": (old := offer(server, variant(training={"n": 4})))}
    with Robot(server.url, stepped=True) as robot:
        server.assign(robot, acting=offer(server, data, data[served]))
        eventually(lambda: next_predictor(robot) != old or problem in problems(server))
        assert next_predictor(robot) == old


def test_a_cached_bundle_that_has_rotted_is_fetched_again(server):
    server.assignment = {"acting": (digest := offer(server, variant(training={"n": 5})))}
    Robot(server.url).close()
    cached(digest).write_bytes(variant(training={"n": 6}))
    with Robot(server.url) as robot:
        assert robot.predictor is None
        eventually(lambda: next_predictor(robot) == digest)


def test_a_shadow_never_acts_and_reports_how_far_it_is_from_each_call(server):
    server.assignment, server.schedule["local_fraction"] = {"shadow": offer(server, PREDICTOR.read_bytes())}, 0.9
    server.policy |= {"action_low": [-2] * 4, "action_high": [2] * 4}
    with Robot(server.url, stepped=True) as robot, robot.episode(PROMPT):
        actions = np.array([robot.act(observation()) for _ in range(16)])
    assert (actions == 0.5).all()
    eventually(lambda: any("shadowing" in report for report in server.reports))
    (shadowing,) = [report["shadowing"] for report in server.reports if "shadowing" in report]
    own = PREDICTING.predict(observation(), actions[:8], PROMPT).actions
    assert shadowing == {
        "hash": PREDICTING.hash,
        "disagreements": [pytest.approx(np.sqrt(np.mean((own - 0.5) ** 2)) / 4)],
    }


def test_a_provider_that_is_not_there_is_an_error_and_not_a_slow_robot():
    with pytest.raises(PredictorError, match=r"provider: expected one of \['cpu'\].* got 'tensorrt'"):
        Predictor(PREDICTOR, "tensorrt")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_the_provider_reported_is_the_one_that_started(monkeypatch):
    names = ["TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: names)  # as in a GPU build without its drivers
    assert Predictor(PREDICTOR).provider == "cpu"
    with pytest.raises(PredictorError, match="could not start 'cuda'"):
        Predictor(PREDICTOR, "cuda")
