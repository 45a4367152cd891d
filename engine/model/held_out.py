"""Scores for a task's own images, each from a classifier that has seen neither it nor anything nearly the same."""

import copy
import math
from collections.abc import Callable, Container

import numpy as np
import torch
from torch import Tensor

from engine.heads.classifier import Classifier

FOLDS = 5
LARGEST_FOLD = 1000  # images: a larger task has more folds, of which only some are held out
NEAR = 0.55  # of the median distance between a task's images. A class's nearer ones are taken for shots of one scene
WINDOW = 1024  # the most images that are compared with each other
NEVER = -1


def deal(features: Tensor, labels: np.ndarray, known: Container[int] = ()) -> np.ndarray:
    """Each image's fold, with a scene's shots in the same one. `labels` are sorted.

    People take several shots of a thing. Held out at random, those would promise a far higher accuracy than new
    photos get. A class's only image is held out only if the class is `known` without it.
    """
    count, random = max(FOLDS, len(labels) // LARGEST_FOLD), np.random.default_rng(0)
    folds, totals = np.full(len(labels), NEVER), np.zeros(count)
    near = NEAR * torch.pdist(features[:: len(labels) // 256 + 1]).median().item()
    for rows in np.split(np.arange(len(labels)), np.flatnonzero(np.diff(labels)) + 1):
        if len(rows) > 1 or labels[rows[0]] in known:
            scenes = _scenes(features[rows[0] : rows[-1] + 1], near) if len(rows) > 1 else np.zeros(1, int)
            sizes, loads = np.bincount(scenes), np.zeros(count)
            places = np.empty(len(sizes), int)
            for scene in np.lexsort((random.random(len(sizes)), -sizes)):  # largest first, each to the emptiest fold
                places[scene] = fold = np.lexsort((totals, loads))[0]
                loads[fold] += sizes[scene]
            folds[rows], totals = places[scenes], totals + loads
    return folds


def _scenes(features: Tensor, near: float) -> np.ndarray:
    """A number for each of a class's images, by average linkage. No scene takes more than half of them."""
    from scipy.cluster.hierarchy import fcluster, linkage  # prediction need not wait for its import

    scenes, found = [], 0
    for window in features.tensor_split(math.ceil(len(features) / WINDOW)):
        rows = window.double()
        distances = torch.cdist(rows, rows).cpu().numpy()
        tree = linkage(distances[np.triu_indices(len(window), 1)], "average")
        too_wide = (tree[:, 2] > near) | (tree[:, 3] > len(window) / 2)
        numbers = fcluster(tree, 0.5, "monocrit", monocrit=too_wide.astype(float))  # from 1
        scenes.append(found + numbers - 1)
        found += numbers.max()
    return np.concatenate(scenes)


def held_out_scores(
    classifier: Classifier, fit: Callable[[Classifier, Tensor, Tensor], None], features: Tensor, labels: Tensor,
    folds: np.ndarray, held: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The scores and labels of the first `held` folds, on the host. `fit` teaches a copy of `classifier` the rest."""
    scores, truths = [], []
    for fold in range(held):
        chosen, trial = torch.from_numpy(folds == fold).to(labels.device), copy.deepcopy(classifier)
        if chosen.any():
            fit(trial, features[~chosen], labels[~chosen])
            scores.append(trial(features[chosen]).cpu())
            truths.append(labels[chosen].cpu())
    return torch.cat(scores), torch.cat(truths)
