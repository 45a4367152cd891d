"""A linear classifier whose rows are trained a task at a time, and then left alone."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.heads.classifier import Classifier
from engine.heads.prototypes import class_means

RECALL = 0.75
INTRUSION = 0.05


class LinearClassifier(Classifier):
    rows: Tensor
    biases: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.empty(0, width))
        self.register_buffer("biases", torch.empty(0))

    def append(self, rows: Tensor, biases: Tensor) -> None:
        self.rows, self.biases = torch.cat([self.rows, rows.detach()]), torch.cat([self.biases, biases.detach()])

    def learn(self, batches: Iterable[tuple[Tensor, Tensor]], counts: Tensor) -> None:
        """For a task that took no steps: each row points at its class's mean feature.

        Features share a large common part, so a row as long as a trained one would win every image. These are just
        long enough to outscore the earlier rows on RECALL of the task's images.
        """
        features, labels = map(torch.cat, zip(*batches, strict=True))
        rows = F.normalize(class_means([(features, labels)], counts), dim=1)
        if len(self.rows):
            needed = self(features).amax(1) / (features * rows[labels]).sum(1)
            rows = rows * needed.quantile(RECALL).clamp(min=1e-6)
        self.append(rows, rows.new_zeros(len(counts)))

    def level(self, batches: Iterable[tuple[Tensor, Tensor]], classes: int) -> None:
        """For a task that trained the last `classes` rows. Reads its images only if it is the first to do so.

        Rows from `learn` have no bias, and had no trained row to be measured against. They now lose what they share
        with this task's features, become as long as its rows, and take INTRUSION of its images. Their ranking stays.
        """
        rows, biases = self.rows[:-classes], self.biases[:-classes]
        if len(rows) and not biases.any():
            features = torch.cat([features for features, _ in batches])
            common = F.normalize(features.mean(0), dim=0)
            rows -= (rows @ common).mean() * common
            rows *= self.rows[-classes:].norm(dim=1).mean() / rows.norm(dim=1).mean().clamp(min=1e-6)
            scores = self(features)
            biases += (scores[:, -classes:].amax(1) - scores[:, :-classes].amax(1)).quantile(INTRUSION)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.rows, self.biases)
