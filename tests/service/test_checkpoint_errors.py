"""A checkpoint that cannot be served says why, and what to do."""

import json
import re
import shutil

import pytest

from baton_service.demo import POLICY
from baton_service.errors import SetupError
from baton_service.policies.loading import load_policy
from baton_service.settings import PolicySettings
from tests.checkpoints import edit_json
from tests.service.mock_hub import serve_hub


@pytest.fixture(autouse=True)
def hub(tmp_path_factory):
    with serve_hub(tmp_path_factory.mktemp("hub-cache")) as server:
        yield server


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(POLICY, tmp_path / "checkpoints/000100/pretrained_model")


def load(name):
    return load_policy(PolicySettings(checkpoint=str(name), device="cpu"))


def set_tokenizer_name(checkpoint, name):
    def edit(pipeline):
        (step,) = (step for step in pipeline["steps"] if step.pop("artifacts", None))
        step["config"]["tokenizer_name"] = name

    edit_json(checkpoint / "policy_preprocessor.json", edit)


def set_backbone_name(checkpoint, name):
    edit_json(checkpoint / "config.json", lambda config: config.update(vlm_model_name=name))


@pytest.mark.parametrize("set_name", [set_tokenizer_name, set_backbone_name])
def test_gated_model(checkpoint, set_name):
    set_name(checkpoint, "gated/paligemma")
    with pytest.raises(SetupError, match=r"^gated/paligemma is gated.*licence.*hf auth login"):
        load(checkpoint)


@pytest.mark.parametrize("set_name", [set_tokenizer_name, set_backbone_name])
@pytest.mark.parametrize(
    ("path", "ending"),
    [
        ("/home/trainer/SmolVLM2", "hub id"),
        (r"C:\models\SmolVLM2", "hub id"),
        ("/scratch/hub/models--HuggingFaceTB--SmolVLM2/snapshots/7b37", "hub id, HuggingFaceTB/SmolVLM2"),
    ],
)
def test_path_from_the_training_machine(checkpoint, set_name, path, ending):
    set_name(checkpoint, path)
    with pytest.raises(SetupError, match=f"^the checkpoint .* from {re.escape(path)}, .*training machine.*{ending}$"):
        load(checkpoint)


@pytest.mark.parametrize(
    "files",
    [
        {"params/manifest.ocdbt": "", "assets/droid/norm_stats.json": "{}"},
        {"config.json": json.dumps({"action_horizon": 10, "paligemma_variant": "gemma_2b"})},
    ],
    ids=["jax", "pytorch"],
)
def test_openpi_checkpoint(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    with pytest.raises(SetupError, match=r"is an openpi checkpoint.*upstream"):
        load(tmp_path)


def test_training_output_directory_lists_its_checkpoints(checkpoint, tmp_path):
    (tmp_path / "checkpoints/last").symlink_to("000100")
    with pytest.raises(
        SetupError, match=f"subdirectories.*: {checkpoint}, {tmp_path}/checkpoints/last/pretrained_model$"
    ):
        load(tmp_path)


def test_hub_repository_lists_its_checkpoints_without_downloading_them(hub, checkpoint, tmp_path):
    hub.repositories["owner/runs"] = tmp_path
    with pytest.raises(SetupError, match=r"subdirectories.*: owner/runs/checkpoints/000100/pretrained_model$"):
        load("owner/runs")
    assert set(hub.requested_files) == {"config.json"}


def test_hub_subdirectory_is_downloaded_alone(hub, checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path / "other")
    hub.repositories["owner/runs"] = tmp_path
    assert load("owner/runs/checkpoints/000100/pretrained_model").spec == load(POLICY).spec
    assert all(name.startswith("checkpoints/") for name in hub.requested_files)


@pytest.mark.parametrize("name", ["config.json", "policy_postprocessor.json", "tokenizer/tokenizer_config.json"])
@pytest.mark.parametrize(("encoding", "cause"), [("utf-8-sig", "UTF-8 with a byte order mark"), ("utf-16", "UTF-16")])
def test_json_in_another_encoding(checkpoint, name, encoding, cause):
    (checkpoint / name).write_text((checkpoint / name).read_text(), encoding)
    with pytest.raises(SetupError, match=f"{name}: expected UTF-8, got {cause}"):
        load(checkpoint)


@pytest.mark.parametrize("pattern", ["model.safetensors", "policy_pre*.safetensors", "policy_preprocessor.json"])
def test_truncated_file(checkpoint, pattern):
    (path,) = checkpoint.glob(pattern)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(SetupError, match=f"{path.name}.*copy it again"):
        load(checkpoint)


def test_git_lfs_pointer(checkpoint):
    (checkpoint / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\nsize 1\n")
    with pytest.raises(SetupError, match=r"model\.safetensors.*git lfs pull"):
        load(checkpoint)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"num_steps": 0}, "num_steps in .*expected at least 1, got 0"), ({"n_action_steps": 99}, "99.*n_action_steps")],
)
def test_invalid_config_value(checkpoint, changes, message):
    edit_json(checkpoint / "config.json", lambda config: config.update(changes))
    with pytest.raises(SetupError, match=message):
        load(checkpoint)
