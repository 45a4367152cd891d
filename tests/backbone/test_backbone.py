"""The one ViT against timm's own forward."""

import pytest
import timm
import torch

from bench.scenario import random_backbone
from engine.backbone.load import load_pretrained
from engine.backbone.vit import FrozenViT
from engine.errors import NacreError
from engine.runtime.device import Runtime
from engine.settings import Hardware
from nacre_kernels.measure import error

CPU = Runtime.choose(Hardware(device="cpu"), "fp16")


def features(pretrained, images):
    with torch.no_grad():
        return FrozenViT(pretrained, CPU)(images)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("vit_tiny_patch16_224", 224),
        ("vit_small_patch32_224", 224),
        ("vit_base_patch16_224", 64),
        ("vit_base_patch16_224_miil", 32),  # no QKV bias
        ("vit_large_patch16_224", 32),
        ("deit_tiny_patch16_224", 224),
        ("deit3_small_patch16_224", 64),
        ("vit_small_patch14_dinov2", 224),
        ("vit_small_patch14_reg4_dinov2", 70),
    ],
)
def test_random_weights(name, size):
    model = random_backbone(name, size).model
    images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    assert error(features(load_pretrained(name, size, model.state_dict()), images), model(images)) < 1e-5


@pytest.mark.parametrize(
    ("name", "size"),
    [("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 224), ("vit_small_patch14_reg4_dinov2.lvd142m", 112)],
)
def test_downloaded_weights(name, size):
    model = timm.create_model(name, pretrained=True, num_classes=0, img_size=size).eval()
    images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    assert error(features(load_pretrained(name, size, None), images), model(images)) < 1e-4


def test_a_pytorch_file_with_a_classifier_gives_the_same_backbone(tmp_path):
    pretrained = load_pretrained("test_vit", None, random_backbone("test_vit").model.state_dict())
    torch.save(pretrained.model.state_dict() | {"head.weight": torch.ones(3, 64)}, tmp_path / "weights.pth")
    assert load_pretrained("test_vit", None, tmp_path / "weights.pth").digest == pretrained.digest


@pytest.mark.parametrize(
    "name",
    [
        "deit_tiny_distilled_patch16_224",
        "swin_tiny_patch4_window7_224",
        "vit_base_patch16_clip_224",  # a LayerNorm before the blocks
        "vit_base_patch16_siglip_224",
        "vit_base_patch16_gap_224",
        "vit_base_patch16_rpn_224",
        "vit_giant_patch14_dinov2",  # SwiGLU
        "vit_tiny_r_s16_p8_224",  # a convolutional stem
        "vit_small_patch16_18x2_224",
    ],
)
def test_other_architectures_are_refused_by_name(name):
    with pytest.raises(NacreError, match=f"--backbone {name}"):
        load_pretrained(name, None, None)
