"""Low-rank changes (LoRA; Hu et al., 2022) to each block's `qkv`, `fc1` and `fc2`.

They are stated on timm's layers: up·down joins the weight, and reads the LayerNorm's scale but not its shift.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nacre_kernels.low_rank import LowRank


class BlockChanges(NamedTuple):
    """As `BlockWeights` has them: with the LayerNorms' scales and the LayerScale folded in."""

    qkv: LowRank
    fc1: LowRank
    fc2: LowRank


class LayerChanges(nn.Module):
    """One layer's, in all blocks."""

    input_scale: Tensor
    output_scale: Tensor

    def __init__(self, layers: list[nn.Linear], rank: int, norms: list[Any], scales: list[Any]) -> None:
        super().__init__()
        depth, (outputs, inputs) = len(layers), layers[0].weight.shape
        self.down = nn.Parameter(torch.empty(depth, rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.up = nn.Parameter(torch.zeros(depth, outputs, rank))
        before = [getattr(norm, "weight", torch.ones(inputs)) for norm in norms]
        after = [getattr(scale, "gamma", torch.ones(outputs)) for scale in scales]
        self.register_buffer("input_scale", torch.stack(before).detach()[:, None, :], persistent=False)
        self.register_buffer("output_scale", torch.stack(after).detach()[:, :, None], persistent=False)

    def folded(self) -> list[LowRank]:
        return list(map(LowRank, (self.down * self.input_scale).unbind(), (self.up * self.output_scale).unbind()))

    @torch.no_grad()
    def move_towards(self, other: "LayerChanges", share: float) -> None:
        """Becomes the matrices of its own rank that are nearest to (1 - share)·self + share·other."""
        rank = self.down.shape[1]
        # On the host, where small factorisations are quicker, and come out the same on every rank.
        left, left_rest = torch.linalg.qr(torch.cat([(1 - share) * self.up, share * other.up], 2).cpu())
        right, right_rest = torch.linalg.qr(torch.cat([self.down, other.down], 1).mT.cpu())
        u, values, vh = torch.linalg.svd(left_rest @ right_rest.mT, full_matrices=False)
        self.up.copy_(left @ (u[:, :, :rank] * values[:, None, :rank]))
        self.down.copy_(vh[:, :rank] @ right.mT)


class Changes(nn.Module):
    """All zero at first."""

    def __init__(self, blocks: Any, rank: int) -> None:
        super().__init__()
        rank, none = min(rank, blocks[0].attn.qkv.in_features), [None] * len(blocks)
        self.qkv = LayerChanges([b.attn.qkv for b in blocks], rank, [b.norm1 for b in blocks], none)
        self.fc1 = LayerChanges([b.mlp.fc1 for b in blocks], rank, [b.norm2 for b in blocks], none)
        self.fc2 = LayerChanges([b.mlp.fc2 for b in blocks], rank, none, [b.ls2 for b in blocks])

    def by_block(self) -> list[BlockChanges]:
        return list(map(BlockChanges, self.qkv.folded(), self.fc1.folded(), self.fc2.folded()))

    def move_towards(self, other: "Changes", share: float) -> None:
        for mine, theirs in zip((self.qkv, self.fc1, self.fc2), (other.qkv, other.fc1, other.fc2), strict=True):
            mine.move_towards(theirs, share)
