"""EASE's classifier: a prototype for every class in every task's subspace."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.heads.classifier import Classifier
from engine.heads.cosine import cosine
from engine.heads.prototypes import class_means

OTHERS = 0.1  # the weight of all other subspaces together, beside 1 for a class's own


class SubspacePrototypes(Classifier):
    """Takes features [batch, tasks * width]: one subspace after another."""

    means: Tensor  # [classes, tasks, width]
    owners: Tensor  # each class's task

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.empty(0, 0, width))
        self.register_buffer("owners", torch.empty(0, dtype=torch.long))

    def learn(self, batches: Iterable[tuple[Tensor, Tensor]], classes: int, count: int) -> None:
        _, task, width = self.means.shape
        measured = class_means(batches, classes).view(classes, task + 1, width)
        means = torch.cat([F.pad(self.means, (0, 0, 0, 1)), measured])
        self.owners = torch.cat([self.owners, self.owners.new_full((classes,), task)])
        # Task i's images are gone by the time that subspace j > i exists. The classes from task j on were measured in
        # both, so their likeness to each old class in subspace i says how to mix their prototypes in j.
        starts = [0, *self.owners.bincount().cumsum(0).tolist()]
        for j in range(1, task + 1):
            both = means[starts[j] :]
            for i in range(j):
                old = means[starts[i] : starts[i + 1]]
                old[:, j] = cosine(old[:, i], both[:, i]).softmax(1) @ both[:, j]
        self.means = means

    def forward(self, features: Tensor) -> Tensor:
        _, tasks, width = self.means.shape
        own = self.owners[:, None] == torch.arange(tasks, device=self.owners.device)
        rows = F.normalize(self.means, dim=2) * torch.where(own, 1.0, OTHERS / max(tasks - 1, 1))[..., None]
        return F.normalize(features.unflatten(1, (tasks, width)), dim=2).flatten(1) @ rows.flatten(1).T
