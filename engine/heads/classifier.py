"""What every classifier does: learn a task's classes from their features, and score all classes so far."""

from collections.abc import Iterable

from torch import Tensor, nn


class Classifier(nn.Module):
    def learn(self, batches: Iterable[tuple[Tensor, Tensor]], classes: int, count: int) -> None:
        """Adds a task, given its `count` features with labels counted from 0 within the task."""
        raise NotImplementedError

    def forward(self, features: Tensor) -> Tensor:
        """[batch, classes so far]"""
        raise NotImplementedError
