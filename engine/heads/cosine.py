"""The head that prompts and adapters are trained through."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def cosine(features: Tensor, rows: Tensor) -> Tensor:
    return cosine_to_units(features, F.normalize(rows, dim=1))


def cosine_to_units(features: Tensor, units: Tensor) -> Tensor:
    """For rows that are normalised once, not for every batch."""
    return F.normalize(features, dim=1) @ units.T


def cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    return (weights * F.cross_entropy(logits, labels, reduction="none")).sum()


class CosineHead(nn.Module):
    """Logits s·cos(x, w_c) over the current task's classes. The scale s carries over between tasks."""

    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.rows = nn.Parameter(torch.empty(0, 0))

    def renew(self, classes: int, width: int) -> None:
        self.rows = nn.Parameter(torch.empty(classes, width).uniform_(-(width**-0.5), width**-0.5))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * cosine(features, self.rows)
