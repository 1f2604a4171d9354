import dataclasses
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from baton_client import Predictor, PredictorError
from baton_client.bundle import Bundle
from baton_client.predictor import upgrade_graph
from baton_client.risk import RiskBank
from baton_service.demo import PREDICTOR
from baton_ulap import Recipe, TrainingError, Trajectory, Variant, build_bundle
from baton_ulap.data import make_examples, split
from baton_ulap.features import Features
from baton_ulap.model import Ulap
from baton_ulap.training import Training
from tests.ulap.toy import POLICY, SMALL, STEPS, TICKS, Patches, at, episode, grey

FORMAT_1 = Path(__file__).with_name("format-1.ulap")
DOWN = "<script>$down$"
MANIFEST = Variant().manifest(POLICY, [DOWN, "up"], POLICY.cameras)


@pytest.fixture(scope="module")
def trajectories():
    rng = np.random.default_rng(0)
    return [episode(rng, prompt) for prompt in ("up", DOWN) for _ in range(60)]


@pytest.fixture(scope="module")
def bundle_path(trajectories, tmp_path_factory, device):
    path, recipe = tmp_path_factory.mktemp("bundle") / "toy.ulap", Recipe(epochs=60, learning_rate=5e-3)
    build_bundle(trajectories, POLICY, Patches(), SMALL, recipe, device=device).save(path)
    return path


def examples(trajectory):
    return make_examples(trajectory, Features(Patches(), MANIFEST, "cpu", None).of(trajectory), MANIFEST)


@pytest.mark.parametrize("prompt", ["up", DOWN])
def test_the_exported_predictor_gives_new_episodes_their_actions_in_the_robots_units(bundle_path, prompt):
    predictor, rng = Predictor(bundle_path), np.random.default_rng(1)
    unseen = [episode(rng, prompt) for _ in range(20)]
    errors = [predictor.predict(*at(trajectory, 6)).actions - trajectory.actions[6:14] for trajectory in unseen]
    assert predictor.is_int8
    assert np.abs(errors).mean() < 1


def test_risk_is_a_percentile_on_familiar_scenes_and_high_on_strange_ones(bundle_path):
    predictor, rng = Predictor(bundle_path), np.random.default_rng(2)
    cases = [at(episode(rng, "up"), rng.integers(STEPS, TICKS)) for _ in range(100)]
    assert 0.3 < np.mean([predictor.predict(*case).risk for case in cases]) < 0.7
    assert np.mean([predictor.predict(seen, -history, prompt).risk for seen, history, prompt in cases]) > 0.9


def test_the_variants_reach_the_robot_and_an_inexact_int8_model_does_not(tmp_path):
    """One joint is far from any mean but near its state; the other is the change of brightness, the task's way."""
    rng, prompts = np.random.default_rng(0), {"up": [1, 0, 0], "down": [0, 1, 0]}

    def one(prompt):
        before, now, place = rng.uniform(), rng.uniform(), rng.uniform(-1e4, 1e4)
        actions = np.float32(
            [[place, 0]] * STEPS + [[place + 3, (now - before) * (1 if prompt == "up" else -1)]] * STEPS
        )
        states = np.float32([[0, place]] * 2)
        return Trajectory(prompt, actions, [0, STEPS], {"eye": grey(np.array([before, now]), 24)}, states)

    policy = POLICY.model_copy(update={"joint_names": ["arm", "gripper"], "state_names": ["gripper", "arm"]})
    variant = Variant(image_size=(8, 8), horizon=STEPS, previous_frames=True, relative_joints=[0], instructions=prompts)
    data, recipe = [one(prompt) for prompt in prompts for _ in range(200)], Recipe(epochs=150, learning_rate=5e-3)
    build_bundle(data, policy, Patches(), SMALL, recipe, variant, int8_error=1e-6).save(tmp_path / "toy.ulap")
    predictor, errors = Predictor(tmp_path / "toy.ulap"), []
    for unseen in map(one, list(prompts) * 10):
        before, now = ({"eye": frame} for frame in unseen.images["eye"])
        seen = {"images": now, "state": unseen.states[1]}
        errors.append(
            predictor.predict(seen, unseen.actions[:STEPS], unseen.prompt, before).actions - unseen.actions[STEPS:]
        )
    assert (np.abs(errors).mean((0, 1)) < 0.1).all()
    assert not predictor.is_int8
    assert predictor.manifest.training["int8"]["error"] > 1e-6


def test_an_interrupted_run_goes_on_to_the_same_weights(trajectories, tmp_path):
    def training(folder):
        torch.manual_seed(0)
        model = Ulap(MANIFEST, SMALL, (4, 3), Variant().anchors(POLICY))
        return model, Training(model, *map(examples, trajectories[:2]), Recipe(epochs=6, batch=4), folder)

    next(done for done in training(tmp_path)[1].run() if done > 3)
    (resumed, rest), (whole, unbroken) = training(tmp_path), training(None)
    assert 3 < min(rest.run()) < 4
    assert max(unbroken.run()) == 6
    assert rest.losses == unbroken.losses
    assert all(torch.equal(*pair) for pair in zip(resumed.parameters(), whole.parameters(), strict=True))


def test_cached_features_are_used_only_for_the_same_frames_and_encoder(trajectories, tmp_path):
    first, second = (dataclasses.replace(trajectory, source="a") for trajectory in trajectories[:2])
    encoder = torch.nn.Sequential(Patches(), torch.nn.Linear(3, 3))
    kept = Features(encoder, MANIFEST, "cpu", tmp_path).of(first)
    assert torch.equal(Features(encoder, MANIFEST, "cpu", tmp_path).of(dataclasses.replace(first, images={})), kept)
    assert not torch.equal(
        Features(encoder, MANIFEST, "cpu", tmp_path).of(dataclasses.replace(second, source="b")), kept
    )
    encoder[1].reset_parameters()
    assert not torch.equal(Features(encoder, MANIFEST, "cpu", tmp_path).of(first), kept)


