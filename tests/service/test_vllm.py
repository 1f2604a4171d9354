"""GR00T's backbone on another server.

One test needs a real vLLM: give BATON_TEST_VLLM its URL, and BATON_TEST_GROOT the checkpoint that was exported for it.
The others use a stand-in, which runs the exported folder with transformers.
"""

import contextlib
import dataclasses
import http.server
import json
import os
import threading

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoProcessor, Qwen3VLForConditionalGeneration

from baton_client import Refusal
from baton_service.demo import POLICY
from baton_service.errors import SetupError
from baton_service.policies.backbone_export import export_backbone
from baton_service.settings import PolicySettings
from tests.checkpoints import save_checkpoint
from tests.nvidia_checkpoints import (
    CASES,
    EXPECTED,
    FRAME_SIZE,
    STORED_STEPS,
    make_request,
    save_backbone,
    save_nvidia_checkpoint,
)
from tests.oracle import ahead, load, request


@contextlib.contextmanager
def stand_in(folder):
    model, processor = (
        Qwen3VLForConditionalGeneration.from_pretrained(folder).model,
        AutoProcessor.from_pretrained(folder),
    )
    one_at_a_time = threading.Lock()

    class Pooling(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with one_at_a_time, torch.no_grad():
                inputs = processor.apply_chat_template(
                    body["messages"], tokenize=True, return_dict=True, return_tensors="pt"
                )
                states = model(**inputs).last_hidden_state[0]
            self.send_response(server.status)
            self.send_header("metadata", json.dumps({"data": [{"shape": states.shape}]}))
            self.end_headers()
            self.wfile.write(states.numpy().tobytes())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Pooling) as server:
        server.status, server.model, server.url = 200, model, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    checkpoint, out = save_checkpoint(tmp_path_factory.mktemp("groot"), "groot"), tmp_path_factory.mktemp("backbone")
    export_backbone(PolicySettings(checkpoint=checkpoint), out)
    return checkpoint, out


def assert_same_actions(checkpoint, url, tolerance, device="cpu"):
    own, remote = load(checkpoint, device), load(checkpoint, device, backbone=url)
    spec = own.policy.spec
    sizes = [list(spec.cameras.values()), [(2 * height, 2 * width) for height, width in spec.cameras.values()]]
    asked = [request(spec, number, sizes[number % 2], guidance=number % 3) for number in range(5)]
    asked[0] = dataclasses.replace(asked[0], **ahead(own, 4, 2))
    longest = max(
        ("x " * count for count in range(1, 200)), key=lambda p: (n := own.policy.count_tokens(p)) * (n <= 128)
    )
    asked[1] = dataclasses.replace(asked[1], prompt=longest)
    assert_allclose(remote.infer(asked), own.infer(asked), atol=tolerance, rtol=0)
    assert not [name for name, _ in remote.policy.model.named_parameters() if name.startswith("backbone.")]


@pytest.mark.skipif("BATON_TEST_VLLM" not in os.environ, reason="needs a vLLM server")
def test_a_real_vllm_in_float32_gives_the_actions_of_our_own_backbone():
    assert_same_actions(os.environ["BATON_TEST_GROOT"], os.environ["BATON_TEST_VLLM"], 1e-4)


def test_the_exported_backbone_gives_the_actions_of_our_own(exported, device):
    with stand_in(exported[1]) as server:
        assert_same_actions(exported[0], server.url, 1e-4, device)


def test_remote_backbone_reads_frame_history_as_nvidia_does(tmp_path):
    case = "frame_and_state_history"
    directory = save_nvidia_checkpoint(tmp_path / "checkpoint", save_backbone(tmp_path), **CASES[case])
    export_backbone(PolicySettings(checkpoint=str(directory), camera_size=FRAME_SIZE), tmp_path / "exported")
    with stand_in(tmp_path / "exported") as server:
        engine = load(directory, camera_size=FRAME_SIZE, backbone=server.url)
        actions = engine.infer([make_request(engine.policy.spec)])[0]
    assert_allclose(actions[STORED_STEPS], EXPECTED[case]["actions"], atol=1e-4)


def test_other_weights_are_refused_at_the_start_and_after_an_outage(exported):
    with stand_in(exported[1]) as server:
        engine = load(exported[0], backbone=server.url)
        asked, weight = [request(engine.policy.spec, 0)], server.model.visual.merger.linear_fc2.weight.data
        before, server.status = engine.infer(asked), 503
        for _ in range(2):
            with pytest.raises(Refusal, match="away or has changed"):
                engine.infer(asked)
            server.status = 200
            weight.copy_(weight.flip(0))
        assert np.array_equal(engine.infer(asked), before)
        weight.copy_(weight.flip(0))
        with pytest.raises(SetupError, match="its states differ from this checkpoint's"):
            load(exported[0], backbone=server.url)


def test_only_groot_has_one_and_an_export_overwrites_nothing(exported, tmp_path):
    with pytest.raises(SetupError, match="only Baton's own GR00T pass"):
        load(POLICY, backbone="http://127.0.0.1:1")
    with pytest.raises(SetupError, match="expected GR00T"):
        export_backbone(PolicySettings(checkpoint=str(POLICY)), tmp_path)
    with pytest.raises(SetupError, match="expected a new or empty folder"):
        export_backbone(PolicySettings(checkpoint=exported[0]), exported[1])
