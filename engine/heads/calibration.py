"""From cosines to probabilities, and to whether an image is of a known class, as held-out images have shown them.

It keeps sums over those images, so a later task adds its own without the earlier ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

SHARPNESS = torch.logspace(0, 3, 241)  # the candidates for the softmax's inverse temperature
CAUTION = 0.94  # of the sharpness that fits held-out images: later photos are harder than those of one collection
BINS = 2000  # of the known score, from -1 to 1
RECALL = 0.95  # the share of known classes' images that count as known
FEWEST = 20  # held-out images, below which there is no calibration


class Verdict(NamedTuple):
    probabilities: Tensor  # [batch, classes]
    known_score: Tensor  # [batch]
    known: Tensor


class Calibration(nn.Module):
    excess: Tensor  # at each sharpness, the best classes' probabilities, summed, less the number that were right
    histogram: Tensor  # of the known scores

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("excess", torch.zeros(len(SHARPNESS), dtype=torch.float64))
        self.register_buffer("histogram", torch.zeros(BINS, dtype=torch.float64))
        self.sharpness, self.threshold = 1.0, 0.0

    @property
    def ready(self) -> bool:
        return bool(self.histogram.sum() >= FEWEST)

    def add(self, scores: Tensor, labels: Tensor) -> None:
        """Takes the scores of images that the classifier has not seen, on the host."""
        best, predicted = scores.max(1)
        behind = scores - best[:, None]
        sure = torch.stack([(sharpness * behind).exp().sum(1).reciprocal().sum() for sharpness in SHARPNESS])
        self.excess = self.excess + sure - (predicted == labels).sum()
        self.histogram = self.histogram + _known_scores(scores).clamp(-1, 1).histc(BINS, -1, 1)
        self.refresh()

    def refresh(self) -> None:
        """The softmax fits where it is as sure, on average, as it was right, with one mistake added for few images."""
        self.sharpness = CAUTION * float(SHARPNESS[(self.excess + 1).abs().argmin()])
        missed = (1 - RECALL) * self.histogram.sum()
        self.threshold = 2 * int(torch.searchsorted(self.histogram.cumsum(0), missed)) / BINS - 1

    def forward(self, scores: Tensor) -> Verdict:
        known_scores = _known_scores(scores)
        return Verdict((self.sharpness * scores).softmax(1), known_scores, known_scores >= self.threshold)


def _known_scores(scores: Tensor) -> Tensor:
    """An unknown class that resembles some known ones tends to score well for several of them."""
    best = scores.topk(2).values
    return best[:, 0] - best[:, 1] / 2
