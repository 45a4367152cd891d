"""PECTP's output prompt granularity (OPG) loss, read straight from each block's drift with nothing stacked.

    drifts  one Δh_n = h_new - h_old per block, each [batch, tokens, width]
    result  [batch], fp32:  block·‖Σ_n Δh‖² + dim·‖Σ_width Δh‖² + patch·‖Σ_token Δh‖² + point·‖Δh‖²

The gradient at block n is 2·(block·S + dim·r_n + patch·c_n + point·Δh_n), where S, r_n and c_n are those three sums.
They are all that the backward pass keeps, unless the point-wise term is on.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nacre_kernels.dispatch import uses_triton


class Pooling(NamedTuple):
    """The weight of each term."""

    block: float = 0.0
    dim: float = 0.0
    patch: float = 0.0
    point: float = 0.0


def reference(drifts: Sequence[Tensor], weights: Pooling) -> Tensor:
    def energy(x: Tensor) -> Tensor:
        return x.square().flatten(1).sum(1)

    drifts = [drift.float() for drift in drifts]
    loss = drifts[0].new_zeros(drifts[0].shape[0])
    if weights.block:
        loss = loss + weights.block * energy(sum(drifts[1:], drifts[0]))
    for drift in drifts:
        if weights.dim:
            loss = loss + weights.dim * energy(drift.sum(2))
        if weights.patch:
            loss = loss + weights.patch * energy(drift.sum(1))
        if weights.point:
            loss = loss + weights.point * energy(drift)
    return loss


@triton.jit
def _place(N: tl.constexpr, W: tl.constexpr):
    """One program takes one token of one image, in every block."""
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, triton.next_power_of_2(W))
    return row, cols, row * W + cols, cols < W


@triton.jit
def _opg_forward(
    drifts, columns, loss, block_sum, row_sums, block, dim, patch, point, N: tl.constexpr, W: tl.constexpr
):  # fmt: skip
    row, cols, at, mask = _place(N, W)
    total = tl.zeros(cols.shape, tl.float32)
    terms = tl.zeros(cols.shape, tl.float32)
    by_row = 0.0
    loaded = ()
    for n in tl.static_range(len(drifts)):
        loaded += (tl.load(drifts[n] + at, mask, other=0.0),)
    for n in tl.static_range(len(drifts)):
        drift = loaded[n].to(tl.float32)
        total += drift
        terms += point * drift * drift
        if columns is not None:  # ‖c‖² = Σ_token c·Δh
            terms += patch * drift * tl.load(columns + (row // N * len(drifts) + n) * W + cols, mask, other=0.0)
        row_sum = tl.sum(drift)
        by_row += row_sum * row_sum
        tl.store(row_sums + row * len(drifts) + n, row_sum)
    tl.store(block_sum + at, total, mask)
    tl.store(loss + row, tl.sum(terms + block * total * total) + dim * by_row)


@triton.jit
def _opg_backward(
    grad_loss, drifts, columns, block_sum, row_sums, grads, block, dim, patch, point, N: tl.constexpr, W: tl.constexpr
):  # fmt: skip
    row, cols, at, mask = _place(N, W)
    scale = 2 * tl.load(grad_loss + row // N)
    shared = block * tl.load(block_sum + at, mask)
    for n in tl.static_range(len(grads)):
        grad = shared + dim * tl.load(row_sums + row * len(grads) + n)
        if columns is not None:
            grad += patch * tl.load(columns + (row // N * len(grads) + n) * W + cols, mask)
        if drifts is not None:
            grad += point * tl.load(drifts[n] + at, mask).to(tl.float32)
        tl.store(grads[n] + at, scale * grad, mask)


def _forward_outputs(drifts: list[Tensor], weights: list[float]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    batch, tokens, width = drifts[0].shape
    loss = drifts[0].new_empty(batch, tokens, dtype=torch.float32)
    columns = loss.new_empty(batch, len(drifts) if Pooling(*weights).patch else 0, width)
    return loss, loss.new_empty(batch, tokens, width), loss.new_empty(batch, tokens, len(drifts)), columns


@torch.library.custom_op("nacre::opg", mutates_args=())
def forward_op(drifts: list[Tensor], weights: list[float]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns each image's loss, and the sums S, r and c (empty unless the patch-wise term is on)."""
    loss, block_sum, row_sums, columns = _forward_outputs(drifts, weights)
    batch, tokens, width = block_sum.shape
    for n in range(columns.shape[1]):
        columns[:, n] = drifts[n].sum(1, dtype=torch.float32)
    held = len(drifts) * triton.next_power_of_2(width) * drifts[0].element_size()  # bytes in one program's registers
    warps = min(16, max(2, triton.next_power_of_2(held // 12288)))
    _opg_forward[(batch * tokens,)](
        tuple(drift.contiguous() for drift in drifts), columns if columns.numel() else None,
        loss, block_sum, row_sums, *weights, N=tokens, W=width, num_warps=warps,
    )  # fmt: skip
    return loss.sum(1), block_sum, row_sums, columns


@forward_op.register_fake
def _(drifts: list[Tensor], weights: list[float]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    loss, *sums = _forward_outputs(drifts, weights)
    return loss.sum(1), sums[0], sums[1], sums[2]


def _backward_outputs(
    grad: Tensor, drifts: list[Tensor], block_sum: Tensor, row_sums: Tensor, columns: Tensor,
    weights: list[float], dtype: torch.dtype,
) -> list[Tensor]:  # fmt: skip
    return [torch.empty_like(block_sum, dtype=dtype) for _ in range(row_sums.shape[2])]


@torch.library.custom_op("nacre::opg_backward", mutates_args=())
def backward_op(
    grad: Tensor, drifts: list[Tensor], block_sum: Tensor, row_sums: Tensor, columns: Tensor,
    weights: list[float], dtype: torch.dtype,
) -> list[Tensor]:  # fmt: skip
    grads = _backward_outputs(grad, drifts, block_sum, row_sums, columns, weights, dtype)
    batch, tokens, width = block_sum.shape
    _opg_backward[(batch * tokens,)](
        grad.contiguous(), tuple(drift.contiguous() for drift in drifts) or None, columns if columns.numel() else None,
        block_sum, row_sums, tuple(grads), *weights, N=tokens, W=width, num_warps=2,
    )  # fmt: skip
    return grads


def _save(ctx: Any, inputs: tuple[list[Tensor], list[float]], output: tuple[Tensor, ...]) -> None:
    drifts, ctx.weights = inputs
    ctx.dtype = drifts[0].dtype
    ctx.save_for_backward(*output[1:], *(drifts if Pooling(*ctx.weights).point else []))
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, *_: None) -> tuple[list[Tensor], None]:
    block_sum, row_sums, columns, *drifts = ctx.saved_tensors
    return backward_op(grad, drifts, block_sum, row_sums, columns, ctx.weights, ctx.dtype), None


backward_op.register_fake(_backward_outputs)
forward_op.register_autograd(_differentiate, setup_context=_save)


def opg_loss(drifts: Sequence[Tensor], weights: Pooling) -> Tensor:
    if not uses_triton(drifts[0]):
        return reference(drifts, weights)
    return forward_op(list(drifts), [float(weight) for weight in weights])[0]
