"""`--weights` files as training scripts save them."""

import argparse
import fractions

import numpy as np
import pytest
import torch

from bench.scenario import random_backbone
from engine import NacreError
from engine.backbone.load import load_pretrained

STATE = random_backbone("test_vit").model.state_dict()
OTHER = {name: tensor + 1 for name, tensor in STATE.items()}


def under(prefix, state=STATE):
    return {prefix + name: tensor for name, tensor in state.items()}


def loaded(path):
    return load_pretrained("test_vit", None, path).model.state_dict()


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"model_state_dict": STATE, "epoch": 3, "loss": torch.tensor(0.2)},
        {"state_dict": under("model.") | {"criterion.weight": torch.ones(3)}, "optimizer_states": [{"lr": 0.1}]},
        {"student": under("module.backbone.", OTHER), "teacher": under("backbone.")},
        {"state_dict": OTHER, "state_dict_ema": STATE, "args": argparse.Namespace(lr=0.1)},
        {"model": under("_orig_mod.module."), "accuracy": np.float32(0.9), "step": np.int64(4)},
        {"best": STATE, "last": STATE},
    ],
    ids=["tutorial", "lightning", "dino", "timm", "compiled, with NumPy's scalars", "twice the same"],
)
def test_the_vit_is_found(tmp_path, checkpoint):
    torch.save(checkpoint, tmp_path / "weights.ckpt")
    torch.testing.assert_close(loaded(tmp_path / "weights.ckpt"), STATE, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        ({"best": STATE, "last": OTHER}, r"a ViT as best\.\* and another as last\.\*"),
        ({"state_dict": STATE, "share": fractions.Fraction(1, 3)}, "holds a fractions.Fraction"),
        ({"epoch": 3}, "does not fit"),
    ],
)
def test_what_is_unclear_or_unsafe_is_refused(tmp_path, checkpoint, message):
    torch.save(checkpoint, tmp_path / "weights.pth")
    with pytest.raises(NacreError, match=message):
        loaded(tmp_path / "weights.pth")


def test_googles_npz(tmp_path):
    """Flax keeps kernels as [inputs, outputs], with the heads as an axis of their own."""
    model = random_backbone("test_vit").model
    state, width, heads = {k: v.numpy() for k, v in STATE.items()}, model.embed_dim, model.blocks[0].attn.num_heads
    arrays = {
        "embedding/kernel": state["patch_embed.proj.weight"].transpose(2, 3, 1, 0),
        "embedding/bias": state["patch_embed.proj.bias"],
        "cls": state["cls_token"],
        "Transformer/posembed_input/pos_embedding": state["pos_embed"],
    }
    norms = {"Transformer/encoder_norm": "norm"}
    for n in range(len(model.blocks)):
        theirs, ours = f"Transformer/encoderblock_{n}", f"blocks.{n}"
        norms |= {f"{theirs}/LayerNorm_0": f"{ours}.norm1", f"{theirs}/LayerNorm_2": f"{ours}.norm2"}
        attention = f"{theirs}/MultiHeadDotProductAttention_1"
        for k, part in enumerate(("query", "key", "value")):
            arrays[f"{attention}/{part}/kernel"] = state[f"{ours}.attn.qkv.weight"].T.reshape(width, 3, heads, -1)[:, k]
            arrays[f"{attention}/{part}/bias"] = state[f"{ours}.attn.qkv.bias"].reshape(3, heads, -1)[k]
        arrays[f"{attention}/out/kernel"] = state[f"{ours}.attn.proj.weight"].T.reshape(heads, -1, width)
        arrays[f"{attention}/out/bias"] = state[f"{ours}.attn.proj.bias"]
        for k in range(2):
            arrays[f"{theirs}/MlpBlock_3/Dense_{k}/kernel"] = state[f"{ours}.mlp.fc{k + 1}.weight"].T
            arrays[f"{theirs}/MlpBlock_3/Dense_{k}/bias"] = state[f"{ours}.mlp.fc{k + 1}.bias"]
    for theirs, ours in norms.items():
        arrays |= {f"{theirs}/scale": state[f"{ours}.weight"], f"{theirs}/bias": state[f"{ours}.bias"]}
    np.savez(tmp_path / "ViT.npz", **arrays)
    torch.testing.assert_close(loaded(tmp_path / "ViT.npz"), STATE, rtol=0, atol=0)
