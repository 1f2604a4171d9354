"""GR00T versions before N1.7."""

import json

import pytest

from baton_service.errors import SetupError
from baton_service.policies.checkpoint import Checkpoint
from baton_service.settings import PolicySettings


@pytest.mark.parametrize(
    ("config", "version"),
    [
        ({"model_type": "gr00t_n1"}, "N1"),
        ({"model_type": "gr00t_n1_5", "backbone_cfg": {"eagle_path": "eagle"}}, "N1.5"),
        ({"model_type": "Gr00tN1d6", "model_name": "nvidia/Eagle-Block2A-2B-v2"}, "N1.6"),
        ({"type": "groot", "tokenizer_assets_repo": "lerobot/eagle2hg-processor-groot-n1p5"}, "N1.5"),
        ({"type": "groot", "base_model_path": "nvidia/GR00T-N1.6-3B"}, "N1.6"),
    ],
)
def test_older_version_is_explained(tmp_path, config, version):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=f"expected GR00T N1.7, got GR00T {version} in .* Fine-tune"):
        Checkpoint(PolicySettings(checkpoint=str(tmp_path)))


def test_n1_7_base_is_accepted(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"type": "groot", "base_model_path": "nvidia/GR00T-N1.7-3B"}))
    assert Checkpoint(PolicySettings(checkpoint=str(tmp_path))).config.type == "groot"
