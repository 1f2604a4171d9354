"""The Triton kernels against their PyTorch definitions: on a GPU, or else in Triton's interpreter."""

import os

import pytest
import torch
from torch.testing import assert_close

from baton_service.kernels import attention, fused, plain
from baton_service.kernels.gated import GatedTiling, linear_gated
from baton_service.kernels.plain import Own, Rope, Shared, Stream
from baton_service.kernels.rows import FP8
from baton_service.kernels.small_matmul import MatmulTiling, multiply
from baton_service.kernels.tiling_table import TILING_TABLE, get_row_bucket

INTERPRETED = "TRITON_INTERPRET" in os.environ
TOLERANCES = {torch.float32: {"atol": 2e-5, "rtol": 1e-4}, torch.bfloat16: {"atol": 2e-2, "rtol": 2e-2}}
pytestmark = [] if INTERPRETED else pytest.mark.gpu


@pytest.fixture(autouse=True)
def _device():
    torch.manual_seed(0)
    with torch.device("cpu" if INTERPRETED else "cuda"):
        yield


@pytest.fixture(params=[torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def dtype(request):
    return request.param


@pytest.mark.parametrize(("centre", "parts", "affine"), [(True, 1, 2), (False, 2, 1), (False, 3, 2), (True, 2, 0)])
def test_norms(dtype, centre, parts, affine):
    stream = Stream(*(torch.randn(2, 3, 720) + 1, torch.randn(2, 3, 720).to(dtype), torch.randn(720))[:parts])
    arguments = (stream, *[*torch.randn(affine, 720), None, None][:2], 1e-6, centre, dtype)
    assert_close(fused.normalise(*arguments), plain.normalise(*arguments), **TOLERANCES[dtype])


@pytest.mark.parametrize(("activation", "gated"), [("silu", True), ("gelu_tanh", True), ("gelu_tanh", False)])
def test_activations(dtype, activation, gated):
    arguments = (3 * torch.randn(2, 3, 4304).to(dtype), activation, gated, dtype)
    assert_close(fused.activate(*arguments), plain.activate(*arguments), **TOLERANCES[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(50, 720, 2048), (2500, 720, 2008), (300, 32, 96)])
@pytest.mark.parametrize(("activation", "gated"), [("silu", True), ("gelu_tanh", True), ("gelu_tanh", False)])
def test_products_with_their_activation(rows, inputs, outputs, activation, gated):
    x, weight = torch.randn(1, rows, inputs).bfloat16(), (torch.randn(2 * outputs, inputs) / inputs**0.5).bfloat16()
    bias = None if gated else torch.randn(2 * outputs).bfloat16()
    expected = plain.linear_activated(x.float(), weight.float(), None if gated else bias.float(), activation, gated)
    assert_close(fused.linear_activated(x, weight, bias, activation, gated).float(), expected, **TOLERANCES[x.dtype])


@pytest.mark.gpu
def test_each_fp8_row_keeps_its_own_range():
    x = (torch.randn(1, 3, 4304) * torch.tensor([[1e-3], [1], [1e3]])).bfloat16()
    values, scales = fused.activate(x, "silu", False, FP8)
    expected = plain.activate(x.float(), "silu", False, torch.float32)
    assert ((values.float() * scales - expected).norm(dim=2) < 0.04 * expected.norm(dim=2)).all()


@pytest.mark.parametrize(("turns", "normed"), [(1, False), (2, True)])
def test_rope(dtype, turns, normed):
    heads, rest = (
        torch.randn(2, 5, 7, 48).to(dtype),
        (5, torch.randn(turns, 5, 48), torch.randn(5, 48) if normed else None),
    )
    expected = plain.rotate(heads, *rest, 1e-6)
    assert_close(fused.rotate(heads.clone(), *rest, 1e-6), expected, **TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("batch", "length", "heads", "kv_heads", "size", "shared", "own"),
    [
        (1, 10, 8, 1, 32, 700, 1),  # keys shared out among splits, one of them all padding
        (1, 10, 2, 1, 16, 520, None),
        (2, 41, 6, 2, 48, 70, 1),
        (2, 70, 2, 2, 40, 0, 2),
        pytest.param(1, 100, 8, 1, 256, 832, 1, marks=pytest.mark.gpu),
        pytest.param(6, 832, 8, 1, 256, 832, None, marks=pytest.mark.gpu),
        pytest.param(32, 100, 15, 5, 64, 177, 1, marks=pytest.mark.gpu),
    ],
)
def test_attention(dtype, batch, length, heads, kv_heads, size, shared, own):
    query, key, value = (
        torch.randn(batch, length, heads + 2 * kv_heads, size).to(dtype).split([heads, kv_heads, kv_heads], 2)
    )
    counts = shared - torch.tensor([150 if shared > 600 else 5, *range(batch - 1)])[:, None]
    prefix = Shared(*torch.randn(batch, shared, 2, kv_heads, size).to(dtype).unbind(2), counts) if shared else None
    among = Own(key, value, (torch.rand(own, length, length) < 0.5) | torch.eye(length).bool()) if own else None
    assert_close(fused.attend(query, prefix, among), plain.attend(query, prefix, among), **TOLERANCES[dtype])


@pytest.fixture
def linear_inputs(dtype):
    """x, weight and bias, with sizes that are not multiples of the tile's."""
    return [part.to(dtype) for part in (torch.randn(2, 37, 208), torch.randn(192, 208) / 14, torch.randn(192))]


SMALL_TILE = MatmulTiling(rows=64, columns=128, depth=64, stages=2)


@pytest.mark.parametrize("split_count", [1, 3])
def test_norm_sums_the_splits_of_a_small_matmul(dtype, linear_inputs, split_count):
    x, rest = torch.randn(2, 37, 192), (None, None, 1e-6, False, dtype)
    partial_sums = multiply(*linear_inputs, SMALL_TILE._replace(splits=split_count))
    expected = plain.normalise(Stream(x, plain.linear(*(part.float() for part in linear_inputs))), *rest)
    assert_close(fused.normalise(Stream(x, partial_sums), *rest), expected, **TOLERANCES[dtype])
    assert_close(Stream(x, partial_sums).total(), expected[0], **TOLERANCES[dtype])


@pytest.mark.parametrize(("activation", "gated"), [("silu", True), ("gelu_tanh", True), ("gelu_tanh", False)])
def test_small_matmul_applies_an_activation(dtype, linear_inputs, activation, gated):
    expected = plain.linear_activated(*(part.float() for part in linear_inputs), activation, gated)
    (actual,) = multiply(*linear_inputs, SMALL_TILE, activation=activation, gated=gated)
    assert_close(actual.float(), expected, **TOLERANCES[dtype])


@pytest.mark.parametrize("position_batch", [1, 2])
def test_small_matmul_applies_rope(dtype, linear_inputs, position_batch):
    rope = Rope(torch.randn(position_batch, 37, 48), head_count=3)
    expected = torch.cat(plain.linear_rotated(*(part.float() for part in linear_inputs), rope), 2).flatten(2)
    assert_close(multiply(*linear_inputs, SMALL_TILE, rope=rope)[0].float(), expected, **TOLERANCES[dtype])


@pytest.mark.parametrize("split_count", [1, 3])
@pytest.mark.parametrize("uses_descriptors", [False, True])
def test_attention_with_an_unmasked_pass(dtype, monkeypatch, split_count, uses_descriptors):
    has_hopper = not INTERPRETED and torch.cuda.get_device_capability()[0] == 9
    tiling = attention.Tiling(64, 32, 4, 2, split_count, 64, uses_descriptors, prefetch=has_hopper)
    monkeypatch.setattr(TILING_TABLE, "get_tiling", lambda site, x: tiling)
    query, key, value = torch.randn(2, 10, 8, 32).to(dtype).split([4, 2, 2], 2)
    shared = Shared(*torch.randn(2, 300, 2, 2, 32).to(dtype).unbind(2), torch.tensor([[300], [150]]))
    own = Own(key, value, torch.ones(1, 10, 10).tril().bool())
    assert_close(fused.attend(query, shared, own), plain.attend(query, shared, own), **TOLERANCES[dtype])


@pytest.mark.gpu
def test_fp8_gated_mlp_applies_both_scales():
    x, weight = torch.randn(1, 300, 256).to(FP8), torch.randn(2 * 208, 256).to(FP8)
    row_scales, weight_scales = 0.5 + torch.rand(300, 1), (0.5 + torch.rand(2 * 208, 1)) / 32
    expected = plain.linear_activated(x.float() * row_scales, weight.float() * weight_scales, None, "silu", True)
    actual = linear_gated(x, weight, "silu", GatedTiling(128, 64, 128, 3), (row_scales, weight_scales))
    assert_close(actual.float(), expected, **TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize(
    ("row_count", "expected"), [(1, 64), (64, 64), (65, 96), (97, 128), (832, 1024), (1536, 1536), (10**5, 16384)]
)
def test_row_buckets(row_count, expected):
    assert get_row_bucket(row_count) == expected
