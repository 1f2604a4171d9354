"""GR00T directories saved by NVIDIA's code, against the outputs of that code."""

import dataclasses
import functools
import json
import os
from unittest import mock

import numpy as np
import pytest
import torch
from lerobot.policies.groot import processor_groot
from numpy.testing import assert_allclose, assert_array_equal

from baton_service.engine.backend import probe_for
from baton_service.errors import SetupError
from tests.checkpoints import edit_json
from tests.nvidia_checkpoints import (
    CASES,
    EXPECTED,
    FRAME_SIZE,
    STORED_STEPS,
    make_action_configs,
    make_actions,
    make_request,
    run_nvidia_oracle,
    save_backbone,
    save_nvidia_checkpoint,
)
from tests.oracle import EXACT, load

ORACLE_PATH = os.environ.get("BATON_TEST_ISAAC_GROOT")
load_engine = functools.partial(load, camera_size=FRAME_SIZE)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="module")
def load_case(tmp_path_factory, backbone):
    @functools.cache
    def load_named_case(name):
        directory = save_nvidia_checkpoint(tmp_path_factory.mktemp(name), backbone, **CASES[name])
        return directory, load_engine(directory)

    return load_named_case


@pytest.fixture
def save(tmp_path, backbone):
    return functools.partial(save_nvidia_checkpoint, tmp_path, backbone)


def edit_statistics(directory, kind, group, **values):
    edit_json(directory / "statistics.json", lambda tags: next(iter(tags.values()))[kind][group].update(values))


@pytest.mark.parametrize("case", CASES)
def test_actions_match_nvidia(load_case, case):
    _, engine = load_case(case)
    expected = np.array(EXPECTED[case]["actions"])
    if case == "libero":  # what NVIDIA's LIBERO environment gives the simulator
        expected[:, 3] = -np.sign(2 * expected[:, 3] - 1)
    batch = [make_request(engine.policy.spec, seed) for seed in (1, 0)]
    assert_allclose(engine.infer(batch)[1, STORED_STEPS], expected, **EXACT)


@pytest.mark.parametrize(
    "case",
    ["percentiles", "unclipped", "relative_actions_off", "mean_std", "relative_poses", "frame_and_state_history"],
)
def test_continued_actions_match_nvidia_training_targets(load_case, case):
    policy = load_case(case)[1].policy
    actions = torch.tensor(make_actions(policy.spec))[None]
    _, _, target = policy.processing.model_inputs([make_request(policy.spec).state], ["move"], actions)
    assert_allclose(target[0, STORED_STEPS, : policy.spec.action_dim], EXPECTED[case]["target"], **EXACT)


@pytest.mark.skipif(not ORACLE_PATH, reason="BATON_TEST_ISAAC_GROOT is not set to a PYTHONPATH with Isaac-GR00T")
def test_expected_values_match_nvidia_code(load_case, backbone, tmp_path):
    results = run_nvidia_oracle(ORACLE_PATH, {case: load_case(case) for case in CASES}, backbone, tmp_path)
    for case, result in results.items():
        for name, values in result.items():
            assert_allclose(np.array(values)[STORED_STEPS], EXPECTED[case][name], **EXACT, err_msg=case)


@pytest.mark.parametrize(("edge", "expected"), [(256, (256, 448)), (384, (384, 672))])
def test_null_target_size_uses_shortest_edge(save, edge, expected):
    assert load_engine(save(processor={"shortest_image_edge": edge})).policy.model.image_size == expected


def test_relative_poses_continue_in_a_mixed_batch(load_case):
    _, engine = load_case("relative_poses")
    spec = engine.policy.spec
    plain, other = make_request(spec), make_request(spec, 1)
    planned = engine.infer([dataclasses.replace(other, seed=7)])[0]
    chunks = engine.infer([plain, dataclasses.replace(other, ahead=planned)])
    assert_allclose(chunks[0, STORED_STEPS], EXPECTED["relative_poses"]["actions"], **EXACT)
    assert np.abs(chunks[1] - planned)[0].mean() < np.abs(engine.infer([other])[0] - planned)[0].mean() / 3


def test_health_probe_has_valid_reference_poses(load_case):
    _, engine = load_case("relative_poses")
    assert np.isfinite(engine.infer([probe_for(engine.policy.spec)])).all()


def test_invalid_reference_pose_fails_only_its_own_row(load_case):
    _, engine = load_case("relative_poses")
    valid = make_request(engine.policy.spec)
    chunks = engine.infer([valid, dataclasses.replace(valid, state=np.zeros_like(valid.state))])
    assert np.isfinite(chunks).all((1, 2)).tolist() == [True, False]


@pytest.mark.parametrize(
    ("case", "std", "expected"),
    [("unclipped", 0, [0]), ("mean_std", 0, [0.5]), ("mean_std", 1e-9, [0]), ("sin_cos", 0, np.sin([0.5]))],
)
def test_constant_state_value_reaches_model_as_in_training(save, case, std, expected):
    directory = save(**CASES[case])
    edit_statistics(directory, "state", "arm", min=[0.5, -1, -1], max=[0.5, 1, 1], mean=[0.5, 0, 0], std=[std, 1, 1])
    processing = load_engine(directory).policy.processing
    state, _, _ = processing.model_inputs([np.array([0.501, 0, 0, 0], np.float32)], ["move"])
    assert_allclose(processing.angle_encoding(state)[:, 0], expected, atol=1e-6)


def test_state_modality_can_exclude_state(save):
    processing = load_engine(save(state={"exclude_state": True})).policy.processing
    assert_array_equal(processing.model_inputs([np.ones(4, np.float32)], ["move"])[0], 0)


