"""Every tuned family against LeRobot, on small checkpoints that LeRobot saved."""

import dataclasses

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from torch._subclasses import FakeTensorMode

from baton_client.frames import encode
from baton_service.bench.run import Bench
from baton_service.engine.sampler import Sampler
from baton_service.engine.shapes import Shape
from baton_service.settings import PolicySettings
from tests.checkpoints import FAMILIES, save_checkpoint
from tests.oracle import EXACT, Oracle, ahead, load, request

pytestmark = pytest.mark.usefixtures("small_pi")
SMALL, LARGE = ((48, 80), (48, 80)), ((120, 90), (120, 90))
LAYERS = {"smolvla": (2,), "pi0": (2,), "pi05": (2,), "groot": (3, 5)}
DEFAULT_GUIDANCE = {"smolvla": 0.5, "pi0": 0.25, "pi05": 0, "groot": 0}  # from docs/evaluation.md


@pytest.fixture(scope="module", params=FAMILIES)
def checkpoint(request, tmp_path_factory, small_pi):
    return save_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def engine(checkpoint, device):
    return load(checkpoint, device)


@pytest.fixture(scope="module")
def oracle(checkpoint, device):
    with torch.backends.cudnn.flags(allow_tf32=False):
        yield Oracle(checkpoint, device)


@pytest.mark.parametrize("sizes", [SMALL, LARGE])
def test_unguided_actions_match_lerobot(engine, oracle, sizes):
    for number in range(3):
        asked = request(engine.policy.spec, number, sizes)
        assert_allclose(engine.infer([asked])[0], oracle.actions(asked), **EXACT)


def test_a_frame_that_the_robot_has_shrunk_reaches_the_model_as_the_whole_one_would(engine):
    model, rule = engine.policy.model, next(iter(engine.policy.spec.resize.values()))
    texture = np.random.default_rng(0).integers(0, 256, (96, 160, 3), np.uint8)
    whole = np.array(Image.fromarray(texture).resize((640, 384), Image.Resampling.BICUBIC))
    sent = encode(whole, rule, None)
    assert sent.size < whole.size / 4
    ours, theirs = (model.fit_images(torch.tensor(frame)[None]) for frame in (sent, whole))
    assert (ours - theirs).abs().mean() < (6 if rule.filter == "area" else 1) / 255


def test_default_guidance_is_the_measured_value(engine):
    assert engine.policy.spec.guidance == DEFAULT_GUIDANCE[engine.policy.family]


def test_calls_may_request_guidance_whatever_the_default(engine):
    assert engine.policy.spec.max_guidance == 10
    assert engine.policy.guidance_layers == LAYERS[engine.policy.family]


def test_guided_actions_match_two_plain_passes(engine, oracle):
    asked = request(engine.policy.spec, 1, SMALL, guidance=2)
    guided = engine.infer([asked])[0]
    assert_allclose(guided, oracle.actions(asked, LAYERS[oracle.family]), **EXACT)
    assert np.abs(guided - oracle.actions(asked)).max() > 1e-3


def test_batch_mates_with_other_prompts_sizes_guidance_and_prefixes_change_nothing(engine):
    batch = [
        request(engine.policy.spec, n, (SMALL, LARGE)[n % 2], n % 3, **(ahead(engine, n + 1, n) if n % 2 else {}))
        for n in range(5)
    ]
    alone = [engine.infer([asked])[0] for asked in batch]
    assert_allclose(engine.infer(batch), alone, **EXACT)
    assert_allclose(engine.infer(batch[::-1])[::-1], alone, **EXACT)


@pytest.mark.parametrize(("steps", "committed", "guidance"), [(3, 3, 0), (7, 2, 2), (4, 0, 2)])
def test_a_continued_chunk_matches_lerobots_real_time_chunking(engine, oracle, steps, committed, guidance):
    asked = request(engine.policy.spec, 1, SMALL, guidance, **ahead(engine, steps, committed))
    chunk = engine.infer([asked])[0]
    assert np.array_equal(chunk[:committed], asked.ahead[:committed])
    assert_allclose(chunk[committed:], oracle.actions(asked, LAYERS[oracle.family])[committed:], **EXACT)
    fresh = engine.infer([dataclasses.replace(asked, ahead=None, committed=0)])[0]
    assert np.abs(chunk - fresh)[committed:].max() > 1e-3


