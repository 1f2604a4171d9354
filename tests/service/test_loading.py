import shutil
import subprocess
import sys

import pytest
import torch

from baton_service.demo import POLICY, PREDICTOR
from baton_service.errors import SetupError
from baton_service.policies.loading import load_policy
from baton_service.settings import PolicySettings
from tests.checkpoints import edit_json, edit_tensors

WEIGHT = "model.action_out_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(POLICY, tmp_path / "policy")


def load(folder, **settings):
    return load_policy(PolicySettings(checkpoint=str(folder), device="cpu", **settings))


def test_the_spec_holds_what_the_checkpoint_records_and_guesses_nothing(folder):
    spec = load(folder).spec
    assert spec.cameras == {"scene": (64, 64), "wrist": (64, 64)}
    assert (spec.state_dim, spec.action_dim, spec.horizon, spec.executed_steps) == (4, 4, 16, 8)
    assert (spec.action_low[0], spec.action_high[0]) == (-1, 1)
    assert (spec.control_hz, spec.joint_names, spec.action_type) == (None, None, None)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda weights: {name: w for name, w in weights.items() if name != WEIGHT}, f"1 missing .first: {WEIGHT}"),
        (lambda weights: {**weights, "lora_A": torch.zeros(1)}, "1 unexpected .first: lora_A"),
        (lambda weights: {**weights, WEIGHT: torch.zeros(3, 3)}, "1 wrongly shaped"),
        (lambda weights: {**weights, WEIGHT: weights[WEIGHT] * torch.nan}, "1 non-finite"),
    ],
)
def test_unfit_weights_stop_the_load(folder, change, fault):
    edit_tensors(folder, "model.safetensors", change)
    with pytest.raises(SetupError, match=f"{fault}.*save_pretrained"):
        load(folder)


@pytest.mark.parametrize(
    ("pattern", "key"), [("*pre*.safetensors", "observation.state"), ("*post*.safetensors", "action")]
)
def test_statistics_under_another_key_stop_the_load(folder, pattern, key):
    edit_tensors(folder, pattern, lambda stats: {f"so100.buffer.{name}": value for name, value in stats.items()})
    with pytest.raises(SetupError, match=f"no mean for '{key}'.*so100.buffer.*dataset_stats"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("model.safetensors", "copy the whole checkpoint again"),
        ("policy_preprocessor.json", "migrate_policy_normalization"),
        ("config.json", "pretrained_model"),
    ],
)
def test_a_missing_file_stops_the_load(folder, name, advice):
    (folder / name).unlink()
    with pytest.raises(SetupError, match=advice):
        load(folder)


def test_an_action_size_that_contradicts_the_statistics_stops_the_load(folder):
    edit_json(folder / "config.json", lambda config: config["output_features"]["action"].update(shape=[3]))
    with pytest.raises(SetupError, match="3 values but its statistics have 4"):
        load(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cameras": {"front": "side"}}, r"cameras: expected to rename each of \['scene', 'wrist'\]"),
        ({"cameras": {"wrist": "scene"}}, "cameras: expected a different name for each"),
        ({"optional_cameras": ["scene", "wrist"]}, "optional_cameras: expected some but not all"),
        ({"optional_cameras": ["side"]}, r"optional_cameras: .*got \['side'\]"),
        ({"guidance_layers": [1]}, r"guidance_layers: .*\[0, 2\], got \[1\]"),
        ({"statistics": "so100"}, "statistics: expected none"),
        ({"embodiment": "libero_sim"}, "embodiment: expected none"),
        ({"precision": "fp8"}, "precision: fp8 needs"),
    ],
)
def test_a_setting_that_does_not_fit_the_checkpoint_is_named(settings, message):
    with pytest.raises(SetupError, match=message):
        load(POLICY, **settings)


def test_processors_that_do_not_unnormalise_stop_the_load(folder):
    edit_json(folder / "policy_postprocessor.json", lambda pipeline: pipeline["steps"].pop(0))
    with pytest.raises(SetupError, match="no UnnormalizerProcessorStep"):
        load(folder)


def test_cameras_keep_the_names_that_the_training_robot_gave_them(folder):
    renames = {"observation.images.front": "observation.images.scene"}
    edit_json(folder / "policy_preprocessor.json", lambda p: p["steps"][0]["config"].update(rename_map=renames))
    assert list(load(folder).spec.cameras) == ["front", "wrist"]
    assert list(load(folder, cameras={"wrist": "front", "front": "wrist"}).spec.cameras) == ["wrist", "front"]


def test_the_fingerprint_follows_the_contents_and_not_the_place(folder):
    original = load(POLICY).spec.fingerprint
    assert load(folder).spec.fingerprint == original
    edit_tensors(folder, "*post*.safetensors", lambda stats: {name: value + 1 for name, value in stats.items()})
    assert load(folder).spec.fingerprint != original


@pytest.mark.slow
def test_lerobot_itself_loads_the_demo_policy_with_no_hub(monkeypatch):
    program = """
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy
policy = SmolVLAPolicy.from_pretrained(".", strict=True)
make_pre_post_processors(policy.config, ".")
"""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert subprocess.run([sys.executable, "-c", program], cwd=POLICY).returncode == 0


def test_the_demo_models_stay_under_20_mb():
    assert sum(path.stat().st_size for path in [PREDICTOR, *POLICY.rglob("*")]) < 20e6
