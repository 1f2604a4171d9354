"""Policies that LeRobot's own code runs."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from baton_service.bench.lerobot_peer import LeRobotPeer
from baton_service.errors import SetupError
from baton_service.settings import PolicySettings
from tests.checkpoints import edit_tensors, save_checkpoint, save_other
from tests.oracle import EXACT, load, request

TRAINED = ((48, 80), (48, 80))


def lerobot(checkpoint, requests, device="cpu"):
    peer, chunks = LeRobotPeer(PolicySettings(checkpoint=checkpoint, device=device, precision="fp32")), []
    for asked in requests:
        torch.manual_seed(asked.seed or 0)
        chunks.append(peer.infer(asked))
    return chunks


@pytest.mark.parametrize(("kind", "batches"), [("act", [4]), ("xvla", [4]), ("vla_jepa", [2, 2])])
@torch.backends.cudnn.flags(allow_tf32=False)
def test_other_policies_are_batched_and_match_lerobot(tmp_path, kind, batches, device):
    checkpoint = save_other(tmp_path, kind)
    engine = load(checkpoint, device)
    spec, policy = engine.policy.spec, engine.policy.model._policy
    assert (spec.horizon, spec.executed_steps, spec.guidance, spec.max_guidance, spec.continuity) == (6, 3, 0, 0, False)
    assert "no ACG" in engine.policy.spec.notes[0]

    seeded = [request(spec, number, TRAINED) for number in (0, 1, 4, 5)]
    assert_allclose(engine.infer(seeded), lerobot(checkpoint, seeded, device), **EXACT)
    unseeded = [dataclasses.replace(asked, seed=None) for asked in seeded]
    with (
        mock.patch("torch.randn", lambda *size, **options: torch.ones(*size or [options.pop("size")], **options)),
        mock.patch.object(policy, "predict_action_chunk", wraps=policy.predict_action_chunk) as predict,
    ):
        assert_allclose(engine.infer(unseeded), lerobot(checkpoint, unseeded, device), **EXACT)
    assert [len(call.args[0]["observation.state"]) for call in predict.call_args_list] == batches


def test_larger_frames_are_brought_to_the_trained_size(tmp_path):
    engine = load(save_other(tmp_path, "act"))
    asked = request(engine.policy.spec, 0, TRAINED)
    flat = [np.full_like(image, 40 + 90 * index) for index, image in enumerate(asked.images)]
    small, large = (dataclasses.replace(asked, images=[i.repeat(by, 0).repeat(by, 1) for i in flat]) for by in (1, 3))
    assert_allclose(engine.infer([large]), engine.infer([small]), **EXACT)


def test_a_variant_that_our_pass_lacks_falls_to_lerobots_code_and_says_so(tmp_path):
    checkpoint = save_checkpoint(tmp_path, empty_cameras=1, add_image_special_tokens=True)
    engine = load(checkpoint)
    asked = [request(engine.policy.spec, 0, TRAINED)]
    assert "empty_cameras" in engine.policy.spec.notes[0]
    assert_allclose(engine.infer(asked), lerobot(checkpoint, asked), **EXACT)
    with pytest.raises(SetupError, match=r"guidance: expected 0.*empty_cameras"):
        load(checkpoint, guidance=1)


def test_missing_image_statistics_or_weights_stop_the_load(tmp_path):
    checkpoint = save_other(tmp_path, "act")
    edit_tensors(tmp_path, "model.safetensors", lambda held: {n: w for n, w in held.items() if "action_head" not in n})
    with pytest.raises(SetupError, match="action_head"):
        load(checkpoint)
    edit_tensors(tmp_path, "*pre*.safetensors", lambda held: {n: w for n, w in held.items() if "top" not in n})
    with pytest.raises(SetupError, match=r"no mean for 'observation\.images\.top'"):
        load(checkpoint)
