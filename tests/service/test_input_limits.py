"""Inputs that must cost the service no more than their content does, or that must not leak or be misread."""

import io
import json

import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from typer.testing import CliRunner

from baton_cli.main import app
from baton_client import Refusal
from baton_service.api.dialect import Dialect
from baton_service.api.images import read_frame
from baton_service.config import read_document
from baton_service.mapping import KeyMapping
from tests.samples import PROMPT, observation, spec

PIXELS = observation()["images"]["scene"]


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def test_png_text_is_not_inflated():
    metadata = PngInfo()
    metadata.add_text("comment", "a" * 2_000_000, zip=True)  # Pillow raises if it inflates over 1 MiB
    assert_array_equal(
        read_frame("scene", encode_image(Image.fromarray(PIXELS), "PNG", pnginfo=metadata), spec()), PIXELS
    )


def test_png_palette_is_kept():
    image = Image.fromarray(PIXELS).quantize(16)
    assert_array_equal(read_frame("scene", encode_image(image, "PNG"), spec()), image.convert("RGB"))


def test_progressive_jpeg_has_a_scan_limit():
    data = encode_image(Image.fromarray(PIXELS), "JPEG", progressive=True)
    assert read_frame("scene", data, spec()).shape == PIXELS.shape
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(Refusal, match="at most 64 scans"):
        read_frame("scene", data[:-2] + last_scan * 64 + data[-2:], spec())


def test_three_raw_full_hd_frames_fit_a_socket(client):
    message = observation(size=(1080, 1920))
    message["images"]["unused"] = message["images"]["scene"]
    assert "actions" in client.infer(message)


def test_oversized_socket_message_names_the_limit(client):
    client.socket.send(bytes(64 * 2**20 + 1))
    with pytest.raises(RuntimeError, match="too_large: message: expected at most 67108864 bytes"):
        client.receive()


def test_conflicting_prompt_and_task_are_an_error():
    dialect = Dialect(spec(), KeyMapping())
    assert dialect.read(observation(task=f" {PROMPT}\n"))[2].value == PROMPT
    with pytest.raises(Refusal, match="task: expected the same text as prompt"):
        dialect.read(observation(task="close the drawer"))


def test_json_document_may_escape_an_emoji(tmp_path):
    document = {"robots": {"arm": {"label": "Bay 3 \N{ROBOT FACE}"}}}
    (path := tmp_path / "site.json").write_text(json.dumps(document))
    assert read_document(path) == document


def test_rejected_redis_url_is_not_echoed():
    result = CliRunner().invoke(app, ["serve", "demo", "--redis", "http://:hunter2@127.0.0.1:1"])
    assert "redis: String should match" in result.output
    assert "hunter2" not in result.output


def test_default_admin_token_is_not_sent_to_another_host(monkeypatch):
    monkeypatch.setattr("httpx.Client.request", lambda *_, **__: pytest.fail("a request was sent"))
    unset = dict.fromkeys(("BATON_ADMIN_TOKEN", "BATON_READ_TOKEN", "BATON_DATA_DIR"))
    result = CliRunner().invoke(app, ["robots", "list", "--url", "http://baton.invalid"], env=unset)
    assert "sent only to a loopback address" in result.output
