"""The processors of GR00T checkpoints that LeRobot saved."""

import json

import numpy as np
import pytest
import torch
from lerobot.policies.factory import make_pre_post_processors
from numpy.testing import assert_allclose

from baton_service.errors import SetupError
from baton_service.policies import untrained
from baton_service.policies.checkpoint import Checkpoint
from baton_service.policies.groot_processing import GrootProcessing
from baton_service.settings import PolicySettings
from tests.checkpoints import edit_json, edit_tensors
from tests.nvidia_checkpoints import CASES, FRAME_SIZE, HORIZON, save_backbone, save_nvidia_checkpoint


def load_processing(directory):
    return GrootProcessing(Checkpoint(PolicySettings(checkpoint=str(directory))))


def save_fine_tune(directory, **base_changes):
    """Save the config and processors of a LeRobot fine-tune that keeps the statistics of its NVIDIA base."""
    backbone = save_backbone(directory / "backbone")
    base = save_nvidia_checkpoint(directory / "base", backbone, **base_changes)
    config = Checkpoint(PolicySettings(checkpoint=str(base), camera_size=FRAME_SIZE)).config
    before, after = make_pre_post_processors(config)
    before.steps[3].model_name = str(backbone)
    for part in (config, before, after):
        part.save_pretrained(directory)
    return directory


def test_actions_are_unnormalized_without_action_configs(tmp_path):
    processing = load_processing(save_fine_tune(tmp_path))
    processing.bypass_images()
    processing.model_inputs([np.zeros(4, np.float32)], ["move"])
    groups = json.loads((tmp_path / "base/statistics.json").read_text())["new_embodiment"]["action"]
    expected = groups["arm"]["max"] + groups["gripper"]["max"]
    assert_allclose(processing.robot_actions(torch.ones(1, HORIZON, 4))[0, 0], expected, rtol=1e-6)


def test_libero_gripper_need_not_be_last(tmp_path):
    processing = load_processing(save_fine_tune(tmp_path, **CASES["libero"]))
    processing.bypass_images()
    actions = torch.tensor([[[0, 0, 0, gripper, 0.25] for gripper in (-1, 1)]])
    _, _, target = processing.model_inputs([np.zeros(5, np.float32)], ["move"], actions)
    assert_allclose(processing.robot_actions(target[:, :2, :5]), actions, atol=1e-6)
    assert (processing.action_range[0][3], processing.action_range[1][3]) == (-1, 1)


def test_relative_groups_that_lerobot_would_not_decode_stop_load(tmp_path):
    with pytest.raises(SetupError, match="use_relative_action: expected true"):
        load_processing(save_fine_tune(tmp_path, **CASES["relative_actions_off"]))


def test_constant_state_value_reaches_model_as_in_training(tmp_path):
    def set_constant(tensors):
        tensors["observation.state.min"][0] = tensors["observation.state.max"][0] = 0.5
        return tensors

    edit_tensors(untrained.describe("random:groot", tmp_path), "policy_preprocessor*.safetensors", set_constant)
    processing = load_processing(tmp_path)
    processing.bypass_images()
    state, _, _ = processing.model_inputs([np.full(8, 0.501, np.float32)], ["move"])
    assert state[0, 0] == 0


def test_base_model_path_from_training_machine_is_explained(tmp_path):
    untrained.describe("random:groot", tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(base_model_path="/scratch/trainer/base"))
    with pytest.raises(SetupError, match=r"config.json: base_model_path: .* \(usually nvidia/GR00T-N1.7-3B\)"):
        load_processing(tmp_path)
