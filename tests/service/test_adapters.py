"""LoRA adapters, against LeRobot and peft loading the same directory."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import get_policy_class
from numpy.testing import assert_allclose
from peft import PeftConfig, PeftModel

from baton_service.errors import SetupError
from baton_service.policies.checkpoint import Checkpoint
from baton_service.settings import PolicySettings
from tests.checkpoints import edit_json, edit_tensors, save_checkpoint, save_other
from tests.oracle import EXACT, Oracle, load, request
from tests.service.mock_hub import serve_hub

pytestmark = pytest.mark.usefixtures("small_pi")
FRAME_SIZES = ((48, 80), (48, 80))


def save_adapter(base, directory, config_changes=None, **peft_options):
    """Save what `lerobot-train --policy.path=BASE --peft.*` does, with random values in place of training."""
    torch.manual_seed(1)
    config = PreTrainedConfig.from_pretrained(base)
    vars(config).update(config_changes or {})
    policy = get_policy_class(config.type).from_pretrained(base, config=config)
    wrapper = policy.wrap_with_peft(peft_cli_overrides={"r": 4, "lora_alpha": 12, **peft_options})
    for name, weight in wrapper.named_parameters():
        if weight.requires_grad and "lm_head" not in name:
            weight.data += 0.03 * torch.randn_like(weight)
    wrapper.save_pretrained(directory)
    policy.config.save_pretrained(directory)
    for path in [*Path(base).glob("policy_p*"), *Path(base).glob("tokenizer")]:
        (shutil.copytree if path.is_dir() else shutil.copy)(path, directory / path.name)
    return directory


def get_lerobot_actions(base, adapter, observation):
    """Load `adapter` as LeRobot's `make_policy` does, and run it with the processors that it shares with `base`."""
    oracle, config = Oracle(base), PreTrainedConfig.from_pretrained(adapter)
    if adapter != base:
        config.use_bf16 = False
        base_name = PeftConfig.from_pretrained(adapter).base_model_name_or_path
        policy = get_policy_class(config.type).from_pretrained(base_name, config=config)
        oracle.policy = PeftModel.from_pretrained(policy, adapter).get_base_model().float().eval()
    return oracle.infer(observation) if config.type == "act" else oracle.actions(observation)


def assert_matches_lerobot(base, adapter):
    engine = load(adapter)
    observation = request(engine.policy.spec, 0, FRAME_SIZES)
    expected = get_lerobot_actions(base, adapter, observation)
    assert np.abs(expected - get_lerobot_actions(base, base, observation)).max() > 3e-3
    assert_allclose(engine.infer([observation])[0], expected, **EXACT)
    return engine


@pytest.fixture(scope="module")
def smolvla_base(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def saved_adapter(smolvla_base, tmp_path_factory):
    return save_adapter(smolvla_base, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def adapter(saved_adapter, tmp_path):
    return shutil.copytree(saved_adapter, tmp_path / "outputs/lora")


def edit_adapter_config(adapter, **changes):
    edit_json(adapter / "adapter_config.json", lambda config: config.update(changes))


def get_fingerprint(directory):
    return Checkpoint(PolicySettings(checkpoint=str(directory))).fingerprint()


@pytest.mark.parametrize(
    ("family", "options"),
    [("pi0", {}), ("pi05", {}), ("groot", {"target_modules": ["to_q", "to_v", "q_proj"]})],
)
def test_adapter_runs_on_the_tuned_path(tmp_path, family, options):
    base = save_checkpoint(tmp_path / "base", family)
    engine = assert_matches_lerobot(base, save_adapter(base, tmp_path / "adapter", **options))
    assert engine.policy.guidance_layers


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["q_proj"], "full_training_modules": ["state_proj", "action_out_proj"]},
        {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"v_proj": 2}},
        {"target_modules": ["text_model.embed_tokens", "patch_embedding"], "bias": "all"},
        {"use_dora": True},
        {"init_type": "pissa"},
        {"config_changes": {"num_vlm_layers": 2}},
    ],
    ids=["default", "modules_to_save", "all-linear", "embeddings", "dora", "pissa", "fewer layers than the base"],
)
def test_smolvla_adapter_variants(smolvla_base, tmp_path, options):
    assert_matches_lerobot(smolvla_base, save_adapter(smolvla_base, tmp_path, **options))


