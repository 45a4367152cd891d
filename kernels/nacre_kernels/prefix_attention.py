"""Multi-head attention whose keys and values are extended by a prefix.

    qkv     [batch, tokens, 3 * width]    queries, keys and values, as the QKV layer packs them
    prefix  [1 or batch, length, 2 * width]    extra keys and values, shared or per image; None when there are none
    result  [batch, queries, width]       for the first `queries` tokens

Both inputs are read in place. Either may have an old half, which gives a prefix per half of the batch.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nacre_kernels.dispatch import HOPPER, architecture, contiguous, options
from nacre_kernels.language import tl, triton
from nacre_kernels.pair import Pair, attach, lift


def reference(qkv: Tensor, prefix: Tensor | None, heads: int, queries: int) -> Tensor:
    q, k, v = qkv.chunk(3, dim=-1)
    if prefix is not None:
        prefix_k, prefix_v = prefix.to(qkv.dtype).expand(qkv.shape[0], -1, -1).chunk(2, dim=-1)
        k, v = torch.cat([prefix_k, k], dim=1), torch.cat([prefix_v, v], dim=1)
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (q[:, :queries], k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


# In the kernels N is the token count, P the prefix length, Q the query count, H the head count and D the head width.
# A program takes OUTER rows of one image and head, and meets the other side INNER rows at a time, then TAIL at a time.
# Keys are numbered with the prefix last, so that a ragged end of the tokens and a short prefix share one narrow tile.
# Softmax works in base 2.


@triton.jit
def _dot(a, b, total=None):
    return tl.dot(a, b, total, input_precision="ieee")  # by default, fp32 operands are rounded to 10 bits


@triton.jit
def _place(COUNT: tl.constexpr, OUTER: tl.constexpr, H: tl.constexpr):
    """This program's image and head, and its rows among COUNT."""
    tiles: tl.constexpr = (COUNT + OUTER - 1) // OUTER
    program = tl.program_id(0)
    return program // tiles // H, program // tiles % H, program % tiles * OUTER + tl.arange(0, OUTER)


@triton.jit
def _start(tensor, image, head, ROWS: tl.constexpr, STRIDE: tl.constexpr, D: tl.constexpr):
    return tensor + image.to(tl.int64) * (ROWS * STRIDE) + head * D


@triton.jit
def _tile(start, rows, inside, STRIDE: tl.constexpr, D: tl.constexpr):
    """Pointers to these rows, and their mask. `inside` is None where all the rows exist."""
    cols = tl.arange(0, triton.next_power_of_2(D))[None, :]
    mask = cols < D
    if inside is not None:
        mask &= inside[:, None]
    return start + rows[:, None] * STRIDE + cols, mask


@triton.jit
def _load(start, rows, inside, STRIDE: tl.constexpr, D: tl.constexpr):
    pointers, mask = _tile(start, rows, inside, STRIDE, D)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def _store(start, rows, inside, values, STRIDE: tl.constexpr, D: tl.constexpr):
    pointers, mask = _tile(start, rows, inside, STRIDE, D)
    tl.store(pointers, values.to(start.dtype.element_ty), mask)


@triton.jit
def _load_keys(qkv, prefix, rows, N: tl.constexpr, P: tl.constexpr, W: tl.constexpr, D: tl.constexpr):
    """Keys and values that may run on from the tokens into the prefix."""
    pointers, mask = _tile(qkv + W, rows, rows < N + P, 3 * W, D)
    if P > 0:
        pointers = tl.where(rows[:, None] < N, pointers, _tile(prefix, rows - N, None, 2 * W, D)[0])
    return tl.load(pointers, mask, other=0.0), tl.load(pointers + W, mask, other=0.0)


@triton.jit
def _softmax_step(scores, v, top, mass, total, D: tl.constexpr):
    scale: tl.constexpr = 1.4426950408889634 / D**0.5
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    p = tl.exp2(scores * scale - new_top[:, None])
    shrink = tl.exp2(top - new_top)
    return new_top, mass * shrink + tl.sum(p, 1), _dot(p.to(v.dtype), v, total * shrink[:, None])


