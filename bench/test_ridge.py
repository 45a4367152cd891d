"""Fitting the ridge head to one task, the search for λ included."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.checks import check
from bench.conftest import Measure
from bench.machine import DEVICE, GPU
from engine.heads.ridge import PENALTIES, Ridge

COUNT, COLUMNS = (2500, 10_000) if GPU else (600, 2000)


def plain_fit(h: Tensor, y: Tensor, held: Tensor, solve_each: bool) -> Tensor:
    """With `solve_each`, one solve per λ, as RanPAC's release does; otherwise one eigendecomposition for all."""
    eye, fit, fit_y = torch.eye(h.shape[1], dtype=h.dtype, device=h.device), h[~held], y[~held]
    if solve_each:
        gram, targets = fit.T @ fit, fit.T @ fit_y
        solutions = [torch.linalg.solve(gram + penalty * eye, targets) for penalty in PENALTIES]
    else:
        values, vectors = torch.linalg.eigh(fit @ fit.T)
        solutions = [fit.T @ (vectors @ (vectors.T @ fit_y / (values[:, None] + penalty))) for penalty in PENALTIES]
    best = torch.stack([F.mse_loss(h[held] @ w, y[held]) for w in solutions]).argmin()
    gram = h.T @ h
    penalty = max(PENALTIES[best], 1e-4 * gram.diagonal().mean().item())
    return torch.cholesky_solve(h.T @ y, torch.linalg.cholesky(gram + penalty * eye)).T


def test_ridge(contender: str, measure: Measure) -> None:
    labels = torch.arange(COUNT, device=DEVICE) % 5
    features = (0.2 * torch.randn(5, 768)[labels.cpu()] + torch.randn(COUNT, 768)).to(DEVICE)
    head = Ridge(768, COLUMNS).to(DEVICE)
    empty = dict(head.named_buffers())

    def ours() -> Tensor:
        for name, buffer in empty.items():
            setattr(head, name, buffer)
        torch.manual_seed(0)
        head.learn(zip(features.split(256), labels.split(256), strict=True), labels.bincount())
        return head.rows

    def plain(solve_each: bool = contender == "eager") -> Tensor:
        torch.manual_seed(0)
        held = (torch.randperm(COUNT) < COUNT // 5).to(DEVICE)
        return plain_fit(F.relu(features @ head.projection).double(), F.one_hot(labels).double(), held, solve_each)

    call = ours if contender == "nacre" else plain
    check([call()], [plain(solve_each=False)], torch.float32)
    measure(
        f"Ridge fit: {COUNT:,} images, {COLUMNS:,} columns", contender, call, images=COUNT, once=contender == "eager"
    )
