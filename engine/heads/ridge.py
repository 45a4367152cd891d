"""RanPAC's classifier: ridge regression on h = relu(f·R), from sums that never need an old image again."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.heads.classifier import Classifier
from engine.heads.cosine import cosine_to_units
from engine.heads.gram import Gram
from engine.heads.prototypes import add_by_class

CHUNK = 2048  # samples per update of G
PENALTIES = tuple(10.0**exponent for exponent in range(-8, 9))
FLOOR = 1e-4  # of G's mean diagonal: below it, the search's choice on a tiny task leaves G + λI singular
UNEVEN_FLOOR = 1.5e-4  # of G's trace: below it, a small class is fitted to its own images alone
WEIGHTING = 0.4


def project(features: Tensor, projection: Tensor) -> Tensor:
    return F.relu(features @ projection)


class Ridge(Classifier):
    """As published, large classes win small ones' images. `balanced` mends that, and changes nothing among equals.

    An image then counts for its class's size to the power -0.4. The more the sizes differ, the higher λ's floor, and
    the more a row's length is measured as the regression sees it, √(wᵀ(G + λI)w), which discounts a few images' noise.
    """

    projection: Tensor  # R [width, columns]
    gram: Tensor  # G = Σ hᵀh as `Gram` lays it out
    targets: Tensor  # Qᵀ [classes, columns], fp64
    penalty: Tensor  # λ
    rows: Tensor  # Wᵀ [classes, columns]
    counts: Tensor  # each class's images, if `balanced`
    unit: Tensor  # the size of a class whose images count for 1: the first that was learnt
    units: Tensor  # the rows, normalised
    gains: Tensor  # what each class's cosine is multiplied by

    def __init__(self, width: int, columns: int, balanced: bool = False) -> None:
        super().__init__()
        self.columns, self.balanced = columns, balanced
        self.register_buffer("projection", torch.randn(width, columns))
        self.register_buffer("gram", torch.empty(0, dtype=torch.float64))
        self.register_buffer("targets", torch.empty(0, columns, dtype=torch.float64))
        self.register_buffer("penalty", torch.zeros((), dtype=torch.float64))
        self.register_buffer("rows", torch.empty(0, columns))
        self.register_buffer("counts", torch.empty(0, dtype=torch.float64), persistent=balanced)
        self.register_buffer("unit", torch.zeros((), dtype=torch.float64), persistent=balanced)
        self.register_buffer("units", torch.empty(0, columns), persistent=False)
        self.register_buffer("gains", torch.ones(()), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        return cosine_to_units(project(features, self.projection), self.units) * self.gains

    def learn(self, batches: Iterable[tuple[Tensor, Tensor]], counts: Tensor) -> None:
        gram, classes, count = Gram(self.gram, self.columns), len(counts), int(counts.sum())
        self.gram, self.counts = gram.flat, torch.cat([self.counts, counts])
        self.unit = self.unit.where(self.unit > 0, self.counts[0])
        roots = (self.unit / counts) ** (WEIGHTING / 2 if self.balanced else 0)  # of each class's weight
        search = _Search(count, self.columns) if classes > 1 and count >= 5 else None
        targets = self.targets.new_zeros(classes, self.columns)
        for features, labels in _regroup(batches):
            root = roots[labels, None]
            h = project(features, self.projection) * root
            add_by_class(targets, h * root, labels)
            gram.add(h)
            if search:
                search.add(h, F.one_hot(labels, classes) * root)
        self.targets = torch.cat([self.targets, targets])
        penalty = search.best() if search else self.penalty
        del search
        floor = FLOOR + UNEVEN_FLOOR * self.columns * self._unevenness()
        self.penalty = torch.maximum(penalty, floor * gram.mean_diagonal())
        self.rows = gram.solve(self.targets.T, self.penalty).T.float().contiguous()
        self.refresh()

    def refresh(self) -> None:
        self.units, self.gains = F.normalize(self.rows, dim=1), self.rows.new_ones(())
        if unevenness := self._unevenness():
            # (G + λI)w is the class's row of Q
            ratios = self.rows.norm(dim=1) / (self.rows * self.targets).sum(1).clamp(min=1e-30).sqrt()
            self.gains = ((ratios / ratios.max()) ** unevenness).float()

    def _unevenness(self) -> float:
        return 1 - float(self.counts.min() / self.counts.max()) if self.balanced and len(self.counts) else 0.0


def _regroup(batches: Iterable[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, ...]]:
    held: list[tuple[Tensor, Tensor]] = []
    for batch in batches:
        if sum(len(labels) for _, labels in held) >= CHUNK:
            yield tuple(map(torch.cat, zip(*held, strict=True)))
            held = []
        held.append(batch)
    yield tuple(map(torch.cat, zip(*held, strict=True)))


class _Search:
    """Chooses λ by the squared error on a random fifth of a task, fitted on the rest.

    One eigendecomposition serves every λ: of HHᵀ while the samples are fewer than the columns, and otherwise of HᵀH,
    in which case only sums are kept and the memory does not grow with the task.
    """

    def __init__(self, count: int, columns: int) -> None:
        self.held_out = torch.randperm(count) < count // 5
        self.dual = count - count // 5 <= columns
        self.splits: tuple[list[tuple[Tensor, Tensor]], ...] = ([], [])  # fit, check

    def add(self, h: Tensor, y: Tensor) -> None:
        chosen, self.held_out = self.held_out[: len(h)], self.held_out[len(h) :]
        for split, mask in zip(self.splits, (~chosen, chosen), strict=True):
            index = mask.nonzero()[:, 0].to(h.device)
            part, labels = h[index], y[index]
            if self.dual:
                split.append((part, labels))
            elif split:
                split[0][0].addmm_(part.T, part)
                split[0][1].addmm_(part.T, labels)
            else:
                split.append((part.T @ part, part.T @ labels))

    def best(self) -> Tensor:
        if self.dual:
            (h, y), (check_h, check_y) = (map(torch.cat, zip(*split, strict=True)) for split in self.splits)
            values, vectors = torch.linalg.eigh(h @ h.T)
            rotated, through = vectors.T @ y, check_h @ h.T @ vectors
            errors = [
                (through @ (rotated / (values.clamp(min=0)[:, None] + p)) - check_y).square().sum() for p in PENALTIES
            ]
        else:
            ((gram, targets),), ((check_gram, check_targets),) = self.splits
            values, vectors = torch.linalg.eigh(gram)
            rotated = vectors.T @ targets
            solutions = (vectors @ (rotated / (values.clamp(min=0)[:, None] + p)) for p in PENALTIES)
            errors = [(w * (check_gram @ w - 2 * check_targets)).sum() for w in solutions]  # ‖HW - Y‖² - ‖Y‖²
        return values.new_tensor(PENALTIES)[torch.stack(errors).argmin()]
