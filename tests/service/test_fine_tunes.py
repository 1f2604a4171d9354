"""What a fine-tune inherits from its base or its dataset: extra inputs, frame sizes and executed steps."""

import dataclasses
import json
import shutil

import pytest
import torch
from lerobot.configs import FeatureType, PolicyFeature
from numpy.testing import assert_allclose

from baton_service.bridges.lerobot_messages import Contract
from baton_service.bridges.settings import LeRobotBridgeSettings
from baton_service.demo import POLICY
from baton_service.errors import SetupError
from tests.checkpoints import FEATURES, edit_json, save_checkpoint, save_other
from tests.oracle import EXACT, Oracle, load, request
from tests.service.mock_hub import serve_hub

FRAME_SIZES = ((48, 80), (48, 80))


def add_input(key, kind=FeatureType.STATE, size=4):
    return {"input_features": {**FEATURES["input_features"], key: PolicyFeature(kind, (size,))}}


def get_lerobot_actions(checkpoint, observation):
    oracle = Oracle(checkpoint)
    if oracle.family == "smolvla":
        return oracle.actions(observation)
    torch.manual_seed(observation.seed)
    return oracle.infer(observation)


def get_bridge_capabilities(checkpoint, **settings):
    names = list("abcd")
    spec = load(checkpoint, control_hz=10, joint_names=names, state_names=names, **settings).policy.spec
    return Contract(spec, LeRobotBridgeSettings(semantics="v1")).capabilities


@pytest.mark.parametrize(("save", "kind"), [(save_checkpoint, "smolvla"), (save_other, "act")])
def test_unread_input_is_not_required(tmp_path, save, kind):
    checkpoint = save(tmp_path, kind, **add_input("observation.effort"))
    engine = load(checkpoint)
    observation = request(engine.policy.spec, 0, FRAME_SIZES)
    assert_allclose(engine.infer([observation])[0], get_lerobot_actions(checkpoint, observation), **EXACT)


def test_required_input_stops_the_load(tmp_path):
    checkpoint = save_other(tmp_path, "act", **add_input("observation.environment_state", FeatureType.ENV))
    with pytest.raises(SetupError, match=r"also reads 'observation\.environment_state'"):
        load(checkpoint)


def test_input_that_is_read_when_present_stops_the_load(tmp_path):
    key = "observation.domain"
    checkpoint = save_other(tmp_path, "xvla", domain_feature_key=key, **add_input(key, size=1))
    with pytest.raises(SetupError, match=r"also reads 'observation\.domain'.*actions depend on it"):
        load(checkpoint)


def test_policy_that_resizes_frames_gets_them_unchanged(tmp_path):
    checkpoint = save_other(tmp_path, "xvla")
    engine = load(checkpoint)
    spec = engine.policy.spec
    observation = request(spec, 0, ((480, 640), (90, 90)))
    assert (spec.fixed_aspect, spec.resize) == (False, {})
    assert_allclose(engine.infer([observation])[0], get_lerobot_actions(checkpoint, observation), **EXACT)
    unseeded = [request(spec, 0, sizes) for sizes in (FRAME_SIZES, ((480, 640), (90, 90)))]
    assert len(engine.infer([dataclasses.replace(each, seed=None) for each in unseeded])) == 2


@pytest.fixture
def fine_tune(tmp_path):
    """The demo policy as a fine-tune whose config.json lists 64×64, with a 480×640 dataset in `tmp_path`."""
    checkpoint = shutil.copytree(POLICY, tmp_path / "policy")
    training = {"policy": {"pretrained_path": "base"}, "dataset": {"repo_id": "local/arm", "root": str(tmp_path)}}
    (checkpoint / "train_config.json").write_text(json.dumps(training))
    video = {"dtype": "video", "shape": [480, 640, 3], "names": ["height", "width", "channels"]}
    features = {f"observation.images.{camera}": video for camera in ("scene", "wrist")}
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta/info.json").write_text(json.dumps({"features": features}))
    return checkpoint


def test_lerobot_bridge_advertises_the_training_datasets_frame_size(fine_tune):
    _, *cameras = get_bridge_capabilities(fine_tune)["features"]
    assert [camera["shape"] for camera in cameras] == [[480, 640, 3]] * 2


def test_frame_size_comes_from_a_dataset_on_the_hub(fine_tune, tmp_path):
    edit_json(fine_tune / "train_config.json", lambda training: training.update(dataset={"repo_id": "owner/arm"}))
    with serve_hub(tmp_path / "cache") as hub:
        hub.repositories["owner/arm"] = tmp_path
        assert load(fine_tune).policy.spec.cameras["scene"] == (480, 640)


def test_camera_size_overrides_the_dataset(fine_tune):
    assert load(fine_tune, camera_size=(72, 128)).policy.spec.cameras["scene"] == (72, 128)


def test_unavailable_dataset_is_reported(fine_tune, tmp_path):
    (tmp_path / "meta/info.json").unlink()
    spec = load(fine_tune).policy.spec
    assert spec.cameras["scene"] == (64, 64)
    assert "--camera-size" in spec.notes[0]


@pytest.mark.usefixtures("small_pi")
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("smolvla", {"prefix_length": 150, "pad_language_to": "max_length", "self_attn_every_n_layers": 3}),
        ("smolvla", {"attention_mode": "self_attn", "min_period": 0.1, "max_period": 2.0, "max_state_dim": 8}),
        ("pi05", {"rtc_training_max_delay": 3, "min_period": 0.1, "max_period": 2.0, "image_resolution": (28, 28)}),
    ],
)
def test_uncommon_config_fields_match_lerobot(tmp_path, family, changes):
    checkpoint = save_checkpoint(tmp_path, family, **changes)
    engine = load(checkpoint)
    observation = request(engine.policy.spec, 0, FRAME_SIZES)
    assert_allclose(engine.infer([observation])[0], Oracle(checkpoint).actions(observation), **EXACT)


def test_executed_steps_changes_neither_the_horizon_nor_the_fingerprint():
    default, shorter = load(POLICY).policy.spec, load(POLICY, executed_steps=3).policy.spec
    assert shorter == default.model_copy(update={"executed_steps": 3})


def test_executed_steps_sets_the_lerobot_bridges_reply_length():
    assert get_bridge_capabilities(POLICY, executed_steps=3)["execution_steps"] == 3


def test_executed_steps_beyond_the_horizon_stops_the_load():
    with pytest.raises(SetupError, match=r"executed_steps: expected at most .* 16, got 17"):
        load(POLICY, executed_steps=17)
