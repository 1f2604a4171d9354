"""`baton ulap train` on a v2.1 dataset of the demo policy's own decisions, in its conventions and in others."""

import io
import json
import re
from unittest.mock import Mock

import numpy as np
import pandas
import pytest
from PIL import Image
from typer import BadParameter
from typer.testing import CliRunner

from baton_cli.main import app
from baton_cli.ulap_options import parse_rescales
from baton_client.bundle import Bundle
from baton_client.recording import Recording
from baton_service.demo import PREDICTOR, RECORDING
from tests.ulap.v21_dataset import write_v21_dataset

DEMO = Recording.load(RECORDING)
ACTIONS = np.float32([tick.action for tick in DEMO.ticks])


@pytest.fixture
def build_bundle(monkeypatch):
    monkeypatch.setattr("baton_ulap.load_encoder", Mock())
    monkeypatch.setattr("baton_ulap.build_bundle", mock := Mock(return_value=Bundle.load(PREDICTOR)))
    return mock


def write_dataset(directory, scale=1, offset=0):
    episode = {
        "action": ACTIONS * scale + offset,
        "state": [tick.state for tick in DEMO.ticks],
        "images": {
            camera: [np.asarray(Image.open(io.BytesIO(tick.images[camera]))) for tick in DEMO.ticks]
            for camera in DEMO.ticks[0].images
        },
    }
    return write_v21_dataset(directory / "dataset", [episode] * 3, [DEMO.header.prompt, ""], fps=80)


def run_train(root, *options):
    arguments = ["ulap", "train", root, "--out", root.parent / "out.ulap", "--json", *options]
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "400"}, catch_exceptions=False)


def test_service_rejects_reversed_action_within_range(service, build_bundle, tmp_path):
    root = write_dataset(tmp_path, scale=[1, -1, 1, 1])
    result = run_train(root, "--policy", service.settings.url, "--data-dir", service.settings.data_dir)
    assert "action.1: expected the policy to output the recorded values, got -" in result.output
    assert result.exit_code
    build_bundle.assert_not_called()


def test_checkpoint_rejects_reversed_action_within_range(build_bundle, tmp_path):
    result = run_train(write_dataset(tmp_path, scale=[1, 1, 1, -1]), "--policy", "demo")
    assert "action.3: expected the policy to output the recorded values, got 1 * recorded -2" in result.output


def test_rescaled_actions_reach_training(build_bundle, tmp_path):
    root = write_dataset(tmp_path, scale=[1, 1, 1, -0.5], offset=[0, 0, 0, 0.5])
    result = run_train(root, "--policy", "demo", "--rescale", "action.gripper=-2,1")
    assert result.exit_code == 0, result.output
    assert build_bundle.call_args.args[0][0].actions == pytest.approx(ACTIONS, abs=1e-6)


def test_skipped_episode_is_listed(build_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("baton_ulap.units.check_agreement", Mock())
    root = write_dataset(tmp_path)
    path = root / "data/chunk-000/episode_000001.parquet"
    pandas.read_parquet(path).assign(task_index=1).to_parquet(path)
    result = run_train(root, "--policy", "demo")
    assert json.loads(result.stdout)["skipped_episodes"] == {"1": "expected one non-empty task, got ['']"}
    assert "Skipped episode 1: expected one non-empty task" in result.stderr


@pytest.mark.parametrize(
    ("rescales", "message"),
    [
        (["action.4=1,0"], "expected one of ['action.x'"),
        (["action.x=2"], "expected a nonzero scale and an offset for action.x, got '2'"),
        (["state.0=0,1"], "expected a nonzero scale"),
        (["state.0=1,nan"], "expected a nonzero scale"),
        (["action.x=2,0", "action.0=2,0"], "expected action.0 once"),
    ],
)
def test_invalid_rescale_is_rejected(rescales, message):
    with pytest.raises(BadParameter, match=re.escape(message)):
        parse_rescales(rescales, DEMO.header.policy, Mock())