def test_groot_adapter_on_a_base_saved_by_nvidias_code(tmp_path):
    base = save_checkpoint(tmp_path / "base", "groot")
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=["to_q", "to_v"])
    nvidia_base = PreTrainedConfig.from_pretrained(base).base_model_path
    edit_adapter_config(adapter, base_model_name_or_path=nvidia_base)
    assert_matches_lerobot(base, adapter)


def test_adapter_on_a_bf16_base_is_merged_in_fp32(tmp_path):
    base = save_checkpoint(tmp_path / "base")
    edit_tensors(base, "model.safetensors", lambda tensors: {name: w.bfloat16() for name, w in tensors.items()})
    assert_matches_lerobot(base, save_adapter(base, tmp_path / "adapter"))


def test_adapter_runs_on_the_fallback_path(tmp_path):
    base = save_other(tmp_path / "base", "act")
    options = {"target_modules": ["linear1"], "full_training_modules": ["action_head"]}
    assert_matches_lerobot(base, save_adapter(base, tmp_path / "adapter", **options))


@pytest.mark.parametrize(
    ("field", "value"),
    [("peft_type", "IA3"), ("init_lora_weights", "pissa_niter_4"), ("layer_replication", [[0, 2]]), ("use_new", True)],
)
def test_unimplemented_variant_stops_the_load(adapter, field, value):
    edit_adapter_config(adapter, **{field: value})
    with pytest.raises(SetupError, match=f"{field}: expected .*merge_and_unload"):
        load(adapter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: dict(list(tensors.items())[1:]), "1 missing"),
        (lambda tensors: {**tensors, "base_model.model.other.lora_A.weight": torch.ones(1)}, "1 unexpected"),
        (lambda tensors: {name: tensor * torch.nan for name, tensor in tensors.items()}, "non-finite"),
        (lambda tensors: {name: tensor[:1] for name, tensor in tensors.items()}, "size mismatch"),
    ],
)
def test_unfit_adapter_tensors_stop_the_load(adapter, change, message):
    edit_tensors(adapter, "adapter_model.safetensors", change)
    with pytest.raises(SetupError, match=f"(?s)does not fit its base.*{message}"):
        load(adapter)


def test_missing_base_names_the_field_to_correct(adapter):
    edit_adapter_config(adapter, base_model_name_or_path="/home/trainer/base")
    with pytest.raises(SetupError, match=r"base_model_name_or_path in .*adapter_config.json.*/home/trainer/base"):
        load(adapter)


def test_base_path_may_be_relative_to_the_trainers_directory(adapter, saved_adapter, smolvla_base, tmp_path):
    shutil.copytree(smolvla_base, tmp_path / "outputs/base")
    edit_adapter_config(adapter, base_model_name_or_path="outputs/base")
    assert get_fingerprint(adapter) == get_fingerprint(saved_adapter)


def test_base_is_downloaded_by_hub_id(adapter, saved_adapter, smolvla_base, tmp_path):
    edit_adapter_config(adapter, base_model_name_or_path="owner/base")
    with serve_hub(tmp_path / "cache") as hub:
        hub.repositories["owner/base"] = Path(smolvla_base)
        assert load(adapter).policy.spec.fingerprint == get_fingerprint(saved_adapter)


@pytest.mark.parametrize("changed", ["base", "adapter", "lora_alpha"])
def test_fingerprint_covers_the_base_and_the_adapter(adapter, saved_adapter, smolvla_base, tmp_path, changed):
    base = shutil.copytree(smolvla_base, tmp_path / "base")
    edit_adapter_config(adapter, base_model_name_or_path=str(base), lora_alpha=6 if changed == "lora_alpha" else 12)
    if changed != "lora_alpha":
        directory = base if changed == "base" else adapter
        edit_tensors(directory, "*model.safetensors", lambda tensors: {name: w + 1 for name, w in tensors.items()})
    assert get_fingerprint(adapter) != get_fingerprint(saved_adapter)
