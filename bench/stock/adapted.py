"""The methods that train adapters, VPT or SSF through the cosine head alone: RanPAC, APER and EASE."""

import torch.nn.functional as F
from torch import Tensor, nn

from bench.stock.base import Stock, cos


class StockCosine(Stock):
    def build(self) -> None:
        self.scale, self.rows = self.parameter("head.scale"), self.parameter("head.rows")

    def adapted(self, images: Tensor, training: bool = False) -> Tensor:
        return self(images, dropout=training)[0]

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.scale * cos(self.adapted(images, training=True), self.rows), labels)


class StockAdapter(StockCosine):
    """The first task of RanPAC and of APER's adapter."""

    def build(self) -> None:
        if self.settings.adapter != "none":
            self.load_adapters("adapters.", trains=self.task == 0)
        super().build()


class StockEase(StockCosine):
    def build(self) -> None:
        self.load_adapters(f"adapters.{self.task}.", trains=True)
        super().build()


class StockVpt(StockCosine):
    """Deep with a row of prompts for each block, shallow with one."""

    def build(self) -> None:
        self.prompts = self.parameter("prompts")
        super().build()

    def adapted(self, images: Tensor, training: bool = False) -> Tensor:
        return self(images, prompts=self.prompts)[0]


class ScaleAndShift(nn.Module):
    def __init__(self, layer: nn.Module, affine: nn.Parameter) -> None:
        super().__init__()
        self.layer, self.affine = layer, affine

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) * self.affine[0] + self.affine[1]


class StockSsf(StockCosine):
    def build(self) -> None:
        layers = ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2")
        for path in ["norm", *(f"blocks.{n}.{layer}" for n in range(len(self.vit.blocks)) for layer in layers)]:
            affine = self.parameter("ssf.affines." + path.replace(".", "_"))
            self.vit.set_submodule(path, ScaleAndShift(self.vit.get_submodule(path), affine))
        patches = self.vit.patch_embed  # its `norm` is an identity, which sees the channels last
        patches.norm = ScaleAndShift(patches.norm, self.parameter("ssf.affines.patch_embed_proj"))
        super().build()
