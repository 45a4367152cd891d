"""Prototypes in a space where each class is round (as in FeCAM), from sums that can follow the features' drift."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.heads.classifier import Classifier
from engine.heads.cosine import cosine_to_units
from engine.heads.prototypes import add_by_class
from engine.heads.symmetric import pack_symmetric, unpack_symmetric

SHRINKAGE = 0.3  # of the scatter, towards a multiple of the identity
STIFFNESS = 1.0  # the penalty of the drift's map, in mean diagonals of XᵀX
DOUBT = 10.0  # the map's error on earlier classes, which it never saw, over its error on the task that it was fitted to
FURTHEST = 0.3  # the drift beyond which the allowance stops growing, lest old classes take the new ones' images
CHUNK = 4096  # images per product in fp64


class WhitenedPrototypes(Classifier):
    follows = True

    means: Tensor  # [classes, width]
    counts: Tensor  # each class's images
    drifts: Tensor  # how far the features have moved since each class was learnt
    lower: Tensor  # S = Σ (x - its class's mean)ᵀ(x - its class's mean), as `pack_symmetric` keeps it
    centre: Tensor
    factor: Tensor  # Cholesky's upper one of the shrunk S
    inverse: Tensor | None  # of the factor. It takes a CPU longer to find than one prediction takes
    units: Tensor

    def __init__(
        self, width: int, shrinkage: float = SHRINKAGE, stiffness: float = STIFFNESS, doubt: float = DOUBT,
        allowance: float = 0.0,
    ) -> None:  # fmt: skip
        """A mean that has been moved is a little off, which lowers its cosines. They gain `allowance` per drift."""
        super().__init__()
        self.shrinkage, self.stiffness, self.doubt, self.allowance = shrinkage, stiffness, doubt, allowance
        self.register_buffer("means", torch.empty(0, width))
        self.register_buffer("counts", torch.empty(0, dtype=torch.long))
        self.register_buffer("lower", torch.zeros(width * (width + 1) // 2))
        self.register_buffer("drifts", torch.empty(0))
        for name in ("centre", "factor", "units"):
            self.register_buffer(name, torch.empty(0), persistent=False)
        self.register_buffer("inverse", None, persistent=False)

    def scatter(self) -> Tensor:
        """S, in fp64."""
        return unpack_symmetric(self.lower).double()

    def learn(self, batches: Iterable[tuple[Tensor, Tensor]], counts: Tensor) -> None:
        scatter = self.scatter()
        sums = scatter.new_zeros(len(counts), len(scatter))
        for features, labels in batches:
            x = features.double()
            add_by_class(sums, x, labels)
            scatter.addmm_(x.T, x)
        means = sums / counts[:, None]
        self.means, self.counts = torch.cat([self.means, means.float()]), torch.cat([self.counts, counts])
        self.drifts = F.pad(self.drifts, (0, len(counts)))
        self._whiten_by(scatter - sums.T @ means)

    def follow(self, before: Tensor, after: Tensor) -> None:
        """With X and Y the two, M = I + (XᵀX + λI)⁻¹Xᵀ(Y - X) takes each mean to μM, and S to MᵀSM (as in LDC).

        What M fails to explain is added to S, so that the directions in which it cannot be trusted count for less.
        """
        gram, moved = torch.zeros(2, *self.factor.shape, dtype=torch.float64, device=before.device)
        chunks = list(zip(before.split(CHUNK), after.split(CHUNK), strict=True))
        for old, new in chunks:
            x = old.double()
            gram.addmm_(x.T, x)
            moved.addmm_(x.T, new.double() - x)
        gram.diagonal().add_(self.stiffness * gram.diagonal().mean())
        drift = torch.cholesky_solve(moved, torch.linalg.cholesky(gram))
        drift.diagonal().add_(1)
        self.means = (self.means.double() @ drift).float()
        scatter, weight = drift.T @ self.scatter() @ drift, self.doubt * int(self.counts.sum()) / len(before)
        for old, new in chunks:
            missed = new.double() - old.double() @ drift
            scatter.addmm_(missed.T, missed, alpha=weight)
        self._whiten_by(scatter)
        self.drifts = self.drifts + self._drift(chunks)

    def _drift(self, chunks: list[tuple[Tensor, Tensor]]) -> Tensor:
        """The variance of the features' moves over the features' mean square, both whitened."""

        def square(parts: Iterable[Tensor]) -> Tensor:
            return torch.stack([self._whitened(part).square().sum() for part in parts]).sum()

        mean = torch.stack([(new - old).sum(0) for old, new in chunks]).sum(0) / sum(len(new) for _, new in chunks)
        whole = square(new - self.centre for _, new in chunks)
        return square(new - old - mean for old, new in chunks) / whole.clamp(min=1e-30)

    def _whiten_by(self, scatter: Tensor) -> None:
        self.lower = pack_symmetric(scatter.float())
        self.refresh()

    def refresh(self) -> None:
        shrunk = self.scatter()
        # With one image a class there is no scatter but rounding, and the floor leaves the plain cosine.
        added = self.shrinkage * shrunk.diagonal().mean() + 1e-8 * self.means.double().square().mean() + 1e-30
        shrunk.mul_(1 - self.shrinkage).diagonal().add_(added)
        self.factor = torch.linalg.cholesky(shrunk.div_(shrunk.diagonal().mean()), upper=True).float()
        self.inverse = None
        if self.factor.is_cuda:
            self.simplify()
        self.centre = self.means.mean(0) * (len(self.means) > 1)
        self.units = F.normalize(self._whitened(self.means - self.centre), dim=1)
        self.units *= 1 + self.allowance * self.drifts.clamp(max=FURTHEST)[:, None]

    def simplify(self) -> None:
        self.inverse = self._whitened(torch.eye(len(self.factor), device=self.factor.device))

    def _whitened(self, rows: Tensor) -> Tensor:
        if self.inverse is None:
            return torch.linalg.solve_triangular(self.factor, rows, upper=True, left=False)
        return rows @ self.inverse

    def forward(self, features: Tensor) -> Tensor:
        return cosine_to_units(self._whitened(features - self.centre), self.units)
