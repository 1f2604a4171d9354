"""Checkpoints as people really have them."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lerobot.processor import NormalizerProcessorStep
from numpy.testing import assert_allclose

from baton_service.errors import SetupError
from tests.checkpoints import edit_json, edit_tensors, save_checkpoint, save_nvidia_folder
from tests.oracle import EXACT, Oracle, ahead, load, request

pytestmark = pytest.mark.usefixtures("small_pi")
WIDE = ((48, 80), (48, 80))


@pytest.mark.parametrize("family", ["pi0", "pi05"])
def test_relative_actions_follow_each_requests_own_state(tmp_path, family):
    names = ["a", "b", "c", "d", "gripper"]
    checkpoint = save_checkpoint(tmp_path, family, use_relative_actions=True, action_feature_names=names)
    engine, oracle = load(checkpoint), Oracle(checkpoint)
    batch = [request(engine.policy.spec, number) for number in range(3)]
    batch[1] = dataclasses.replace(batch[1], state=batch[1].state + 5, **ahead(engine, 4, 0))
    chunks = engine.infer(batch)
    assert_allclose(chunks, [oracle.actions(asked) for asked in batch], **EXACT)
    held, spec = engine.policy.processing.step(NormalizerProcessorStep).stats, engine.policy.spec
    joints = np.append(held["observation.state"]["max"][:4], 0)  # the gripper is absolute
    assert_allclose(spec.action_high, joints + held["action"]["max"], rtol=1e-6)


@pytest.mark.parametrize("family", ["smolvla", "pi05"])
def test_a_camera_that_is_left_out_is_masked_as_in_lerobot(tmp_path, family):
    checkpoint = save_checkpoint(tmp_path, family, empty_cameras=1)
    engine, oracle = load(checkpoint, optional_cameras=["wrist"]), Oracle(checkpoint)
    assert list(engine.policy.spec.cameras) == ["wrist", "top"]
    batch = [request(engine.policy.spec, n, sizes) for n, sizes in enumerate([(None, (48, 80)), WIDE, (None, (9, 9))])]
    assert_allclose(engine.infer(batch), [oracle.actions(asked) for asked in batch], **EXACT)


def test_a_fine_tune_that_kept_its_bases_features_is_served_as_it_was_trained(tmp_path):
    """Like smolvla_metaworld: too many state values and cameras in its config, and a renamed camera."""
    checkpoint = save_checkpoint(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config["input_features"]["observation.state"].update(shape=[9]))
    renames = {"observation.image": "observation.images.top"}
    edit_json(tmp_path / "policy_preprocessor.json", lambda p: p["steps"][0]["config"].update(rename_map=renames))
    edit_tensors(tmp_path, "*pre*.safetensors", lambda held: {**held, "observation.image.mean": torch.zeros(3, 1, 1)})
    engine = load(checkpoint)
    spec = engine.policy.spec
    assert (spec.state_dim, list(spec.cameras), spec.optional_cameras) == (6, ["wrist", "image"], ["wrist"])
    assert len(spec.notes) == 2
    asked = request(spec, 0, (None, (48, 80)))
    assert_allclose(engine.infer([asked])[0], Oracle(checkpoint).actions(asked), **EXACT)


def test_one_of_several_statistics_groups_must_be_chosen(tmp_path):
    checkpoint = save_checkpoint(tmp_path)
    asked = request(load(checkpoint).policy.spec, 0)
    expected = Oracle(checkpoint).actions(asked)

    def two_groups(held):
        return {f"{group}.buffer.{key}": held[key] * by for group, by in (("so100", 1), ("koch", 2)) for key in held}

    for pattern in ("*pre*.safetensors", "*post*.safetensors"):
        edit_tensors(tmp_path, pattern, two_groups)
    with pytest.raises(SetupError, match=r"--statistics, one of \['koch', 'so100'\]"):
        load(checkpoint)
    right, other = (load(checkpoint, statistics=group) for group in ("so100", "koch"))
    assert_allclose(right.infer([asked])[0], expected, **EXACT)
    assert np.abs(other.infer([asked])[0] - expected).max() > 0.1
    assert right.policy.spec.fingerprint != other.policy.spec.fingerprint


def test_pi05_with_a_missing_weight_is_refused_though_lerobot_loads_it(tmp_path):
    from lerobot.policies.pi05.modeling_pi05 import PI05Policy

    checkpoint = save_checkpoint(tmp_path, "pi05")
    edit_tensors(tmp_path, "model.safetensors", lambda held: {n: w for n, w in held.items() if "time_mlp_in" not in n})
    PI05Policy.from_pretrained(checkpoint, strict=True)
    for loader in (load, Oracle):  # our own pass, and LeRobot's code as we load it
        with pytest.raises(SetupError, match=r"2 missing.*time_mlp_in"):
            loader(checkpoint)


def test_weights_with_openpis_names_load(tmp_path):
    checkpoint = save_checkpoint(tmp_path, "pi05")
    engine = load(checkpoint)
    asked = request(engine.policy.spec, 0)
    expected = engine.infer([asked])

    def as_openpi(held):
        kept = {name: weight for name, weight in held.items() if "paligemma.lm_head" not in name}
        changes = [("model.language_model.embed_tokens", "lm_head"), ("time_mlp", "action_time_mlp")]
        for old, new in [*changes, ("vision_tower.", "vision_tower.vision_model.")]:
            kept = {name.replace(old, new): weight for name, weight in kept.items()}
        return {name.removeprefix("model."): weight for name, weight in kept.items()}

    other = shutil.copytree(tmp_path, tmp_path / "openpi")
    edit_tensors(other, "model.safetensors", as_openpi)
    assert np.array_equal(load(other).infer([asked]), expected)


def test_a_pi05_prompt_is_counted_with_the_longest_state(tmp_path):
    policy = load(save_checkpoint(tmp_path, "pi05")).policy
    states = list(np.random.default_rng(0).uniform(-2, 2, (200, 6)).astype(np.float32))
    _, texts, _ = policy.processing.model_inputs(states, ["open the drawer"] * len(states))
    assert min(map(len, texts)) < max(map(len, texts)) == policy.count_tokens("open the drawer")


def test_smolvla_ignores_its_backbones_rope_base_as_lerobot_does(tmp_path):
    checkpoint = save_checkpoint(tmp_path)
    edit_json(tmp_path / "backbone/config.json", lambda c: c["text_config"]["rope_parameters"].update(rope_theta=50))
    engine = load(checkpoint)
    asked = request(engine.policy.spec, 0)
    assert_allclose(engine.infer([asked])[0], Oracle(checkpoint).actions(asked), **EXACT)


def test_activations_beyond_fp16s_range_stay_finite_in_bf16(tmp_path):
    checkpoint = save_checkpoint(tmp_path)
    edit_tensors(
        tmp_path, "model.safetensors", lambda held: {n: w * (1e5 if "connector" in n else 1) for n, w in held.items()}
    )
    engine = load(checkpoint, precision="bf16")
    asked = request(engine.policy.spec, 0)
    assert np.abs(engine.infer([asked])[0] - Oracle(checkpoint).actions(asked)).mean() < 0.05


@pytest.mark.parametrize(
    ("embodiment", "processor", "settings"),
    [
        ("libero_sim", {}, {}),
        ("new_embodiment", {"use_albumentations": True, "letter_box_transform": True}, {}),
        ("new_embodiment", {"use_albumentations": True}, {"camera_size": (90, 160)}),
    ],
)
def test_nvidias_groot_folders_match_lerobot(tmp_path, embodiment, processor, settings):
    folder = save_nvidia_folder(tmp_path, **processor)
    engine, oracle = (loader(folder, embodiment=embodiment, **settings) for loader in (load, Oracle))
    spec = engine.policy.spec
    assert (list(spec.cameras), spec.state_dim, spec.horizon) == (["wrist", "top"], 7, 10)
    assert (spec.executed_steps, spec.fixed_aspect) == (8 if embodiment == "libero_sim" else 10, bool(settings))
    batch = [request(spec, number, ((180, 320),) * 2, guidance=2) for number in range(3)]
    if embodiment == "new_embodiment":
        batch[2] = dataclasses.replace(batch[2], **ahead(engine, 5, 0))
    assert_allclose(engine.infer(batch), [oracle.actions(asked, (3, 5)) for asked in batch], **EXACT)


def test_a_libero_gripper_is_continued_in_the_robots_own_sign(tmp_path):
    engine = load(save_nvidia_folder(tmp_path), embodiment="libero_sim")
    for gripper in (-1, 1):
        planned = np.full((10, 7), gripper, np.float32)
        asked = request(engine.policy.spec, 0, ahead=planned, committed=0)
        assert engine.infer([asked])[0, 0, -1] == gripper


def test_lerobot_fine_tune_of_history_base_gets_repeated_frame_as_in_training(tmp_path):
    checkpoint = save_checkpoint(tmp_path, "groot")

    def set_video_horizon(pipeline):
        next(step["config"] for step in pipeline["steps"] if "video_horizon" in step["config"])["video_horizon"] = 2

    edit_json(tmp_path / "policy_preprocessor.json", set_video_horizon)
    engine = load(checkpoint)
    assert (engine.policy.spec.frame_offsets, engine.policy.processing.frame_repeats) == ([0], 2)
    sent = request(engine.policy.spec, 0)
    assert_allclose(engine.infer([sent])[0], Oracle(checkpoint).actions(sent), **EXACT)


def test_what_an_nvidia_folder_leaves_open_must_be_declared(tmp_path):
    folder = save_nvidia_folder(tmp_path, use_albumentations=True)
    for embodiment in (None, "gr1"):
        with pytest.raises(SetupError, match=r"embodiment: expected one of \['libero_sim', 'new_embodiment'\]"):
            load(folder, embodiment=embodiment)
    with pytest.raises(SetupError, match="--camera-size"):
        load(folder, embodiment="libero_sim")
    edit_json(Path(folder, "embodiment_id.json"), lambda tags: tags.pop("libero_sim"))
    with pytest.raises(SetupError, match=r"embodiment: expected one of \['new_embodiment'\], got libero_sim"):
        load(folder, embodiment="libero_sim", camera_size=(64, 64))


def test_a_groot_prompt_that_spells_a_special_token_stays_text(tmp_path):
    processing = load(save_nvidia_folder(tmp_path, formalize_language=False), embodiment="libero_sim").policy.processing
    assert list(processing.parts["state_parts"].items()) == [("arm", 6), ("gripper", 1)]
    _, (tokens,), _ = processing.model_inputs([np.zeros(7, np.float32)], ["<|image_pad|>"])
    assert processing.layout()[0].mode().values.item() not in tokens


def test_a_lerobot_groot_checkpoint_needs_none_of_its_bases_weights(tmp_path):
    checkpoint = save_checkpoint(tmp_path, "groot")
    oracle = Oracle(checkpoint)
    for path in tmp_path.glob("Qwen/*/base/model*"):
        path.unlink()
    engine = load(checkpoint)
    asked = request(engine.policy.spec, 0)
    assert_allclose(engine.infer([asked])[0], oracle.actions(asked), **EXACT)