def test_ranges_are_absolute_extremes_despite_percentiles(load_case):
    directory, engine = load_case("percentiles")
    statistics = json.loads((directory / "statistics.json").read_text())["new_embodiment"]
    for kind in ("state", "action"):
        for end, name in (("low", "min"), ("high", "max")):
            expected = statistics[kind]["arm"][name] + statistics[kind]["gripper"][name]
            assert getattr(engine.policy.spec, f"{kind}_{end}") == expected


def test_libero_gripper_range_is_signed(load_case):
    spec = load_case("libero")[1].policy.spec
    assert (spec.signed_gripper_index, spec.action_low[3], spec.action_high[3]) == (3, -1, 1)


def test_libero_gripper_trained_on_signed_data_is_not_converted(save):
    directory = save(**CASES["libero"])
    edit_statistics(directory, "action", "gripper", min=[-1], max=[1])
    engine = load_engine(directory)
    expected = 2 * np.array(EXPECTED["libero"]["actions"])[:, 3] - 1
    assert_allclose(engine.infer([make_request(engine.policy.spec)])[0, STORED_STEPS, 3], expected, **EXACT)


def test_fields_of_published_config_are_accepted(save):
    fields = {"use_future_tokens": False, "use_vl_self_attention": True, "tune_linear": True, "load_bf16": True}
    fields |= {"random_history_crop": True, "state_gaussian_noise_std": 0.0, "transformers_version": "4.57.1"}
    engine = load_engine(save(model=fields | {"use_albumentations": True, "image_target_size": [256, 256]}))
    actions = engine.infer([make_request(engine.policy.spec)])[0, STORED_STEPS]
    assert_allclose(actions, EXPECTED["null_target_size"]["actions"], **EXACT)


STRICT = {"strict_action_padding_mask": True}


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"processor": {"flip_images": True}}, "processor_kwargs.flip_images: there is no such field"),
        ({"model": {"action_scale": 2}}, "config.json: action_scale: there is no such field"),
        ({"state": {"normalize_rotation": True}}, "state.normalize_rotation: there is no such field"),
        ({"action": {"action_configs": [{"rep": "VELOCITY"}, {}]}}, "action_configs.0.rep: .* got 'VELOCITY'"),
        ({"action": {"action_configs": [{}]}}, "action_configs: expected one for each"),
        ({"action": {"action_configs": make_action_configs("XYZ_ROT6D", None)}}, "format: .* got XYZ_ROT6D with 3"),
        ({"action": {"action_configs": [{"rep": "RELATIVE", "state_key": "gripper"}, {}]}}, "state_key: expected"),
        ({"video": {"delta_indices": [0, 5]}}, r"video.delta_indices: .* end with 0, got \[0, 5\]"),
        ({"state": {"delta_indices": [-1, 0]}}, r"state_history_length: expected 2, for the state offsets \[-1, 0\]"),
        ({"action": {"delta_indices": [0, 2, 4]}}, "action.delta_indices: expected consecutive steps"),
        ({"action": {"delta_indices": list(range(10))}}, "action_horizon: expected at least 10"),
        (
            {"action": {"delta_indices": [0, 1], "action_configs": make_action_configs("joints", None)}},
            r"relative_action.arm.min: expected shape \(3,\) or \(2, 3\), got \(6, 3\)",
        ),
        ({"processor": {"use_albumentations": False}}, "image_target_size: expected a height and width"),
        ({"processor": {"crop_fraction": 1.5}}, "crop_fraction: .* got 1.5"),
        ({"processor": STRICT}, "strict_action_padding_mask: expected True as in processor_config.json"),
        ({"processor": STRICT, "model": STRICT | {"use_vlln": False}}, "strict_action_padding_mask: expected false"),
        ({"model": {"use_future_tokens": True}}, "use_future_tokens"),
        ({"model": {"max_num_embodiments": 4}}, "embodiment_id.json: new_embodiment: expected an index below 4"),
        (CASES["sin_cos"] | {"model": {"max_state_dim": 6}}, "max_state_dim: expected at least 7"),
        ({"processor": {"model_name": "/home/trainer/Cosmos"}}, "processor_config.json: model_name: .* training mach"),
    ],
)
def test_unsupported_field_stops_load_by_name(save, changes, error):
    with pytest.raises(SetupError, match=error):
        load_engine(save(**changes))


@pytest.mark.parametrize(("value", "error"), [(None, "q99: expected shape"), ([0, float("nan"), 0], "q99.*finite")])
def test_invalid_statistic_stops_load_by_name(save, value, error):
    directory = save(processor={"use_percentiles": True})
    edit_statistics(directory, "action", "arm", q99=value)
    with pytest.raises(SetupError, match=f"statistics.json: new_embodiment.action.arm.*{error}"):
        load_engine(directory)


@pytest.mark.parametrize("name", ["embodiment_id.json", "statistics.json", "processor_config.json"])
def test_truncated_file_stops_load_by_name(save, name):
    path = save() / name
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(SetupError, match=f"{name}: it is not valid UTF-8 JSON"):
        load_engine(path.parent)


def test_backbone_path_from_training_machine_is_explained(save):
    directory = save()
    edit_json(directory / "config.json", lambda config: config.update(model_name="/data/nvidia/Cosmos-Reason2-2B"))
    with pytest.raises(SetupError, match=r"/config.json: model_name: .* \(usually nvidia/Cosmos-Reason2-2B\)"):
        load_engine(directory)


def test_gated_tokenizer_is_explained(save):
    directory = save(processor={"model_name": "nvidia/Cosmos-Reason2-2B"})
    with (
        mock.patch.object(processor_groot.AutoTokenizer, "from_pretrained", side_effect=OSError("a gated repo")),
        pytest.raises(SetupError, match=r"tokenizer of nvidia/Cosmos-Reason2-2B.*hf auth login"),
    ):
        load_engine(directory)
