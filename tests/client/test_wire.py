import contextlib

import msgpack
import msgpack_numpy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from baton_client import Refusal
from baton_client.wire import pack, unpack
from tests.samples import openpi_pack

numeric = arrays.arrays(arrays.integer_dtypes() | arrays.floating_dtypes(), arrays.array_shapes(min_dims=0, min_side=0))
scalars = st.none() | st.integers(-3, 2**63) | st.floats() | st.text("<>fiuOV48,()", max_size=5) | st.binary(max_size=8)
anything = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2)
)


@given(numeric)
def test_arrays_travel_as_openpi_writes_them(array):
    assert pack({"x": array.T}) == openpi_pack({"x": array.T})
    np.testing.assert_array_equal(unpack(pack(array.T)), array.T, strict=True)


def test_numpy_scalars_arrive_as_numbers():
    assert unpack(pack([np.float32(0.5), np.int64(3)])) == [0.5, 3]


def test_object_arrays_travel_in_neither_direction():
    with pytest.raises(TypeError):
        pack(np.array([{}]))
    for packed in (openpi_pack(np.array([{}])), msgpack_numpy.packb(np.array([{}]))):  # the second is a pickle
        assert repr(unpack(packed)) == repr(unpack(pack(unpack(packed)))) == "an object array"


@given(numeric)
def test_arrays_also_arrive_as_msgpack_numpy_writes_them(array):
    np.testing.assert_array_equal(unpack(msgpack_numpy.packb(array.T)), array.T, strict=True)


@settings(max_examples=500)
@given(st.sampled_from(["<f4", "|u1"]) | anything, anything, anything)
def test_a_forged_array_is_refused_or_holds_exactly_its_bytes(dtype, shape, data):
    with contextlib.suppress(Refusal):
        array = unpack(msgpack.packb({b"__ndarray__": True, b"dtype": dtype, b"shape": shape, b"data": data}))
        assert not isinstance(array, np.ndarray) or array.tobytes() == data


@given(numeric, st.data())
def test_a_message_cut_short_is_refused(array, data):
    whole = pack({"state": array})
    with pytest.raises(Refusal):
        unpack(whole[: data.draw(st.integers(0, len(whole) - 1))])
