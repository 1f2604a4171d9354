"""SGLang and vLLM-Omni as upstream servers. The fakes read the keys, and keep the state, that the real servers do."""

import contextlib
import threading

import numpy as np
import pytest
import torch
from lerobot import processor
from lerobot.configs import FeatureType, NormalizationMode, PolicyFeature
from numpy.testing import assert_allclose, assert_array_equal
from openpi_client import msgpack_numpy
from safetensors.numpy import load_file, save_file
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from baton_service.engine.request import Request
from baton_service.errors import SetupError
from baton_service.settings import PolicySettings
from baton_service.upstream.engine import Upstream

CHUNK = np.linspace(-1, 1, 70, dtype=np.float32).reshape(10, 7)
# The example in docs/backends.md.
LIBERO = {
    "model": "pi05_libero",
    "like": "libero",
    "cameras": {"image": (224, 224), "wrist_image": (224, 224)},
    "state_dim": 8,
    "action_dim": 7,
    "horizon": 10,
}
PI_KEYS = {"image": "observation.images.base_0_rgb", "wrist_image": "observation.images.left_wrist_0_rgb"}


class FakeServer:
    """Records the inputs that the model received, after the server's own key lookup."""

    def __init__(self):
        self.model_inputs = []
        self.sockets = []

    @contextlib.contextmanager
    def run(self):
        def handle(socket):
            self.sockets.append(socket)
            connection_state = set()
            with contextlib.suppress(ConnectionClosed):
                socket.send(msgpack_numpy.packb(self.handshake))
                for frame in socket:
                    socket.send(msgpack_numpy.packb(self.respond(msgpack_numpy.unpackb(frame), connection_state)))

        with serve(handle, "127.0.0.1", 0, max_size=None) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


class FakeSglang(FakeServer):
    """A missing camera or state is no error, and no statistics are applied."""

    def __init__(self, image_keys=("image", "image2", "empty_camera_0"), family="pi05", **inputs):
        super().__init__()
        self.handshake = {
            "object": "action.metadata",
            "policy_family": family,
            "input": {"image_keys": list(image_keys), "state_dim": 8, **inputs},
            "output": {"action_horizon": 10, "action_dim": 7, "padded_action_dim": 32},
        }

    def respond(self, message, _):
        images = {}
        for key in self.handshake["input"]["image_keys"]:
            for image in (
                message.get("images", {}).get(key),
                message.get(key),
                message.get(f"observation.images.{key}"),
            ):
                if image is not None:
                    images[key] = image
        self.model_inputs.append({"images": images, "state": message.get("state", message.get("observation.state"))})
        return {"request_id": "1", "actions": CHUNK}


class FakeVllmPi(FakeServer):
    """π0.5 draws its noise from the seed, and π0 does not. Cameras under other keys are masked."""

    def __init__(self, uses_seed=True):
        super().__init__()
        self.uses_seed = uses_seed
        self.handshake = {"needs_session_id": False, "action_space": "joint_position", "max_cameras": 3}

    def respond(self, message, _):
        if message.get("endpoint") == "reset":
            return {"status": "reset successful"}
        images = {key: image for key, image in message.get("images", message).items() if key in PI_KEYS.values()}
        self.model_inputs.append({"images": images, "state": message.get("state")})
        seed = message.get("seed") if self.uses_seed else len(self.model_inputs)
        noise = np.random.default_rng(seed).normal(0, 1e-5)
        return CHUNK + noise + sum(image.mean() for image in images.values()) * 1e-7


class FakeVllmWithSessions(FakeServer):
    """The model adds up the states of a session. Session ids are global, as they were before December 2026."""

    def __init__(self):
        super().__init__()
        self.handshake = {"needs_session_id": True, "action_space": "joint_position"}
        self.sessions = {}

    def respond(self, message, session_ids):
        if message.get("endpoint") == "reset":
            while session_ids:
                del self.sessions[session_ids.pop()]
            return {"status": "reset successful"}
        session_id = message.get("session_id", "default")
        session_ids.add(session_id)
        self.model_inputs.append({"session_id": session_id})
        self.sessions[session_id] = self.sessions.get(session_id, 0) + message["observation/state"][0]
        return CHUNK + self.sessions[session_id]


