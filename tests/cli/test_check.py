import base64
import io
import json

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from baton_cli.main import app
from tests.checkpoints import save_nvidia_folder, save_other
from tests.samples import observation, openpi_pack

RED = np.full((32, 64, 3), (255, 0, 0), np.uint8)


def check(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False, env={"COLUMNS": "200"})


def png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


def test_it_says_what_a_robot_must_send():
    said = check(
        "demo", "--camera", "[b]front=scene", "--optional-camera", "wrist", "--steps", 5, "--guidance", 0.5
    ).stdout
    for part in ("images.[b]front", "any size; optional", "4 numbers", "at most 48 tokens", "λ = 0.5 in layers 2"):
        assert part in said


@pytest.mark.parametrize("form", ["json", "msgpack", "file"])
def test_it_saves_images_as_the_model_sees_them(tmp_path, form):
    message, path = observation(images={"scene": RED, "wrist": RED}), tmp_path / "sent"
    listed = {
        **message,
        "state": [0] * 4,
        "images": dict.fromkeys(message["images"], base64.b64encode(png(RED)).decode()),
    }
    path.write_bytes(
        {"json": json.dumps(listed).encode("utf-8-sig"), "msgpack": openpi_pack(message), "file": png(RED)}[form]
    )
    given = ("--image", f"scene={path}") if form == "file" else ("--observation", path)
    seen = np.array(
        Image.open(json.loads(check("demo", *given, "--out", tmp_path, "--json").stdout)["images"]["scene"])
    )
    assert not seen[:32].any()  # SmolVLA pads at the top
    assert np.array_equal(seen[32:], RED)


def test_it_refuses_what_the_service_would(tmp_path):
    def refusal(*arguments, **fields):
        (tmp_path / "sent").write_bytes(openpi_pack(observation(**fields)))
        result = check(*arguments, "--observation", tmp_path / "sent", "--out", tmp_path)
        assert result.exit_code == 1
        return result.output

    assert "baton.guidance: expected at most 3, got 4" in refusal("demo", "--max-guidance", 3, baton={"guidance": 4})
    assert "the cameras ['scene']" in refusal("demo", "--optional-camera", "wrist", images={"wrist": RED})
    assert "embodiment: expected one of" in refusal(save_nvidia_folder(tmp_path / "groot"))
    act, frame = save_other(tmp_path / "act", "act"), np.zeros((96, 160, 3), np.uint8)
    fitting = {"state": [0] * 6, "images": {"wrist": frame, "top": frame}}
    assert "expected 0, as this policy has no ACG" in refusal(act, **fitting, baton={"guidance": 1})
    assert "cannot continue actions" in refusal(act, **fitting, baton={"committed": [[0] * 5]})
    stretched = {**fitting, "images": {"wrist": frame, "top": RED}}
    assert "images.top: expected the aspect ratio of 48 by 80, as in training, got 32 by 64" in refusal(
        act, **stretched
    )
