"""The model's size against the paper's, and the encoders."""

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from transformers import ViTConfig, ViTModel

from baton_ulap import Sizes, TrainingError, Variant, load_encoder
from baton_ulap.encoders import Encoder
from baton_ulap.model import Ulap
from tests.samples import spec


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def paper(views, steps, state, tasks, instructions=None, **variant):
    policy, variant = spec(state_dim=state, action_dim=7, executed_steps=steps), Variant(horizon=steps, **variant)
    manifest = variant.manifest(policy, list(map(str, range(tasks))), dict.fromkeys("abc"[:views], (224, 224)))
    return Ulap(manifest, Sizes(), (49, 192), variant.anchors(policy), instructions)


def test_the_parameter_counts_are_the_papers():
    model = paper(views=2, steps=5, state=8, tasks=1)
    assert count(model) == 1_862_151  # appendix B.5
    assert [round(count(model.scene), -3), *(round(count(part), -2) for part in (model.motion, model.head))] == [
        *(1_422_000, 350_800, 89_400)  # figure 2
    ]
    assert count(paper(views=2, steps=7, state=8, tasks=10, previous_frames=True)) == 1_871_815  # B.2
    embedded = paper(views=3, steps=16, state=9, tasks=24, instructions=torch.zeros(24, 1024))
    assert count(embedded) == pytest.approx(2_118_791, rel=0.002)  # B.3, which does not give the embeddings' width


@pytest.mark.parametrize("views", [1, 3])
def test_every_view_counts(views):
    model, seen = paper(views, 5, 8, 1), torch.randn(1, views, 49, 192, requires_grad=True)
    model(seen, torch.randn(1, 8), torch.randn(1, 5, 7), torch.zeros(1).long())[0].sum().backward()
    assert seen.grad.abs().sum(3).all()


def test_theias_file_gives_the_features_of_its_own_class(tmp_path):
    config = ViTConfig(hidden_size=192, num_attention_heads=3, intermediate_size=768)
    theirs = ViTModel(config).eval()
    for parameter in theirs.parameters():
        parameter.data += torch.randn_like(parameter) * 0.02
    theirs.save_pretrained(tmp_path)
    weights = {f"backbone.model.{name}": w.clone() for name, w in load_file(tmp_path / "model.safetensors").items()}
    save_file(weights | {"translator.head": torch.zeros(1)}, tmp_path / "model.safetensors")
    encoder, images = load_encoder(f"theia:{tmp_path}"), torch.rand(1, 3, 224, 224)
    patches = theirs(images * 2 - 1).last_hidden_state[:, 1:].unflatten(1, (7, 2, 7, 2))
    torch.testing.assert_close(encoder(images), patches.mean((2, 4)).flatten(1, 2), atol=1e-4, rtol=0)
    assert round(count(encoder), -4) == 5_520_000


@pytest.mark.parametrize(
    ("name", "width"), [("resnet18", 512), ("swin_tiny_patch4_window7_224", 768), ("test_vit", 64)]
)
def test_any_layout_of_timm_model_gives_at_most_49_tokens(name, width):
    model = timm.create_model(name, num_classes=0)
    encoder = Encoder(name, model, model.pretrained_cfg["input_size"][1:])
    assert encoder(torch.rand(2, 3, *encoder.image_size)).shape == (2, 49, width)


def test_an_unknown_encoder_is_named():
    with pytest.raises(TrainingError, match="encoder: cannot use 'no_such_net'"):
        load_encoder("no_such_net")
