"""Classification by the cosine to each class's mean feature."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.heads.classifier import Classifier
from engine.heads.cosine import cosine_to_units


def add_by_class(sums: Tensor, rows: Tensor, labels: Tensor) -> None:
    """`sums[labels] += rows` as a product, which is summed in a fixed order, over the few classes in a batch."""
    present, places = labels.unique(return_inverse=True)
    sums[present] += F.one_hot(places, len(present)).to(rows.dtype).T @ rows


def class_means(batches: Iterable[tuple[Tensor, Tensor]], counts: Tensor) -> Tensor:
    sums = None
    for features, labels in batches:
        if sums is None:
            sums = features.new_zeros(len(counts), features.shape[1], dtype=torch.float64)
        add_by_class(sums, features.double(), labels)
    assert sums is not None
    return (sums / counts[:, None]).float()


class Prototypes(Classifier):
    means: Tensor
    units: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.empty(0, width))
        self.register_buffer("units", torch.empty(0, width), persistent=False)

    def learn(self, batches: Iterable[tuple[Tensor, Tensor]], counts: Tensor) -> None:
        self.means = torch.cat([self.means, class_means(batches, counts)])
        self.refresh()

    def refresh(self) -> None:
        self.units = F.normalize(self.means, dim=1)

    def forward(self, features: Tensor) -> Tensor:
        return cosine_to_units(features, self.units)
