"""What lies between two branches of a transformer, in one pass over memory.

h        = stream + branch            [batch, tokens, width], fp32; the branch may be 16-bit, or absent
drift    = h_new - h_old              what OPG pools; only if asked for
stream'  = h, its last rows replaced by `prompts` [1, count, width], if there are any
normed   = LayerNorm(stream')         no scale or shift: those are folded into the next layer's weights

In the middle of a block the sum need not be stored: with `defer`, the kernel returns the stream as it came, and the
branch as `pending`, for the next call to add again. That is the same arithmetic, over fewer bytes.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nacre_kernels.dispatch import contiguous, uses_triton
from nacre_kernels.pair import Pair, attach, lift, needs_grad, unstack


class Normed(NamedTuple):
    stream: Pair
    normed: Pair
    drift: Tensor | None = None
    moments: Tensor | None = None  # [rows, 2]: the mean and 1 / std that the kernel normalised with
    pending: Tensor | None = None  # the rows of a branch that `stream` still lacks, although its gradient does not


def reference(
    stream: Pair, branch: Pair | None, prompts: Pair | None, eps: float, dtype: torch.dtype, drift: bool
) -> Normed:
    def replace(h: Tensor, rows: Tensor) -> Tensor:
        return torch.cat([h[:, : h.shape[1] - rows.shape[1]], rows.expand(h.shape[0], -1, -1)], dim=1)

    h = stream if branch is None else lift(torch.add, stream, branch)
    out = h if prompts is None else lift(replace, h, prompts)
    normed = out.map(lambda half: F.layer_norm(half, half.shape[-1:], eps=eps).to(dtype))
    return Normed(out, normed, (h.new - h.old).to(dtype) if drift and h.old is not None else None)


@triton.jit(do_not_specialize=["count", "stream_half", "prompt_half"])
def _add_norm_forward(
    stream, pending, branch, prompts, out, normed, normed_new, moments, drift, count, stream_half, prompt_half, eps,
    N: tl.constexpr, K: tl.constexpr, W: tl.constexpr, HALVES: tl.constexpr,
):  # fmt: skip
    """One program takes the same row of both halves. `*_half` is where an input's old half starts: 0 if shared."""
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, triton.next_power_of_2(W))
    mask = cols < W
    sums = ()
    for half in tl.static_range(HALVES):
        h = tl.load(stream + (half * stream_half + row) * W + cols, mask, other=0.0)
        if pending is not None:
            h += tl.load(pending + (half * count + row) * W + cols, mask, other=0.0).to(tl.float32)
        if branch is not None:
            h += tl.load(branch + (half * count + row) * W + cols, mask, other=0.0).to(tl.float32)
        sums += (h,)
    if drift is not None:
        tl.store(drift + row * W + cols, sums[0] - sums[1], mask)
    for half in tl.static_range(HALVES):
        h = sums[half]
        if K > 0:
            prompt = tl.program_id(0) % N - (N - K)
            if prompt >= 0:
                h = tl.load(prompts + (half * prompt_half + prompt) * W + cols, mask, other=0.0)
        at = half * count + row
        if out is not None:
            tl.store(out + at * W + cols, h, mask)
        mean = tl.sum(h) / W
        h = tl.where(mask, h - mean, 0.0)
        rstd = tl.rsqrt(tl.sum(h * h) / W + eps)
        tl.store(normed + at * W + cols, h * rstd, mask)
        tl.store(moments + 2 * at, mean)
        tl.store(moments + 2 * at + 1, rstd)
        if half == 0 and normed_new is not None:  # the backward pass's own copy, which lets the old half be freed
            tl.store(normed_new + at * W + cols, h * rstd, mask)