def save_processors(directory, mode="QUANTILES", policy_type="pi05", extra_steps=(), constant_index=None):
    """Return LeRobot's own normalizer and unnormalizer, after saving them as a checkpoint."""
    rng = np.random.default_rng(0)
    samples = {"observation.state": rng.normal(3, 2, (200, 8)), "action": rng.normal(-40, 9, (200, 7))}
    if constant_index is not None:
        samples["observation.state"][:, constant_index] = 0.5
    stats = {
        key: {name: getattr(values, name)(0) for name in ("mean", "std", "min", "max")}
        | {f"q{percent:02}": np.percentile(values, percent, 0) for percent in (1, 10, 90, 99)}
        for key, values in samples.items()
    }
    features = {
        "observation.state": PolicyFeature(FeatureType.STATE, (8,)),
        "action": PolicyFeature(FeatureType.ACTION, (7,)),
    }
    norm_map = dict.fromkeys((FeatureType.STATE, FeatureType.ACTION), NormalizationMode(mode))
    normalizer = processor.NormalizerProcessorStep(features, norm_map, stats)
    unnormalizer = processor.UnnormalizerProcessorStep(features, norm_map, stats)
    processor.PolicyProcessorPipeline([*extra_steps, normalizer], "policy_preprocessor").save_pretrained(directory)
    processor.PolicyProcessorPipeline([unnormalizer], "policy_postprocessor").save_pretrained(directory)
    (directory / "config.json").write_text(f'{{"type": "{policy_type}"}}')

    def normalize(state):
        observation = {"observation.state": torch.tensor(state)}
        return normalizer(processor.create_transition(observation))["observation"]["observation.state"].numpy()

    return normalize, unnormalizer(processor.create_transition(action=torch.tensor(CHUNK)))["action"].numpy()


def start_upstream(url, **changes):
    settings = PolicySettings(upstream={"url": url, **LIBERO, **changes})
    upstream = Upstream(settings, settings.upstream)
    upstream.warm_up()
    return upstream


def make_request(first_state_value=0):
    images = np.random.default_rng(0).integers(0, 256, (2, 16, 24, 3), np.uint8)
    return Request(list(images), np.arange(8, dtype=np.float32) + first_state_value, "open the drawer")


@pytest.mark.parametrize(
    ("image_keys", "changes"),
    [
        (["image", "image2", "empty_camera_0"], {}),
        (["base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb"], {"unused_image_keys": ["right_wrist_0_rgb"]}),
        (["front", "hand"], {"like": None, "image_keys": {"image": "front", "wrist_image": "hand"}}),
        (["a", "b"], {"message": {"a": "$images.image", "b": "$images.wrist_image", "observation.state": "$state"}}),
    ],
)
def test_sglang_receives_every_camera(tmp_path, image_keys, changes):
    save_processors(tmp_path)
    server, request = FakeSglang(image_keys), make_request()
    with server.run() as url:
        start_upstream(url, checkpoint=str(tmp_path), **changes).infer([request])
    assert_array_equal([server.model_inputs[-1]["images"][key] for key in image_keys[:2]], request.images)


@pytest.mark.parametrize("mode", ["QUANTILES", "QUANTILE10", "MEAN_STD", "MIN_MAX", "IDENTITY"])
def test_sglang_normalization_matches_lerobot(tmp_path, mode):
    normalize, expected_actions = save_processors(tmp_path, mode)
    server, request = FakeSglang(), make_request()
    with server.run() as url:
        (actions,) = start_upstream(url, checkpoint=str(tmp_path)).infer([request])
    assert_allclose(server.model_inputs[-1]["state"], normalize(request.state), atol=1e-5)
    assert_allclose(actions, expected_actions, atol=1e-4)


@pytest.mark.parametrize("mode", ["QUANTILES", "MEAN_STD", "MIN_MAX"])
def test_constant_state_element_gets_its_training_value(tmp_path, mode):
    normalize, _ = save_processors(tmp_path, mode, constant_index=0)
    server = FakeSglang()
    with server.run() as url:
        start_upstream(url, checkpoint=str(tmp_path)).infer([make_request(0.501)])
    assert server.model_inputs[-1]["state"][0] == pytest.approx(normalize(make_request(0.5).state)[0], abs=1e-4)


def test_checkpoint_provides_action_limits(tmp_path):
    _, extreme_actions = save_processors(tmp_path, "MIN_MAX")
    with FakeSglang().run() as url:
        spec = start_upstream(url, checkpoint=str(tmp_path)).policy.spec
    assert_allclose([spec.action_low[0], spec.action_high[-1]], extreme_actions.flat[[0, -1]], atol=1e-4)


def test_checkpoint_without_min_and_max_provides_estimated_limits(tmp_path):
    save_processors(tmp_path, "MEAN_STD")
    for path in tmp_path.glob("*.safetensors"):
        tensors = {name: values for name, values in load_file(path).items() if name.endswith((".mean", ".std"))}
        save_file(tensors, path)
    with FakeSglang().run() as url:
        spec = start_upstream(url, checkpoint=str(tmp_path)).policy.spec
    assert_allclose(spec.action_high, tensors["action.mean"] + 4.5 * tensors["action.std"], atol=1e-4)