def test_steps_and_layers_follow_the_settings(checkpoint):
    family = Oracle(checkpoint).family
    layers = [0, 2] if family == "smolvla" else [1, 3]
    engine, oracle = load(checkpoint, steps=3, guidance_layers=layers), Oracle(checkpoint, steps=3)
    asked = request(engine.policy.spec, 0, SMALL, guidance=1.5)
    assert len(engine.policy.model.step_inputs) == 3
    assert_allclose(engine.infer([asked])[0], oracle.actions(asked, layers), **EXACT)


@pytest.mark.slow
def test_inductors_code_gives_the_same_actions(checkpoint):
    compiled, eager = load(checkpoint, compile=True), load(checkpoint)
    for numbers in ((0, 1, 4), (0, 1, 2, 3, 4)):
        batch = [request(eager.policy.spec, n, SMALL, n % 3, **ahead(eager, n + 1, n)) for n in numbers]
        assert_allclose(compiled.infer(batch), eager.infer(batch), **EXACT)


def test_unguided_calls_never_run_the_second_branch(checkpoint):
    engine, lengths = load(checkpoint), []
    engine.policy.model.expert[-1].down.register_forward_hook(lambda _, x, __: lengths.append(x[0].shape[1]))
    for guidance in (0, 1):
        engine.infer([request(engine.policy.spec, 0, SMALL, guidance)])
    assert lengths[-1] == 2 * lengths[0]


@torch.no_grad()
def test_each_stage_is_one_graph_for_all_sizes_and_never_reads_a_value(checkpoint):
    engine, graphs = load(checkpoint), []
    model, layers = engine.policy.model, engine.policy.guidance_layers

    def backend(graph, inputs, **options):
        graphs.append(graph)
        return graph

    compiled, plain = Sampler(model, layers, backend=backend), Sampler(model, layers)
    for shape in (Shape(4, 2, 32, True), Shape(3, 2, 16, True), Shape(3, 2, 16, False)):
        inputs = engine.runner.program(shape).inputs
        assert_allclose(compiled.sample(inputs, guided=shape.guided), plain.sample(inputs, guided=shape.guided))
    assert len(graphs) == 3
    with FakeTensorMode(allow_non_fake_inputs=True) as without_values:  # where `item` and `nonzero` raise
        assert plain.sample(type(inputs)(*map(without_values.from_tensor, inputs)), guided=True).shape[0] == 3


@pytest.mark.parametrize(
    ("where", "precision"),
    [("cpu", "bf16"), ("cpu", "int8"), *(pytest.param("cuda", p, marks=pytest.mark.gpu) for p in ("bf16", "fp8"))],
)
def test_lower_precisions_stay_close_and_keep_batch_mates_apart(checkpoint, where, precision):
    engine = load(checkpoint, where, precision=precision)
    asked, loud = (request(engine.policy.spec, number, SMALL, guidance=2) for number in (0, 4))
    chunk = engine.infer([asked, loud])[0]
    error = np.abs(chunk - load(checkpoint, where).infer([asked])[0]).mean()
    assert 1e-5 < error < {"bf16": 0.03, "int8": 0.04, "fp8": 0.12}[precision]  # FP8 has three bits of mantissa
    louder = dataclasses.replace(loud, images=[np.full_like(image, 255) for image in loud.images])
    assert np.array_equal(engine.infer([asked, louder])[0], chunk)


@pytest.mark.parametrize(("guidance", "expected"), [(None, 0.5), (0, 0)])
def test_bench_times_guidance_where_the_default_is_zero(tmp_path, guidance, expected):
    checkpoint = save_checkpoint(tmp_path, "pi05")
    settings = PolicySettings(checkpoint=checkpoint, device="cpu", compile=False, max_batch=1, guidance=guidance)
    assert Bench(settings).requests[0].guidance == expected
