"""Nacre's own method, with the low-rank changes as LoRA is usually written: two more products beside each layer."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from bench.stock.base import Stock, cos


class Lora(nn.Module):
    """`shift` is that of the LayerNorm before the layer, which the change does not read."""

    def __init__(self, layer: nn.Module, shift: Tensor | float) -> None:
        super().__init__()
        self.layer, self.shift = layer, shift
        self.factors: tuple[Tensor, ...] = ()

    def forward(self, x: Tensor) -> Tensor:
        down, up = self.factors
        return self.layer(x) + F.linear(F.linear(x - self.shift, down), up)


class StockNacre(Stock):
    def build(self) -> None:
        self.rows = self.parameter("rows")
        names = (f"changes.{layer}.{factor}" for layer in ("qkv", "fc1", "fc2") for factor in ("down", "up"))
        self.factors = nn.ParameterList(map(self.parameter, names))
        for block in self.vit.blocks:
            block.attn.qkv = Lora(block.attn.qkv, block.norm1.bias)
            block.mlp.fc1, block.mlp.fc2 = Lora(block.mlp.fc1, block.norm2.bias), Lora(block.mlp.fc2, 0.0)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        block: Any
        for block, *factors in zip(self.vit.blocks, *(factor.unbind() for factor in self.factors), strict=True):
            for n, layer in enumerate((block.attn.qkv, block.mlp.fc1, block.mlp.fc2)):
                layer.factors = tuple(factors[2 * n : 2 * n + 2])
        cosines = cos(self(images)[0], self.rows)
        return F.cross_entropy(16 * (cosines - 0.1 * F.one_hot(labels, len(self.rows))), labels)