def test_policy_executed_steps_overrides_the_upstream_value():
    settings = PolicySettings(upstream={"url": "ws://127.0.0.1:1", **LIBERO, "executed_steps": 5}, executed_steps=2)
    assert Upstream(settings, settings.upstream).policy.spec.executed_steps == 2


def test_sglang_family_that_normalizes_is_not_scaled_twice(tmp_path):
    save_processors(tmp_path)
    aliases = {"image": "left", "wrist_image": "wrist"}
    with FakeSglang(["left", "wrist"], "flux3_action", camera_aliases=aliases).run() as url:
        assert_array_equal(start_upstream(url, checkpoint=str(tmp_path)).infer([make_request()]), [CHUNK])


@pytest.mark.parametrize(
    ("server", "changes", "error"),
    [
        (FakeSglang(), {"checkpoint": None}, r"upstream\.checkpoint: expected .* normalized values"),
        (FakeSglang(family="new"), {}, r"upstream\.normalization: expected server or baton"),
        (FakeSglang(["front", "image2"]), {}, r"upstream\.image_keys\.image: expected .*\['front', 'image2'\]"),
        (FakeSglang(["image", "image2", "side"]), {}, r"upstream\.cameras: expected a camera for .* 'side'"),
        (FakeSglang(), {"message": {"image": "$images.image", "image2": "$images.wrist_image"}}, r"expected \$state"),
        (FakeSglang(state_dim=6), {}, r"upstream\.state_dim: expected at most the server's 6, got 8"),
        (FakeSglang(), {"state_dim": 7}, r"expected 7 finite values as observation\.state\.q01, got 8 values"),
        (FakeSglang(), {"checkpoint": "/"}, r"upstream\.checkpoint: expected the directory or hub id"),
        (FakeVllmPi(), {"checkpoint": None}, r"upstream\.normalization: expected server or baton"),
        (FakeVllmPi(), {"image_keys": {"image": PI_KEYS["image"]}}, r"image_keys\.wrist_image: .* it ignores"),
        (FakeVllmPi(uses_seed=False), {}, r"image_keys\.image: .* ignores seeds"),
    ],
)
def test_mismatch_stops_startup(tmp_path, server, changes, error):
    save_processors(tmp_path)
    with server.run() as url, pytest.raises(SetupError, match=error):
        start_upstream(url, **{"checkpoint": str(tmp_path), **changes})


def test_relative_actions_stop_startup(tmp_path):
    save_processors(tmp_path, extra_steps=[processor.RelativeActionsProcessorStep(enabled=True)])
    with FakeSglang().run() as url, pytest.raises(SetupError, match="relative_actions_processor"):
        start_upstream(url, checkpoint=str(tmp_path))


def test_handshake_is_checked_after_reconnect(tmp_path):
    save_processors(tmp_path)
    server = FakeSglang()
    with server.run() as url:
        upstream = start_upstream(url, checkpoint=str(tmp_path))
        server.handshake["input"]["image_keys"] = ["front"]
        server.sockets[0].close()
        assert upstream.infer([make_request()])[0].code == "unavailable"


def test_vllm_pi05_receives_raw_state_and_every_camera(tmp_path):
    save_processors(tmp_path)
    server, request = FakeVllmPi(), make_request()
    with server.run() as url:
        (actions,) = start_upstream(url, checkpoint=str(tmp_path), image_keys=PI_KEYS).infer([request])
    assert_array_equal([server.model_inputs[-1]["images"][key] for key in PI_KEYS.values()], request.images)
    assert_array_equal(server.model_inputs[-1]["state"], request.state)
    assert_allclose(actions, CHUNK, atol=1e-3)


def test_vllm_pi0_actions_are_unnormalized(tmp_path):
    _, expected_actions = save_processors(tmp_path, "MEAN_STD", "pi0")
    with FakeVllmPi(uses_seed=False).run() as url:
        upstream = start_upstream(url, checkpoint=str(tmp_path), image_keys=PI_KEYS, normalization="baton")
        assert_allclose(upstream.infer([make_request()]), [expected_actions], atol=1e-2)


def test_vllm_calls_share_no_session():
    server = FakeVllmWithSessions()
    with server.run() as url:
        upstream = start_upstream(url, normalization="server")
        for _ in range(3):
            chunks = upstream.infer([make_request(value) for value in (1, 2, 3)])
            assert_allclose(chunks, [CHUNK + value for value in (1, 2, 3)])
    session_ids = [inputs["session_id"] for inputs in server.model_inputs]
    assert len(set(session_ids)) == len(session_ids)


def test_vllm_sessions_are_released():
    server = FakeVllmWithSessions()
    with server.run() as url:
        start_upstream(url, normalization="server").infer([make_request()] * 4)
        assert not server.sessions
