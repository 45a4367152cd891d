"""Bottleneck adapters beside each block's MLP."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine.backbone.chance import draws
from nacre_kernels.mlp import MlpWeights

BOTTLENECK = 64
SCALE = 0.1
DROPOUT = 0.1


class AdapterWeights(NamedTuple):
    down: Tensor
    down_bias: Tensor
    up: Tensor
    up_bias: Tensor

    def __call__(self, stream: Tensor, keys: Tensor | None, dtype: torch.dtype) -> Tensor:
        """`keys`, one per image, turn dropout on."""
        down, down_bias, up, up_bias = (tensor.to(dtype) for tensor in self)
        hidden = F.relu(F.linear(stream.to(dtype), down, down_bias))
        if keys is not None:
            hidden = hidden * survivors(keys, hidden.shape[1]) / (1 - DROPOUT)
        return F.linear(SCALE * hidden, up, SCALE * up_bias)

    def merged_into(self, mlp: MlpWeights) -> MlpWeights:
        """The MLP with this adapter as extra hidden units."""
        down = self.down.to(mlp.up.dtype)
        return MlpWeights(
            torch.cat([mlp.up, down]),
            torch.cat([mlp.up_bias, self.down_bias.to(down.dtype)]),
            torch.cat([mlp.down, (SCALE * self.up.T).to(down.dtype)]),
            (mlp.down_bias + SCALE * self.up_bias).to(down.dtype),
            down.float().sum(1),
        )


def survivors(keys: Tensor, tokens: int) -> Tensor:
    """Dropout's mask [images, tokens, BOTTLENECK]."""
    return draws(keys, tokens * BOTTLENECK).unflatten(1, (tokens, BOTTLENECK)) >= int(DROPOUT * 2**32)


class Adapters(nn.Module):
    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(nn.Linear(width, BOTTLENECK) for _ in range(depth))
        self.up = nn.ModuleList(nn.Linear(BOTTLENECK, width) for _ in range(depth))
        for name, parameter in self.named_parameters():
            if name.startswith("up") or name.endswith("bias"):
                nn.init.zeros_(parameter)

    def weights(self) -> list[AdapterWeights]:
        return [
            AdapterWeights(*down.parameters(), *up.parameters()) for down, up in zip(self.down, self.up, strict=True)
        ]
