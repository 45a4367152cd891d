"""Classification by the cosine to each class's mean feature."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.heads.classifier import Classifier
from engine.heads.cosine import cosine


def class_means(batches: Iterable[tuple[Tensor, Tensor]], classes: int) -> Tensor:
    sums, counts = torch.zeros(()), torch.zeros(())
    for features, labels in batches:
        members = F.one_hot(labels, classes).double()
        sums, counts = sums + members.T @ features.double(), counts + members.sum(0)
    return (sums / counts[:, None]).float()


class Prototypes(Classifier):
    means: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.empty(0, width))

    def learn(self, batches: Iterable[tuple[Tensor, Tensor]], classes: int, count: int) -> None:
        self.means = torch.cat([self.means, class_means(batches, classes)])

    def forward(self, features: Tensor) -> Tensor:
        return cosine(features, self.means)
