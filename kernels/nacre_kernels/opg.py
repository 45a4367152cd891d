"""PECTP's output prompt granularity (OPG) loss on Δh_n = h_new - h_old, [batch, tokens, width] for each block n.

    result  [batch], fp32:  block·‖S‖² + dim·Σ‖r_n‖² + patch·Σ‖c_n‖² + point·Σ‖Δh_n‖²

where S = Σ_n Δh, r_n = Σ_width Δh and c_n = Σ_token Δh. Nothing is stacked: `add_norm` takes S and r_n as it ends each
block, and adds their gradients as it goes back. Only the patch-wise and point-wise terms need each Δh_n kept apart.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nacre_kernels.dispatch import options
from nacre_kernels.language import tl, triton
from nacre_kernels.pair import attach


class Pooling(NamedTuple):
    """The weight of each term."""

    block: float = 0.0
    dim: float = 0.0
    patch: float = 0.0
    point: float = 0.0


class Drift(NamedTuple):
    """What OPG needs of the paired blocks so far."""

    parts: tuple[Tensor, ...] = ()  # they add up to S: one running sum, or each Δh_n
    rows: tuple[Tensor, ...] = ()  # each r_n

    def carried(self, weights: Pooling) -> Tensor | None:
        """What the next block may add its Δh to."""
        return self.parts[-1] if self.parts and not (weights.patch or weights.point) else None

    def extended(self, weights: Pooling, part: Tensor, row_sums: Tensor) -> "Drift":
        """With one more block, whose `part` includes what was `carried`."""
        return Drift((*(self.parts if self.carried(weights) is None else ()), part), (*self.rows, row_sums))


def _sum(tensors: Sequence[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0])


def _energy(x: Tensor) -> Tensor:
    return x.square().flatten(1).sum(1)


def reference(parts: Sequence[Tensor], block: float, patch: float, point: float) -> Tensor:
    parts = [part.float() for part in parts]
    loss = block * _energy(_sum(parts))
    for part in parts:
        if patch:
            loss = loss + patch * _energy(part.sum(1))
        if point:
            loss = loss + point * _energy(part)
    return loss


@triton.jit
def _place(N: tl.constexpr, W: tl.constexpr):
    """One program takes one token of one image, in every part."""
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, triton.next_power_of_2(W))
    return row, cols, row * W + cols, cols < W


@triton.jit
def _opg_forward(parts, columns, loss, block_sum, block, patch, point, N: tl.constexpr, W: tl.constexpr):
    row, cols, at, mask = _place(N, W)
    total = tl.zeros(cols.shape, tl.float32)
    terms = tl.zeros(cols.shape, tl.float32)
    for n in tl.static_range(len(parts)):
        part = tl.load(parts[n] + at, mask, other=0.0).to(tl.float32)
        total += part
        terms += point * part * part
        if columns is not None:  # ‖c‖² = Σ_token c·Δh
            terms += patch * part * tl.load(columns + (row // N * len(parts) + n) * W + cols, mask, other=0.0)
    tl.store(block_sum + at, total, mask)
    tl.store(loss + row, tl.sum(terms + block * total * total))


@triton.jit
def _opg_backward(grad_loss, parts, columns, block_sum, grads, block, patch, point, N: tl.constexpr, W: tl.constexpr):
    row, cols, at, mask = _place(N, W)
    scale = 2 * tl.load(grad_loss + row // N)
    shared = block * tl.load(block_sum + at, mask).to(tl.float32)
    for n in tl.static_range(len(grads)):
        grad = shared
        if columns is not None:
            grad += patch * tl.load(columns + (row // N * len(grads) + n) * W + cols, mask)
        if parts is not None:
            grad += point * tl.load(parts[n] + at, mask).to(tl.float32)
        tl.store(grads[n] + at, scale * grad, mask)


def _forward_outputs(parts: list[Tensor], block: float, patch: float, point: float) -> tuple[Tensor, Tensor, Tensor]:
    batch, tokens, width = parts[0].shape
    loss = parts[0].new_empty(batch, tokens, dtype=torch.float32)
    return loss, parts[0].new_empty(batch, tokens, width), loss.new_empty(batch, len(parts) if patch else 0, width)


@torch.library.custom_op("nacre::opg", mutates_args=())
def forward_op(parts: list[Tensor], block: float, patch: float, point: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each token's loss, S, and c (empty unless the patch-wise term is on)."""
    loss, block_sum, columns = _forward_outputs(parts, block, patch, point)
    batch, tokens, width = block_sum.shape
    for n in range(columns.shape[1]):
        columns[:, n] = parts[n].sum(1, dtype=torch.float32)
    held = len(parts) * triton.next_power_of_2(width) * parts[0].element_size()  # bytes in one program's registers
    warps = min(16, max(2, triton.next_power_of_2(held // 12288)))
    _opg_forward[(batch * tokens,)](
        tuple(part.contiguous() for part in parts), columns if patch else None,
        loss, block_sum, block, patch, point, N=tokens, W=width, **options(warps),
    )  # fmt: skip
    return loss, block_sum, columns


def _backward_outputs(
    grad: Tensor, parts: list[Tensor], block_sum: Tensor, columns: Tensor, count: int, weights: list[float]
) -> list[Tensor]:
    return [torch.empty_like(block_sum) for _ in range(count)]


@torch.library.custom_op("nacre::opg_backward", mutates_args=())
def backward_op(
    grad: Tensor, parts: list[Tensor], block_sum: Tensor, columns: Tensor, count: int, weights: list[float]
) -> list[Tensor]:
    """From the gradient of each image's loss to those of the `count` parts, which only the point-wise term reads."""
    grads = _backward_outputs(grad, parts, block_sum, columns, count, weights)
    batch, tokens, width = block_sum.shape
    _opg_backward[(batch * tokens,)](
        grad.contiguous(), tuple(part.contiguous() for part in parts) or None, columns if columns.numel() else None,
        block_sum, tuple(grads), *weights, N=tokens, W=width, **options(2),
    )  # fmt: skip
    return grads


forward_op.register_fake(_forward_outputs)
backward_op.register_fake(_backward_outputs)


def _fused(parts: Sequence[Tensor], block: float, patch: float, point: float) -> Tensor:
    values, weights, count = [part.detach() for part in parts], [float(block), float(patch), float(point)], len(parts)
    loss, block_sum, columns = forward_op(values, *weights)

    def rule(block_sum: Tensor, columns: Tensor, *rest: Tensor) -> list[Tensor]:
        return backward_op(rest[-1], list(rest[:-1]), block_sum, columns, count, weights)

    return attach([loss.sum(1)], parts, [block_sum, columns, *(values if point else [])], rule)[0]


def opg_loss(drift: Drift, weights: Pooling, fused: bool = True) -> Tensor:
    block, dim, patch, point = weights
    loss = (_fused if fused else reference)(drift.parts, block, patch, point)
    return loss + dim * _sum([row.square() for row in drift.rows]).sum(1) if dim else loss
