import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from baton_service.demo import POLICY, policy_settings
from baton_service.engine.engine import Engine
from baton_service.engine.shapes import Shapes
from baton_service.errors import SetupError
from baton_service.settings import PolicySettings
from tests.checkpoints import save_checkpoint
from tests.oracle import EXACT, Oracle, request

SQUARE, WIDE_AND_TALL = ((64, 64), (64, 64)), ((90, 160), (75, 50))


@pytest.fixture(scope="module")
def engine(device):
    built = Engine(policy_settings("demo", device=device, precision="fp32"))
    built.warm_up()
    return built


@pytest.fixture(scope="module")
def oracle():
    return Oracle(POLICY)


@pytest.mark.parametrize("sizes", [SQUARE, WIDE_AND_TALL])
@pytest.mark.parametrize("number", range(4))
def test_unguided_actions_match_lerobot(engine, oracle, number, sizes):
    asked = request(engine.policy.spec, number, sizes)
    assert_allclose(engine.infer([asked])[0], oracle.actions(asked), **EXACT)


@pytest.mark.parametrize("guidance", [0.5, 2.0])
def test_guided_actions_match_two_plain_passes(engine, oracle, guidance):
    asked = request(engine.policy.spec, 1, guidance=guidance)
    guided = engine.infer([asked])[0]
    assert_allclose(guided, oracle.actions(asked, incoherent_layers=[2]), **EXACT)
    assert np.abs(guided - oracle.actions(asked)).max() > 1e-2


@pytest.mark.parametrize("count", [2, 5, 32])
def test_a_reply_is_the_same_alone_and_in_a_mixed_batch(engine, count):
    batch = [request(engine.policy.spec, n, (SQUARE, WIDE_AND_TALL)[n % 2], guidance=n % 3) for n in range(count)]
    alone = [engine.infer([asked])[0] for asked in batch]
    assert_allclose(engine.infer(batch), alone, **EXACT)
    assert_allclose(engine.infer(batch[::-1])[::-1], alone, **EXACT)


def test_an_overflowing_row_spoils_neither_its_batch_nor_the_next(engine):
    good = [request(engine.policy.spec, number, guidance=2) for number in range(5)]
    clean = engine.infer(good)
    huge = dataclasses.replace(good[0], state=np.full(4, 3e38, np.float32))
    mixed = engine.infer([*good, huge])
    assert not np.isfinite(mixed[5]).all()
    assert_allclose(mixed[:5], clean, **EXACT)
    assert_allclose(engine.infer(good), clean, **EXACT)  # the sixth row is now padding


def test_noise_is_fresh_unless_a_seed_is_given(engine):
    seeded = request(engine.policy.spec, 0)
    unseeded = dataclasses.replace(seeded, seed=None)
    assert np.array_equal(engine.infer([seeded]), engine.infer([seeded]))
    assert not np.array_equal(engine.infer([unseeded]), engine.infer([unseeded]))


@pytest.mark.gpu
def test_batches_on_two_lanes_do_not_mix():
    engine = Engine(policy_settings("demo", device="cuda", precision="fp32", max_batch=4))
    engine.warm_up()
    batches = [
        [request(engine.policy.spec, 4 * n + row, guidance=n % 3) for row in range(1 + n % 4)] for n in range(200)
    ]
    with ThreadPoolExecutor(engine.lanes) as lanes:
        together = list(lanes.map(engine.infer, batches))
    assert engine.lanes == 2
    assert all(np.array_equal(chunks, engine.infer(batch)) for chunks, batch in zip(together, batches, strict=True))


def test_compiled_steps_are_never_taken_from_a_model_with_other_layers(oracle):
    for layers in ([0], [0, 2]):  # their loops have the same inputs, and differ by one mask
        engine = Engine(policy_settings("demo", device="cpu", guidance_layers=layers))
        asked = request(engine.policy.spec, 1, guidance=2)
        assert_allclose(engine.infer([asked])[0], oracle.actions(asked, layers), **EXACT)


def test_nothing_compiles_once_the_engine_is_ready(engine):
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in (1, 2, 7, 32):
            for number, guidance in ((0, 0), (2, 2), (3, 0), (3, 2)):
                chunks = engine.infer([request(engine.policy.spec, number, guidance=guidance)] * count)
                assert chunks.shape == (count, 16, 4)


@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({}, [2]),
        ({"pad_language_to": "max_length", "prefix_length": 100, "empty_cameras": 1}, [2]),
        ({"add_image_special_tokens": True, "resize_imgs_with_padding": (32, 32)}, [2]),
        ({"attention_mode": "self_attn", "expert_width_multiplier": 0.5}, [2]),
        ({"self_attn_every_n_layers": -1}, []),
        ({"self_attn_every_n_layers": 3}, [3]),
    ],
)
def test_other_smolvla_configurations_match_lerobot(tmp_path, changes, layers):
    checkpoint = save_checkpoint(tmp_path, **changes)
    engine = Engine(PolicySettings(checkpoint=checkpoint, compile=False, device="cpu"))
    oracle = Oracle(checkpoint)
    plain, guided = (request(engine.policy.spec, n, WIDE_AND_TALL, guidance=2 * n) for n in range(2))
    assert_allclose(engine.infer([plain])[0], oracle.actions(plain), **EXACT)
    assert_allclose(engine.infer([plain, guided])[1], oracle.actions(guided, layers), **EXACT)


def test_bf16_stays_close_to_fp32(oracle, device):
    engine = Engine(policy_settings("demo", precision="bf16", device=device, compile=device == "cuda"))
    asked = request(engine.policy.spec, 0, guidance=2)
    error = np.abs(engine.infer([asked])[0] - oracle.actions(asked, [2]))
    assert 1e-4 < error.max() < 0.1


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_full_size_smolvla_matches_lerobot(tmp_path, device):
    checkpoint = save_checkpoint(
        tmp_path,
        spread=0,
        vlm_model_name="HuggingFaceTB/SmolVLM2-500M-Video-Instruct",
        load_vlm_weights=True,
        num_vlm_layers=16,
        resize_imgs_with_padding=(512, 512),
        chunk_size=50,
        num_steps=10,
    )
    engine = Engine(PolicySettings(checkpoint=checkpoint, max_batch=2, device=device, precision="fp32"))
    oracle = Oracle(checkpoint)
    plain = request(engine.policy.spec, 0, ((512, 512), (480, 640)))
    guided = request(engine.policy.spec, 2, ((720, 1280), (640, 360)), guidance=2)
    expected = [oracle.actions(plain), oracle.actions(guided, [6, 8, 10])]
    assert_allclose([engine.infer([plain])[0], engine.infer([guided])[0]], expected, **EXACT)
    assert_allclose(engine.infer([plain, guided]), expected, **EXACT)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SetupError, match=r"apt install g\+\+"):
        Engine(policy_settings("demo"))


@given(st.integers(1, 256), st.integers(1, 200), st.data())
def test_every_batch_fits_a_warmed_shape_with_little_padding(max_batch, max_tokens, data):
    shapes = Shapes(max_batch, range(1, 3), max_tokens, can_guide=True)
    rows, tokens = data.draw(st.integers(1, max_batch)), data.draw(st.integers(1, max_tokens))
    shape = shapes.fit(rows, 2, tokens, guided=data.draw(st.booleans()))
    assert shape in set(shapes)
    assert rows <= shape.rows < 1.5 * rows
    assert tokens <= shape.tokens < tokens + 32
