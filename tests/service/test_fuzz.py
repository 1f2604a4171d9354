"""Generated input, against our decoders and against a replica and admin API of the test's own."""

import asyncio
import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from baton_client import Refusal
from baton_client.wire import pack, unpack
from baton_service.api.observations import Reader, from_json
from tests.network import DEMO, Replica, demo_engine
from tests.samples import observation


def encoded(kind):
    Image.fromarray(observation()["images"]["scene"][:16, :16]).save(file := io.BytesIO(), kind)
    return file.getvalue()


VALID = observation(images={"scene": encoded("JPEG"), "wrist": encoded("PNG")}, baton={"committed": np.zeros((2, 4))})
NAMES = [
    "images",
    "scene",
    "wrist",
    "state",
    "prompt",
    "baton",
    "committed",
    "planned",
    "seed",
    "due_ms",
    "local_risks",
]
leaves = st.one_of(
    st.none(), st.booleans(), st.integers(-(2**63), 2**64 - 1), st.floats(), st.text(max_size=9), st.binary(max_size=9)
)
arrays = st.fixed_dictionaries(
    {
        b"__ndarray__": st.just(True),
        b"dtype": st.sampled_from(
            ["<f4", "|u1", ">f8", "<f2", "<f16", "|b1", "<i8", "f0", "O", "f4,f4", "(9**9**9,)f4"]
        )
        | leaves,
        b"shape": st.lists(st.integers(-2, 4) | st.just(2**62), max_size=4) | leaves,
        b"data": st.sampled_from([0, 4, 8, 16, 32, 64]).flatmap(lambda n: st.binary(min_size=n, max_size=n)) | leaves,
    }
)
values = st.recursive(
    leaves | arrays,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=3),
    max_leaves=8,
)


def read(decode, data):
    """Anything but a Refusal is a crash."""
    with contextlib.suppress(Refusal):
        valid = asyncio.run(Reader(demo_engine().policy).read(decode(data)))
        assert np.isfinite(valid.state).all()
        assert all(image.dtype == np.uint8 and image.shape[2] == 3 for image in valid.images)


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 300)))
@given(st.sampled_from([*NAMES, "images.scene", *(f"baton.{name}" for name in NAMES[6:])]), values)
def test_any_value_in_any_field_is_read_or_refused(path, value):
    field, _, inner = path.partition(".")
    message = {**VALID, field: {**VALID[field], inner: value} if inner else value}
    read(unpack, pack(message))
    with contextlib.suppress(TypeError):
        read(
            from_json,
            json.dumps(
                message, default=lambda array: array.hex() if isinstance(array, bytes) else array.tolist()
            ).encode(),
        )


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 300)))
@given(st.lists(st.tuples(st.integers(0, len(pack(VALID)) - 1), st.integers(0, 255)), min_size=1, max_size=4))
def test_any_damage_to_a_message_is_read_or_refused(flips):
    data = bytearray(pack(VALID))
    for index, byte in flips:
        data[index] = byte
    read(unpack, bytes(data))


@pytest.mark.parametrize("inner", [{}, [], 0])
def test_millions_of_small_values_are_refused_before_they_are_built(inner):
    many = [[inner] * 2000] * 2000
    for decode, data in ((unpack, msgpack.packb(many)), (from_json, json.dumps(many).encode())):
        with pytest.raises(Refusal, match="65536 values"):
            decode(data)


@pytest.mark.parametrize("schema", ["/admin/openapi.json", "/openapi.json"])
def test_schemathesis_finds_no_server_error_and_no_reply_outside_the_schema(redis_server, tmp_path, schema):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with Replica(demo_engine(), DEMO, redis_server.url) as replica:
        url = replica.url.replace("ws", "http")
        options = {
            "checks": checks,
            "seed": 0,
            "max-examples": os.environ.get("FUZZ_EXAMPLES", 5),
            "phases": "examples,fuzzing,stateful" if "FUZZ_EXAMPLES" in os.environ else "examples,fuzzing",
        }
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            url + schema,
            "--url",
            url + schema.removesuffix("/openapi.json"),
        ]
        command += [f"--{name}={value}" for name, value in options.items()] + ["-H", "Authorization: Bearer token"]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert " passed" in result.stdout
