"""What every classifier does: learn a task's classes from their features, and score all classes so far."""

from collections.abc import Iterable
from typing import ClassVar

from torch import Tensor, nn


class Classifier(nn.Module):
    follows: ClassVar[bool] = False  # whether it has `follow`

    def learn(self, batches: Iterable[tuple[Tensor, Tensor]], counts: Tensor) -> None:
        """Adds a task, given its features with labels counted from 0 within the task, `counts` of each label."""
        raise NotImplementedError

    def follow(self, before: Tensor, after: Tensor) -> None:
        """Moves what it knows of earlier classes along with the features, given some images' old and new ones."""
        raise NotImplementedError

    def refresh(self) -> None:
        """Rebuilds what scoring derives from the saved tensors. `learn` ends with it, and so does loading."""

    def simplify(self) -> None:
        """Does ahead whatever lets `forward` get by with products, as ONNX needs."""

    def forward(self, features: Tensor) -> Tensor:
        """[batch, classes so far]"""
        raise NotImplementedError
