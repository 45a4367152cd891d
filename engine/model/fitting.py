"""Gives a task's features to the classifier. A known class is learnt as if it were new, and then merged."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.data.tasks import Task
from engine.heads.classifier import Classifier
from engine.heads.regroup import regrouped
from engine.methods.base import Method
from engine.model.features import joined
from engine.model.held_out import FOLDS, deal, held_out_scores
from engine.runtime.device import Runtime

CHUNK = 1024  # images per update of the classifier's sums


def _chunks(features: Tensor, labels: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    return zip(features.split(CHUNK), labels.split(CHUNK), strict=True)


class Fitting:
    def __init__(self, task: Task, known: Sequence[str], counts: Mapping[str, int], runtime: Runtime) -> None:
        """`known` and `counts` are the model's classes before the task."""
        self.labels, self.runtime, self.earlier = task.labels, runtime, [counts.get(name) for name in known]
        self.sizes = np.bincount(task.labels)
        order = {name: n for n, name in enumerate(dict.fromkeys([*known, *task.classes]))}
        self.places = np.array([order[name] for name in task.classes])  # among the model's classes afterwards
        self.counts = dict(counts)  # afterwards
        for label, name in enumerate(task.classes):
            self.counts[name] = counts.get(name, 0) + int(self.sizes[label])

    def fit(
        self, method: Method, batches: Iterable[tuple[Tensor, Tensor]], before: Tensor | None, hold_out: bool,
        folds: np.ndarray | None,
    ) -> tuple[Tensor, Tensor] | None:  # fmt: skip
        """With `hold_out`, returns what scores it can for images held out of a trial fit, and their classes.

        `before` are the features before the task's steps, if the classifier is to follow them. `folds` are given if
        there were steps, which have left out the first.
        """
        held_out = None
        if before is not None or hold_out:
            features, labels = joined(batches)
            if before is not None:
                method.classifier.follow(before, features)
            if hold_out:
                known = np.flatnonzero(self.places < len(self.earlier))
                folds, held = (deal(features, self.labels, known), FOLDS) if folds is None else (folds, 1)
                if np.isin(folds, range(held)).any():
                    scores, truths = held_out_scores(method.classifier, self._teach, features, labels, folds, held)
                    held_out = scores, torch.from_numpy(self.places)[truths]
            batches = _chunks(features, labels)
        method.fit(batches, self.runtime.upload(torch.from_numpy(self.sizes)))
        self._merge(method.classifier, self.places, self.sizes.tolist())
        return held_out

    def _teach(self, classifier: Classifier, features: Tensor, labels: Tensor) -> None:
        """A known class may be absent."""
        present, labels, sizes = labels.unique(return_inverse=True, return_counts=True)
        if len(present):
            classifier.learn(_chunks(features, labels), sizes)
            self._merge(classifier, self.places[present.tolist()], sizes.tolist())

    def _merge(self, classifier: Classifier, places: np.ndarray, sizes: list[int]) -> None:
        """Takes the classifier's last classes, which have `sizes` images, to their `places`."""
        groups = {place: [place] for place in range(len(self.earlier))}
        for label, place in enumerate(places.tolist(), len(self.earlier)):
            groups.setdefault(place, []).append(label)
        if len(groups) < len(self.earlier) + len(places):
            for name, tensor in regrouped(classifier.state_dict(), list(groups.values()), self.earlier + sizes).items():
                setattr(classifier, name, tensor)
            classifier.refresh()