def test_risk_ranks_the_mean_squared_distance_to_32_neighbours():
    points = np.random.default_rng(0).normal(size=(101, 8)).astype(np.float32)
    query, *bank = points / np.linalg.norm(points, axis=1, keepdims=True)
    distance = np.sort(((bank - query) ** 2).sum(1))[:32].mean()
    assert RiskBank(np.array(bank), distance + np.array([-1, -0.001, -0.0001, 0.0001])).risk(query) == 0.75


def test_examples_pair_the_last_executed_actions_with_the_next_that_the_policy_chose(trajectories):
    made, actions = examples(dataclasses.replace(trajectories[0], local=np.arange(TICKS) == 7)), trajectories[0].actions
    assert len(made.task) == TICKS - STEPS - 1
    assert np.array_equal(made.history[1], actions[1:5])
    assert np.array_equal(made.target[1], actions[5:13])
    assert made.known[1].tolist() == [True, True, False] + [True] * 5
    assert made.known[-2].tolist() == [True, True] + [False] * 6


def test_whole_episodes_of_every_task_are_held_out(trajectories):
    training, *held_out = split(trajectories)
    for part in held_out:
        assert sorted(trajectory.prompt for trajectory in part) == [DOWN] * 6 + ["up"] * 6
    assert sorted(map(id, sum(held_out, training))) == sorted(map(id, trajectories))
    with pytest.raises(TrainingError, match="at least 2 of 'up'"):
        split(trajectories[59:])


def test_a_bundle_of_format_1_predicts_as_it_did():
    predictor = Predictor(FORMAT_1)
    seen = {"images": {"eye": np.full((8, 8, 3), 90, np.uint8)}, "state": [0.5, -0.5]}
    prediction = predictor.predict(seen, np.full((4, 2), 20), "up")
    assert prediction.actions[[0, -1]] == pytest.approx(np.array([[12.6298, 103.9165], [12.4300, 103.9809]]), abs=1e-3)
    assert (prediction.risk, predictor.manifest.horizon) == (1, 4)


def get_uint8_consumers(model):
    """Return the operators that read a uint8 tensor. TensorRT supports only Cast."""
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(model), check_type=True, strict_mode=True).graph
    tensors = [*graph.input, *graph.value_info]
    names = {tensor.name for tensor in tensors if tensor.type.tensor_type.elem_type == onnx.TensorProto.UINT8}
    return [node.op_type for node in graph.node if names & set(node.input)]


def test_exported_graph_casts_uint8_frames_first(bundle_path):
    assert get_uint8_consumers(Bundle.load(bundle_path).model) == ["Cast"]


def test_upgrade_leaves_a_current_graph_unchanged(bundle_path):
    model = Bundle.load(bundle_path).model
    assert upgrade_graph(model) == model


def test_upgrade_removes_uint8_operators_from_a_stored_graph():
    model = Bundle.load(FORMAT_1).model
    assert get_uint8_consumers(model) == ["Reshape", "Transpose", "Cast"]
    assert get_uint8_consumers(upgrade_graph(model)) == []


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("path", [FORMAT_1, PREDICTOR], ids=["format 1", "format 2"])
def test_tensorrt_gets_an_equivalent_graph_without_uint8_transpose(path, monkeypatch, tmp_path):
    cpu_predictor = Predictor(path, "cpu")
    monkeypatch.setattr("baton_client.predictor.cache_folder", lambda: tmp_path)
    monkeypatch.setattr(
        "onnxruntime.get_available_providers", lambda: ["TensorrtExecutionProvider", "CPUExecutionProvider"]
    )
    predictor = Predictor(path)
    assert set(get_uint8_consumers(predictor._session._model_bytes)) <= {"Cast"}

    manifest, rng = predictor.manifest, np.random.default_rng(0)
    images = {camera: rng.integers(256, size=(*size, 3), dtype=np.uint8) for camera, size in manifest.cameras.items()}
    observation = {"images": images, "state": np.zeros(manifest.state_dim)}
    inputs = (observation, np.zeros((manifest.steps, manifest.action_dim)), manifest.tasks[0])
    assert predictor.predict(*inputs).actions == pytest.approx(cpu_predictor.predict(*inputs).actions, abs=1e-5)


def test_a_damaged_or_newer_bundle_is_refused(tmp_path):
    whole, path = PREDICTOR.read_bytes(), tmp_path / "bad.ulap"
    for damaged in (whole[: len(whole) // 2], whole[:9000] + bytes(8) + whole[9008:], b""):
        path.write_bytes(damaged)
        with pytest.raises(PredictorError, match="not a whole predictor bundle"):
            Predictor(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", '{"format": 3}')
    with pytest.raises(PredictorError, match="format 1 to 2, got 3"):
        Predictor(path)


def test_a_bundle_carries_no_paths_of_the_machine_that_made_it_and_its_report_keeps_prompts_as_text(bundle_path):
    bundle = Bundle.load(bundle_path)
    assert b".py" not in bundle.model + bundle.int8_model
    assert b"&lt;script&gt;$down$" in bundle.report
    assert bundle.report.count(b"<img") == 2


def test_predictor_rejects_a_policy_with_other_executed_steps():
    with pytest.raises(PredictorError, match=f"serve it with --executed-steps {STEPS}"):
        MANIFEST.require(POLICY.model_copy(update={"executed_steps": STEPS - 1}))
