"""A linear classifier whose rows are trained a task at a time, and then left alone."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.heads.classifier import Classifier
from engine.heads.prototypes import class_means

RECALL = 0.75


class LinearClassifier(Classifier):
    rows: Tensor
    biases: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.empty(0, width))
        self.register_buffer("biases", torch.empty(0))

    def append(self, rows: Tensor, biases: Tensor) -> None:
        self.rows, self.biases = torch.cat([self.rows, rows.detach()]), torch.cat([self.biases, biases.detach()])

    def learn(self, batches: Iterable[tuple[Tensor, Tensor]], classes: int, count: int) -> None:
        """For a task that took no steps: each row points at its class's mean feature.

        Features share a large common part, so a row as long as a trained one would win every image. These are just
        long enough to outscore the earlier rows on RECALL of the task's images.
        """
        features, labels = map(torch.cat, zip(*batches, strict=True))
        rows = F.normalize(class_means([(features, labels)], classes), dim=1)
        if len(self.rows):
            needed = self(features).amax(1) / (features * rows[labels]).sum(1)
            rows = rows * needed.quantile(RECALL).clamp(min=1e-6)
        self.append(rows, rows.new_zeros(classes))

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.rows, self.biases)
