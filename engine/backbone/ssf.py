"""SSF (Lian et al., 2022): a scale and a shift per channel after the patch embedding, each linear layer and LayerNorm.

`FrozenViT` folds every LayerNorm into the next layer, which leaves no place for a gradient to reach them. So they
train on a pass that keeps the layers apart; once frozen, they fold into an ordinary `FrozenViT` and cost nothing.
"""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine.backbone.patches import Pixels, SomePatches
from engine.backbone.vit import FrozenViT
from nacre_kernels.linear import dense
from nacre_kernels.pair import Pair
from nacre_kernels.prefix_attention import prefix_attention

SPREAD = 0.02


def _layers(model: nn.Module) -> dict[str, Any]:
    kinds = nn.Conv2d, nn.Linear, nn.LayerNorm
    return {path.replace(".", "_"): layer for path, layer in model.named_modules() if isinstance(layer, kinds)}


class Ssf(nn.Module):
    def __init__(self, vit: FrozenViT) -> None:
        super().__init__()
        self.affines = nn.ParameterDict()  # by layer: its scale and its shift, [2, channels]
        for name, layer in _layers(vit.pretrained.model).items():
            self.affines[name] = torch.tensor([[1.0], [0.0]]) + SPREAD * torch.randn(2, len(layer.weight))

    @torch.no_grad()
    def folded_into(self, vit: FrozenViT) -> FrozenViT:
        model = copy.deepcopy(vit.pretrained.model)
        for name, layer in _layers(model).items():
            scale, shift = self.affines[name].to(layer.weight)
            layer.weight.movedim(0, -1).mul_(scale)
            layer.bias = nn.Parameter(shift.clone() if layer.bias is None else layer.bias * scale + shift, False)
        return FrozenViT(dataclasses.replace(vit.pretrained, model=model), vit.runtime)


def _affine(x: Tensor, affine: Tensor) -> Tensor:
    return x * affine[0] + affine[1]


def _run_block(
    stream: Tensor, weights: Mapping[str, Tensor], affines: Mapping[str, Tensor], heads: int, eps: float,
    queries: int | None, fused: bool,
) -> Tensor:  # fmt: skip
    dtype = weights["attn_qkv_weight"].dtype

    def norm(name: str, x: Tensor) -> Tensor:
        x = F.layer_norm(x, x.shape[-1:], weights[f"{name}_weight"], weights[f"{name}_bias"], eps)
        return _affine(x, affines[name])

    def linear(name: str, x: Tensor) -> Tensor:
        return _affine(dense(x.to(dtype), weights[f"{name}_weight"], weights.get(f"{name}_bias")), affines[name])

    qkv = linear("attn_qkv", norm("norm1", stream)).to(dtype)
    mixed = prefix_attention(Pair(qkv), None, heads, queries, fused).new
    stream = stream[:, :queries] + linear("attn_proj", mixed) * weights.get("ls1_gamma", 1)
    hidden = F.gelu(linear("mlp_fc1", norm("norm2", stream)))
    return stream + linear("mlp_fc2", hidden) * weights.get("ls2_gamma", 1)


class UnfoldedViT:
    """The pass that SSF trains on."""

    def __init__(self, vit: FrozenViT) -> None:
        model, device = vit.pretrained.model, vit.runtime.device
        self.vit, self.names = vit, list(_layers(model.blocks[0]))
        self.positions = vit.positions - model.patch_embed.proj.bias.to(device)  # the bias is scaled, these are not
        self.blocks: list[dict[str, Tensor]] = [{} for _ in model.blocks]
        for weights, block in zip(self.blocks, model.blocks, strict=True):
            for path, tensor in block.state_dict().items():
                dtype = vit.runtime.dtype if path.startswith(("attn", "mlp")) else torch.float32
                weights[path.replace(".", "_")] = tensor.to(device, dtype)
        self._block = vit.runtime.compile(_run_block)

    def embed(self, images: Pixels) -> tuple[Tensor, Tensor]:
        """The stream, and what each of its patches holds of the position embedding."""
        stream, positions = self.vit.embed(images), self.positions
        if isinstance(images, SomePatches):
            return stream, positions[0, images.chosen(positions.shape[1])]
        return stream, positions.expand(len(stream), -1, -1)

    def feature(self, stream: Tensor, positions: Tensor, ssf: Ssf) -> Tensor:
        vit, affines = self.vit, ssf.affines
        leading, patches = stream.tensor_split([vit.leading.shape[1]], dim=1)
        patches = _affine(patches - positions, affines["patch_embed_proj"]) + positions
        stream = torch.cat([leading, patches], dim=1)
        for n, (weights, block) in enumerate(zip(self.blocks, vit.blocks, strict=True)):
            own = {name: affines[f"blocks_{n}_{name}"] for name in self.names}
            queries = 1 if n == vit.depth - 1 else None
            stream = self._block(stream, weights, own, block.heads, block.eps, queries, block.kernels.prefix_attention)
        return _affine(vit.final_norm(stream[:, 0]), affines["norm"])
