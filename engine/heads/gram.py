"""The ridge head's G = Σ hᵀh in fp64, and the solution of (G + λI)W = Q.

Factoring G in fp64 takes a third of a teraflop at 10,000 columns: ten seconds on a CPU core, and half a second on a
consumer GPU. So a cheaper inverse is tried first, and its answer corrected against G itself until it stops changing.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

PANEL = 128  # G is symmetric, so only panels of this many rows, from the diagonal rightwards, are stored
SETTLED = 1e-6  # a correction this small, relative to W, leaves an error below the fp32 in which W is kept
JITTER, NEGLIGIBLE = 1e-11, 1e-8  # of G's mean diagonal: above fp64's rounding, and far below any λ
SAFE_IN_FP32 = 1e-3  # likewise: a smaller λ drowns in the rounding of an fp32 factorisation

type Inverse = Callable[[Tensor], Tensor]


class Gram:
    """A view of the flat tensor that holds the panels."""

    def __init__(self, flat: Tensor, columns: int) -> None:
        starts = range(0, columns, PANEL)
        sizes = [min(PANEL, columns - start) * (columns - start) for start in starts]
        self.flat, self.columns = flat if len(flat) else flat.new_zeros(sum(sizes)), columns
        self.panels = {s: part.view(-1, columns - s) for s, part in zip(starts, self.flat.split(sizes), strict=True)}

    def add(self, h: Tensor) -> None:
        for start, panel in self.panels.items():
            panel.addmm_(h[:, start : start + PANEL].T, h[:, start:])

    def mean_diagonal(self) -> Tensor:
        return torch.cat([panel.diagonal() for panel in self.panels.values()]).mean()

    def solve(self, targets: Tensor, penalty: Tensor) -> Tensor:
        """`targets` is Q [columns, classes]."""
        rounds = self.columns // (12 * targets.shape[1])  # as many as cost half of the fp64 factorisation
        for inverse in self._cheap_inverses(penalty) if rounds > 2 else ():
            solution, last = inverse(targets), torch.inf
            for _ in range(rounds):
                step = inverse(targets - self._times(solution) - penalty * solution)
                solution += step
                size = (step.norm(dim=0) / solution.norm(dim=0).clamp(min=1e-300)).max().item()
                if size < SETTLED:
                    return solution
                if not size < last / 2:
                    break
                last = size
        return _through(torch.linalg.cholesky(self._lower(self.columns, self.columns, penalty, torch.float64)))(targets)

    def _cheap_inverses(self, penalty: Tensor) -> Iterator[Inverse]:
        """While the images are few, so is G's rank, and its first columns say all: G = LLᵀ. Otherwise, fp32."""
        most, scale = self.columns // 4, self.mean_diagonal()
        corner, failed = torch.linalg.cholesky_ex(self._lower(most, most, JITTER * scale, torch.float64))
        telling = (corner.diagonal().square() > NEGLIGIBLE * scale).nonzero()
        if not failed and len(telling) and (rank := int(telling[-1]) + PANEL) <= most:
            corner, below = corner[:rank, :rank], self._lower(self.columns, rank, 0, torch.float64)[rank:]
            tall = torch.cat([corner, torch.linalg.solve_triangular(corner.T, below, upper=True, left=False)])
            core = tall.T @ tall
            core.diagonal().add_(penalty)
            small = _through(torch.linalg.cholesky(core))
            yield lambda b: (b - tall @ small(tall.T @ b)) / penalty  # Woodbury's identity
        if penalty > SAFE_IN_FP32 * scale:
            factor, failed = torch.linalg.cholesky_ex(self._lower(self.columns, self.columns, penalty, torch.float32))
            if not failed:
                yield _through(factor)

    def _lower(self, rows: int, columns: int, penalty: Tensor | float, dtype: torch.dtype) -> Tensor:
        """The top left of G + λI. Only its lower triangle is whole, which is all that a factorisation reads."""
        upper = self.flat.new_zeros(columns, rows, dtype=dtype)
        for start in range(0, columns, PANEL):
            upper[start : start + PANEL, start:] = self.panels[start][: columns - start, : rows - start]
        upper.diagonal().add_(penalty)
        return upper.T

    def _times(self, x: Tensor) -> Tensor:
        product = x.new_zeros(x.shape)
        for start, panel in self.panels.items():
            product[start : start + PANEL].addmm_(panel, x[start:])
            product[start + PANEL :].addmm_(panel[:, PANEL:].T, x[start : start + PANEL])
        return product


def _through(factor: Tensor) -> Inverse:
    """`torch.cholesky_solve` would copy the factor at every call."""

    def inverse(b: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(factor, b.to(factor.dtype), upper=False)
        return torch.linalg.solve_triangular(factor.T, half, upper=True).double()

    return inverse