@triton.jit
def _add_norm_backward(
    grad_out, grad_normed, grad_drift, normed, moments, grad_stream, grad_branch, grad_prompts,
    N: tl.constexpr, K: tl.constexpr, W: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, triton.next_power_of_2(W))
    at, mask = row * W + cols, cols < W
    total = tl.load(grad_out + at, mask, other=0.0)
    if grad_drift is not None:
        pooled = tl.load(grad_drift + at, mask, other=0.0)
    grad = tl.load(grad_normed + at, mask, other=0.0).to(tl.float32)
    h = tl.load(normed + at, mask, other=0.0).to(tl.float32)
    total += tl.load(moments + 2 * row + 1) * (grad - (tl.sum(grad) + h * tl.sum(grad * h)) / W)
    if K > 0:
        prompt = tl.program_id(0) % N - (N - K)
        if prompt >= 0:
            tl.store(grad_prompts + (row // N * K + prompt) * W + cols, total, mask)
            total = tl.zeros_like(total)
    if grad_drift is not None:
        total += pooled.to(tl.float32)
    tl.store(grad_stream + at, total, mask)
    if grad_branch is not None:
        tl.store(grad_branch + at, total, mask)


def _if_filled(tensor: Tensor) -> Tensor | None:
    return tensor if tensor.numel() else None


def _forward_outputs(
    stream: Tensor, pending: Tensor | None, branch: Tensor | None, prompts: Tensor | None,
    batch: int, halves: int, eps: float, dtype: torch.dtype, defer: bool, keep: bool, drift: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    _, tokens, width = stream.shape
    return (
        stream.new_empty(0 if defer else halves * batch, tokens, width),
        stream.new_empty(halves * batch, tokens, width, dtype=dtype),
        stream.new_empty(batch if keep else 0, tokens, width, dtype=dtype),
        stream.new_empty(halves * batch * tokens, 2),
        stream.new_empty(batch if drift else 0, tokens, width, dtype=dtype),
    )


@torch.library.custom_op("nacre::add_norm", mutates_args=())
def forward_op(
    stream: Tensor, pending: Tensor | None, branch: Tensor | None, prompts: Tensor | None,
    batch: int, halves: int, eps: float, dtype: torch.dtype, defer: bool, keep: bool, drift: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns stream', normed, a copy of its new half, the moments and the drift; those not asked for are empty."""
    outputs = _forward_outputs(stream, pending, branch, prompts, batch, halves, eps, dtype, defer, keep, drift)
    _, tokens, width = stream.shape
    count, replaced = batch * tokens, 0 if prompts is None else prompts.shape[1]
    inputs = map(contiguous, (stream, pending, branch, prompts))
    _add_norm_forward[(count,)](
        *inputs, *map(_if_filled, outputs), count, stream.shape[0] * tokens - count,
        0 if prompts is None else (len(prompts) - 1) * replaced, eps,
        N=tokens if replaced else 0, K=replaced, W=width, HALVES=halves, num_warps=4,
    )  # fmt: skip
    return outputs


def _backward_outputs(
    grad_out: Tensor, grad_normed: Tensor, grad_drift: Tensor | None,
    normed: Tensor, moments: Tensor, replaced: int, to_branch: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    batch, tokens, width = normed.shape
    return (
        moments.new_empty(batch, tokens, width),
        normed.new_empty(batch if to_branch else 0, tokens, width),
        moments.new_empty(batch, replaced, width),
    )


@torch.library.custom_op("nacre::add_norm_backward", mutates_args=())
def backward_op(
    grad_out: Tensor, grad_normed: Tensor, grad_drift: Tensor | None,
    normed: Tensor, moments: Tensor, replaced: int, to_branch: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns the gradient of the stream, of the branch (if `to_branch`) and, for each image, of the prompts."""
    outputs = _backward_outputs(grad_out, grad_normed, grad_drift, normed, moments, replaced, to_branch)
    batch, tokens, width = normed.shape
    grads = map(contiguous, (grad_out, grad_normed, grad_drift))
    _add_norm_backward[(batch * tokens,)](
        *grads, normed, moments, *map(_if_filled, outputs),
        N=tokens if replaced else 0, K=replaced, W=width, num_warps=4,
    )  # fmt: skip
    return outputs


forward_op.register_fake(_forward_outputs)
backward_op.register_fake(_backward_outputs)


def add_norm(
    stream: Pair, branch: Pair | None, eps: float, dtype: torch.dtype, prompts: Pair | None = None,
    drift: bool = False, *, defer: bool = False, pending: Tensor | None = None,
) -> Normed:  # fmt: skip
    if not uses_triton(stream.new):
        return reference(stream, branch, prompts, eps, dtype, drift)
    pairs = (stream, branch, prompts)
    inputs = [None if pair is None else pair.new for pair in pairs]
    paired = any(pair is not None and pair.old is not None for pair in pairs)
    if paired and branch is not None and branch.old is None:
        branch = Pair(branch.new, branch.new.detach())
    batch, replaced = stream.new.shape[0], 0 if prompts is None else prompts.new.shape[1]
    keep, drift, to_branch = paired and needs_grad(*inputs), paired and drift, branch is not None
    rows, added = stream.rows(), None if branch is None else branch.rows()
    out, normed, kept, moments, delta = forward_op(
        rows, pending, added, None if prompts is None else prompts.rows(),
        batch, 2 if paired else 1, eps, dtype, defer, keep, drift,
    )  # fmt: skip
    out = rows if defer else out

    def rule(
        normed: Tensor, moments: Tensor, grad_out: Tensor, grad_normed: Tensor, grad_drift: Tensor | None = None
    ) -> list[Tensor | None]:
        grads = backward_op(grad_out, grad_normed, grad_drift, normed, moments, replaced, to_branch)
        return [grads[0], grads[1] if to_branch else None, grads[2].sum(0, keepdim=True) if replaced else None]

    values = [out[:batch], normed[:batch], *([delta] if drift else [])]
    new = attach(values, inputs, [kept if keep else normed, moments], rule)
    return Normed(
        unstack(new[0], out), unstack(new[1], normed), new[2] if drift else None, moments, added if defer else None
    )