@triton.jit(do_not_specialize=["batch", "group"])
def _attention_forward(
    qkv, prefix, old_qkv, old_prefix, out, old_out, lse, batch, group,
    N: tl.constexpr, P: tl.constexpr, Q: tl.constexpr, H: tl.constexpr, D: tl.constexpr,
    OUTER: tl.constexpr, INNER: tl.constexpr, TAIL: tl.constexpr,
):  # fmt: skip
    W: tl.constexpr = H * D
    stacked, head, rows = _place(Q, OUTER, H)
    image = stacked
    if old_out is not None:
        image = tl.where(stacked < batch, stacked, stacked - batch)
        qkv, out = tl.where(stacked < batch, qkv, old_qkv), tl.where(stacked < batch, out, old_out)
        if P > 0:
            prefix = tl.where(stacked < batch, prefix, old_prefix)
    qkv = _start(qkv, image, head, N, 3 * W, D)
    if P > 0:
        prefix = _start(prefix, image // group, head, P, 2 * W, D)

    q = _load(qkv, rows, rows < Q, 3 * W, D)
    top, mass = tl.full([OUTER], -float("inf"), tl.float32), tl.zeros([OUTER], tl.float32)
    total = tl.zeros(q.shape, tl.float32)
    for start in tl.static_range(N // INNER * INNER, N + P, TAIL):
        last = start + tl.arange(0, TAIL)
        last_k, last_v = _load_keys(qkv, prefix, last, N, P, W, D)
        scores = tl.where(last[None, :] < N + P, _dot(q, last_k.T), -float("inf"))
        top, mass, total = _softmax_step(scores, last_v, top, mass, total, D)
    for first in range(0, N // INNER * INNER, INNER):
        keys = first + tl.arange(0, INNER)
        k, v = _load(qkv + W, keys, None, 3 * W, D), _load(qkv + 2 * W, keys, None, 3 * W, D)
        top, mass, total = _softmax_step(_dot(q, k.T), v, top, mass, total, D)

    _store(_start(out, image, head, Q, W, D), rows, rows < Q, total * (1 / mass)[:, None], W, D)
    new_half = tl.broadcast_to(stacked, rows.shape) < batch  # the interpreter refuses a scalar mask
    tl.store(lse + (image * H + head) * tl.cdiv(Q, OUTER) * OUTER + rows, top + tl.log2(mass), new_half)


@triton.jit
def _query_step(scores, k, v, grad, lse, delta, total, D: tl.constexpr):
    p = tl.exp2(scores * (1.4426950408889634 / D**0.5) - lse[:, None])
    return _dot((p * (_dot(grad, v.T) - delta[:, None])).to(k.dtype), k, total)


@triton.jit(do_not_specialize=["group"])
def _attention_backward_queries(
    qkv, prefix, out, lse, grad_out, delta, grad_qkv, group,
    N: tl.constexpr, P: tl.constexpr, Q: tl.constexpr, H: tl.constexpr, D: tl.constexpr,
    OUTER: tl.constexpr, INNER: tl.constexpr, TAIL: tl.constexpr,
):  # fmt: skip
    """Writes delta = Σ out · grad_out for the next kernel, and the queries' gradient if it is wanted."""
    W: tl.constexpr = H * D
    image, head, rows = _place(Q, OUTER, H)
    qkv = _start(qkv, image, head, N, 3 * W, D)
    if P > 0:
        prefix = _start(prefix, image // group, head, P, 2 * W, D)
    stats = (image * H + head) * tl.cdiv(Q, OUTER) * OUTER + rows

    grad = _load(_start(grad_out, image, head, Q, W, D), rows, rows < Q, W, D)
    result = _load(_start(out, image, head, Q, W, D), rows, rows < Q, W, D)
    if grad_qkv is not None:
        q, row_lse = _load(qkv, rows, rows < Q, 3 * W, D), tl.load(lse + stats)
    row_delta = tl.sum(result.to(tl.float32) * grad, 1)
    if grad_qkv is not None:
        total = tl.zeros(q.shape, tl.float32)
        for start in tl.static_range(N // INNER * INNER, N + P, TAIL):
            last = start + tl.arange(0, TAIL)
            last_k, last_v = _load_keys(qkv, prefix, last, N, P, W, D)
            scores = tl.where(last[None, :] < N + P, _dot(q, last_k.T), -float("inf"))
            total = _query_step(scores, last_k, last_v, grad, row_lse, row_delta, total, D)
        for first in range(0, N // INNER * INNER, INNER):
            keys = first + tl.arange(0, INNER)
            k, v = _load(qkv + W, keys, None, 3 * W, D), _load(qkv + 2 * W, keys, None, 3 * W, D)
            total = _query_step(_dot(q, k.T), k, v, grad, row_lse, row_delta, total, D)
        _store(_start(grad_qkv, image, head, N, 3 * W, D), rows, rows < Q, total * D**-0.5, 3 * W, D)
    tl.store(delta + stats, row_delta)


@triton.jit
def _key_step(k, v, qkv, grad_out, lse, delta, rows, inside, grad_k, grad_v, W: tl.constexpr, D: tl.constexpr):
    """Rows past the last query add nothing, as their `grad_out` and `delta` are zero."""
    q, grad = _load(qkv, rows, inside, 3 * W, D), _load(grad_out, rows, inside, W, D)
    p = tl.exp2(_dot(k, q.T) * (1.4426950408889634 / D**0.5) - tl.load(lse + rows)[None, :])
    grad_scores = p * (_dot(v, grad.T) - tl.load(delta + rows)[None, :])
    return _dot(grad_scores.to(q.dtype), q, grad_k), _dot(p.to(q.dtype), grad, grad_v)


@triton.jit(do_not_specialize=["group"])
def _attention_backward_keys(
    qkv, prefix, lse, grad_out, delta, grad_qkv, grad_prefix, group,
    N: tl.constexpr, P: tl.constexpr, Q: tl.constexpr, H: tl.constexpr, D: tl.constexpr,
    OUTER: tl.constexpr, INNER: tl.constexpr, TAIL: tl.constexpr,
):  # fmt: skip
    """Writes the gradient of the keys and values: each image's prefix, and its own tokens if they are wanted."""
    W: tl.constexpr = H * D
    skipped: tl.constexpr = N if grad_qkv is None else 0
    image, head, rows = _place(N + P - skipped, OUTER, H)
    rows += skipped
    qkv, grad_out = _start(qkv, image, head, N, 3 * W, D), _start(grad_out, image, head, Q, W, D)
    if P > 0:
        prefix = _start(prefix, image // group, head, P, 2 * W, D)
    lse += (image * H + head) * tl.cdiv(Q, OUTER) * OUTER
    delta += (image * H + head) * tl.cdiv(Q, OUTER) * OUTER

    k, v = _load_keys(qkv, prefix, rows, N, P, W, D)
    grad_k, grad_v = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    for start in tl.static_range(Q // INNER * INNER, Q, TAIL):
        last = start + tl.arange(0, TAIL)
        grad_k, grad_v = _key_step(k, v, qkv, grad_out, lse, delta, last, last < Q, grad_k, grad_v, W, D)
    for first in range(0, Q // INNER * INNER, INNER):
        queries = first + tl.arange(0, INNER)
        grad_k, grad_v = _key_step(k, v, qkv, grad_out, lse, delta, queries, None, grad_k, grad_v, W, D)

    grad_k *= D**-0.5
    if grad_qkv is not None:
        grad_qkv = _start(grad_qkv, image, head, N, 3 * W, D)
        _store(grad_qkv + W, rows, rows < N, grad_k, 3 * W, D)
        _store(grad_qkv + 2 * W, rows, rows < N, grad_v, 3 * W, D)
    if P > 0:  # noqa: SIM102 (one test is made at compile time, the other at run time)
        if tl.max(rows) >= N:
            grad_prefix, inside = _start(grad_prefix, image, head, P, 2 * W, D), (rows >= N) & (rows < N + P)
            _store(grad_prefix, rows - N, inside, grad_k, 2 * W, D)
            _store(grad_prefix + W, rows - N, inside, grad_v, 2 * W, D)


def _outer(qkv: Tensor, head: int) -> int:
    """The same in all three kernels, which pad the per-query statistics to it."""
    if qkv.dtype == torch.float32:
        return 16
    # 64 rows of a wide head spill, unless the tensor cores read their operands from shared memory.
    return 32 if head > 64 and architecture() not in (HOPPER, 100) else 64


def _launch(kernel: Any, images: int, rows: int, tokens: int, extra: int, *args: Any, **shape: int) -> None:
    """Covers `rows` rows of each image and head, each against `tokens` + `extra` rows of the other side."""
    outer = _outer(args[0], shape["D"])
    inner, warps, stages = (16, 8, 1) if outer == 16 else (16, 4, 2) if shape["D"] > 64 else (32, 4, 3)
    tail = min(inner, max(16, triton.next_power_of_2(tokens % inner + extra)))
    grid = (images * shape["H"] * triton.cdiv(rows, outer),)
    limit = 255 if outer == 16 or architecture() == 100 else None  # left to itself, ptxas spills these to fit more
    kernel[grid](
        *args, **shape, OUTER=outer, INNER=inner, TAIL=tail, **options(warps, num_stages=stages, maxnreg=limit)
    )


def _shape(qkv: Tensor, prefix: Tensor | None, heads: int, queries: int) -> dict[str, int]:
    length = 0 if prefix is None else prefix.shape[1]
    return {"N": qkv.shape[1], "P": length, "Q": queries, "H": heads, "D": qkv.shape[2] // 3 // heads}


def _forward_outputs(
    qkv: Tensor, prefix: Tensor | None, old_qkv: Tensor | None, old_prefix: Tensor | None, heads: int, queries: int
) -> tuple[Tensor, Tensor, Tensor]:
    batch, width = qkv.shape[0], qkv.shape[2] // 3
    outer = _outer(qkv, width // heads)
    return (
        qkv.new_empty(batch, queries, width),
        qkv.new_empty(0 if old_qkv is None and old_prefix is None else batch, queries, width),
        qkv.new_empty(batch, heads, (queries + outer - 1) // outer, outer, dtype=torch.float32),
    )


@torch.library.custom_op("nacre::prefix_attention", mutates_args=())
def forward_op(
    qkv: Tensor, prefix: Tensor | None, old_qkv: Tensor | None, old_prefix: Tensor | None, heads: int, queries: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the new half's result, the old half's (empty if there is none), and the log-sum-exp."""
    out, old_out, lse = _forward_outputs(qkv, prefix, old_qkv, old_prefix, heads, queries)
    shape, batch = _shape(qkv, prefix, heads, queries), len(qkv)
    old = qkv if old_qkv is None else old_qkv, prefix if old_prefix is None else old_prefix
    _launch(
        _attention_forward, batch + len(old_out), queries, shape["N"], shape["P"],
        *map(contiguous, (qkv, prefix, *old)), out, old_out if len(old_out) else None, lse,
        batch, 1 if prefix is None else batch // len(prefix), **shape,
    )  # fmt: skip
    return out, old_out, lse


def _backward_outputs(
    grad: Tensor, qkv: Tensor, prefix: Tensor | None, out: Tensor, lse: Tensor, to_qkv: bool
) -> tuple[Tensor, Tensor]:
    batch, tokens, packed = qkv.shape
    shares = lse.new_empty(batch, 0 if prefix is None else prefix.shape[1], packed // 3 * 2)
    return qkv.new_empty(batch if to_qkv else 0, tokens, packed), shares


@torch.library.custom_op("nacre::prefix_attention_backward", mutates_args=())
def backward_op(
    grad: Tensor, qkv: Tensor, prefix: Tensor | None, out: Tensor, lse: Tensor, to_qkv: bool
) -> tuple[Tensor, Tensor]:
    """Returns the gradient of `qkv` (if `to_qkv`), and each image's fp32 share of the prefix's."""
    grad_qkv, shares = _backward_outputs(grad, qkv, prefix, out, lse, to_qkv)
    batch, queries, width = out.shape
    shape = _shape(qkv, prefix, lse.shape[1], queries)
    tokens, length = shape["N"], shape["P"]
    if queries < tokens:
        grad_qkv[:, queries:, :width] = 0
    sources, grad, delta = (qkv.contiguous(), contiguous(prefix)), grad.contiguous(), torch.empty_like(lse)
    wanted, group = grad_qkv if to_qkv else None, 1 if prefix is None else batch // len(prefix)
    _launch(
        _attention_backward_queries, batch, queries, tokens, length,
        *sources, out, lse, grad, delta, wanted, group, **shape,
    )  # fmt: skip
    _launch(
        _attention_backward_keys, batch, tokens * to_qkv + length, queries, 0,
        *sources, lse, grad, delta, wanted, shares, group, **shape,
    )  # fmt: skip
    return grad_qkv, shares


forward_op.register_fake(_forward_outputs)
backward_op.register_fake(_backward_outputs)


def prefix_attention(
    qkv: Pair, prefix: Pair | None, heads: int, queries: int | None = None, fused: bool = True
) -> Pair:
    batch, tokens, packed = qkv.new.shape
    if prefix is not None and (prefix.new.shape[0] not in (1, batch) or 3 * prefix.new.shape[2] != 2 * packed):
        raise ValueError(f"a prefix of shape {tuple(prefix.new.shape)} does not fit QKV of {tuple(qkv.new.shape)}")
    count = tokens if queries is None else queries
    if not fused:
        return lift(lambda qkv, prefix: reference(qkv, prefix, heads, count), qkv, prefix)
    to_qkv, dtype = qkv.new.requires_grad, qkv.new.dtype
    extra, old_extra = (None, None) if prefix is None else prefix.map(lambda half: half.detach().to(dtype))
    out, old, lse = forward_op(qkv.new.detach(), extra, qkv.old, old_extra, heads, count)

    def rule(qkv: Tensor, extra: Tensor | None, out: Tensor, lse: Tensor, grad: Tensor) -> list[Tensor | None]:
        grad_qkv, shares = backward_op(grad, qkv, extra, out, lse, to_qkv)
        return [grad_qkv if to_qkv else None, None if extra is None else shares.sum_to_size(extra.shape)]

    (new,) = attach([out], [qkv.new, None if prefix is None else prefix.new], [qkv.new.detach(), extra, out, lse], rule)
    return Pair(new, old if old.shape[0] else None)
