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
    rows: Tensor  # the weighted unit means, joined

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.empty(0, 0, width))
        self.register_buffer("owners", torch.empty(0, dtype=torch.long))
        self.register_buffer("rows", torch.empty(0), persistent=False)

    def learn(self, batches: Iterable[tuple[Tensor, Tensor]], counts: Tensor) -> None:
        (_, task, width), classes = self.means.shape, len(counts)
        measured = class_means(batches, counts).view(classes, task + 1, width)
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
        self.refresh()

    def refresh(self) -> None:
        tasks = self.means.shape[1]
        own = self.owners[:, None] == torch.arange(tasks, device=self.owners.device)
        rows = F.normalize(self.means, dim=2) * torch.where(own, 1.0, OTHERS / max(tasks - 1, 1))[..., None]
        self.rows = rows.flatten(1)

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features.unflatten(1, self.means.shape[1:]), dim=2).flatten(1) @ self.rows.T
