"""Multi-head attention whose keys and values are extended by a prefix.

    qkv     [batch, tokens, 3 * width]    queries, keys and values, as the QKV layer packs them
    prefix  [1 or batch, length, 2 * width]    extra keys and values, shared or per image; None when there are none
    result  [batch, queries, width]       for the first `queries` tokens

Both inputs are read in place. Either may have an old half, which gives a prefix per half of the batch.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nacre_kernels.dispatch import dot, is_hopper, uses_triton
from nacre_kernels.pair import Pair, lift, unstack


def reference(qkv: Tensor, prefix: Tensor | None, heads: int, queries: int) -> Tensor:
    q, k, v = qkv.chunk(3, dim=-1)
    if prefix is not None:
        prefix_k, prefix_v = prefix.to(qkv.dtype).expand(qkv.shape[0], -1, -1).chunk(2, dim=-1)
        k, v = torch.cat([prefix_k, k], dim=1), torch.cat([prefix_v, v], dim=1)
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (q[:, :queries], k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


# In the kernels N is the token count, P the prefix length, Q the query count, H the head count and D the head width.
# A descriptor sees its tensor as [image, head, row, D]; it reads zeros past the edges, and writes nothing there.
# Keys are numbered with the prefix last, so that a ragged end of the tokens and a short prefix share one narrow tile.
# Softmax works in base 2.


@triton.jit
def _load(tiles, image, head, row):
    return tiles.load([image, head, row, 0]).reshape(tiles.block_shape[2], tiles.block_shape[3])


@triton.jit
def _store(tiles, image, head, row, values):
    tiles.store([image, head, row, 0], values.to(tiles.dtype).reshape(1, 1, values.shape[0], values.shape[1]))


@triton.jit
def _place(COUNT: tl.constexpr, ROWS: tl.constexpr, H: tl.constexpr, REVERSE: tl.constexpr):
    """This program's image and head, and which tile of the COUNT rows it takes."""
    tiles: tl.constexpr = (COUNT + ROWS - 1) // ROWS
    program = tl.num_programs(0) - 1 - tl.program_id(0) if REVERSE else tl.program_id(0)
    return program // tiles // H, program // tiles % H, program % tiles


@triton.jit
def _prefix_tile(tail, first, N: tl.constexpr, P: tl.constexpr, H: tl.constexpr, D: tl.constexpr):
    """Where the keys from `first` on lie in a prefix, and which of them do."""
    rows = first - N + tl.arange(0, tail.block_shape[2])[:, None]
    cols = tl.arange(0, tail.block_shape[3])[None, :]
    return rows * 2 * H * D + cols, (rows >= 0) & (rows < P) & (cols < D)


@triton.jit
def _load_tail(tail, prefix, image, head, first, N: tl.constexpr, P: tl.constexpr, H: tl.constexpr, D: tl.constexpr):
    k, v = _load(tail, image, H + head, first), _load(tail, image, 2 * H + head, first)
    if P > 0:
        at, mask = _prefix_tile(tail, first, N, P, H, D)
        k += tl.load(prefix + head * D + at, mask, other=0.0).to(k.dtype)
        v += tl.load(prefix + (H + head) * D + at, mask, other=0.0).to(v.dtype)
    return k, v, (first + tl.arange(0, k.shape[0]) < N + P)[None, :]


@triton.jit
def _softmax_step(scores, v, top, mass, total, D: tl.constexpr):
    scale: tl.constexpr = 1.4426950408889634 / D**0.5
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    p = tl.exp2(scores * scale - new_top[:, None])
    shrink = tl.exp2(top - new_top)
    return new_top, mass * shrink + tl.sum(p, 1), dot(p.to(v.dtype), v, total * shrink[:, None])


@triton.jit(do_not_specialize=["batch", "group"])
def _attention_forward(
    queries, keys, tail, prefix, old_queries, old_keys, old_tail, old_prefix, out, out_rows, lse, batch, group,
    N: tl.constexpr, P: tl.constexpr, Q: tl.constexpr, H: tl.constexpr, D: tl.constexpr, REVERSE: tl.constexpr,
):  # fmt: skip
    outer: tl.constexpr = queries.block_shape[2]
    inner: tl.constexpr = keys.block_shape[2]
    stacked, head, tile = _place(Q, outer, H, REVERSE)
    image = stacked
    if out_rows is not None:  # noqa: SIM102 (one test is made at compile time, the other at run time)
        if stacked >= batch:
            image, queries, keys, tail = stacked - batch, old_queries, old_keys, old_tail
            if P > 0:
                prefix = old_prefix
    if P > 0:
        prefix += image // group * P * 2 * H * D

    q = _load(queries, image, head, tile * outer)
    top, mass = tl.full([outer], -float("inf"), tl.float32), tl.zeros([outer], tl.float32)
    total = tl.zeros(q.shape, tl.float32)
    for first in range(0, N // inner * inner, inner):
        k, v = _load(keys, image, H + head, first), _load(keys, image, 2 * H + head, first)
        top, mass, total = _softmax_step(dot(q, k.T), v, top, mass, total, D)
    narrow: tl.constexpr = tail.block_shape[2]
    for last in tl.static_range(N // inner * inner, N + P, narrow):
        last_k, last_v, visible = _load_tail(tail, prefix, image, head, last, N, P, H, D)
        top, mass, total = _softmax_step(
            tl.where(visible, dot(q, last_k.T), -float("inf")), last_v, top, mass, total, D
        )
    total *= (1 / mass)[:, None]
    if out_rows is not None:
        _store(out_rows, stacked, head, tile * outer, total)
    if stacked < batch:
        _store(out, image, head, tile * outer, total)
        tl.store(
            lse + ((image * H + head) * tl.cdiv(Q, outer) + tile) * outer + tl.arange(0, outer), top + tl.log2(mass)
        )


@triton.jit(do_not_specialize=["group"])
def _attention_backward_queries(
    queries, keys, tail, prefix, out, grad_out, lse, delta, grad_queries, grad_prefix, group,
    N: tl.constexpr, P: tl.constexpr, Q: tl.constexpr, H: tl.constexpr, D: tl.constexpr, REVERSE: tl.constexpr,
):  # fmt: skip
    """Writes these queries' share of the prefix's gradient and, if wanted, their own and delta = Σ out · grad_out."""
    outer: tl.constexpr = queries.block_shape[2]
    inner: tl.constexpr = keys.block_shape[2]
    scale: tl.constexpr = 1.4426950408889634 / D**0.5
    image, head, tile = _place(Q, outer, H, REVERSE)
    stats = ((image * H + head) * tl.cdiv(Q, outer) + tile) * outer + tl.arange(0, outer)
    if P > 0:
        prefix += image // group * P * 2 * H * D
        grad_prefix += (image * tl.cdiv(Q, outer) + tile).to(tl.int64) * P * 2 * H * D

    row_lse = tl.load(lse + stats)[:, None]
    q, grad = _load(queries, image, head, tile * outer), _load(grad_out, image, head, tile * outer)
    row_delta = tl.sum(_load(out, image, head, tile * outer).to(tl.float32) * grad, 1)
    total = tl.zeros(q.shape, tl.float32)
    if grad_queries is not None:
        tl.store(delta + stats, row_delta)
        for first in range(0, N // inner * inner, inner):
            k, v = _load(keys, image, H + head, first), _load(keys, image, 2 * H + head, first)
            p = tl.exp2(dot(q, k.T) * scale - row_lse)
            total = dot((p * (dot(grad, v.T) - row_delta[:, None])).to(k.dtype), k, total)
    narrow: tl.constexpr = tail.block_shape[2]
    for last in tl.static_range(N // inner * inner, N + P, narrow):
        last_k, last_v, visible = _load_tail(tail, prefix, image, head, last, N, P, H, D)
        last_p = tl.exp2(tl.where(visible, dot(q, last_k.T) * scale - row_lse, -float("inf")))
        grad_scores = (last_p * (dot(grad, last_v.T) - row_delta[:, None])).to(q.dtype)
        total = dot(grad_scores, last_k, total)
        if P > 0:
            at, mask = _prefix_tile(tail, last, N, P, H, D)
            tl.store(grad_prefix + head * D + at, dot(q.T, grad_scores).T * D**-0.5, mask)
            tl.store(grad_prefix + (H + head) * D + at, dot(grad.T, last_p.to(q.dtype)).T, mask)
    if grad_queries is not None:
        _store(grad_queries, image, head, tile * outer, total * D**-0.5)


@triton.jit
def _key_step(k, v, queries, grad_out, lse, delta, image, head, first, grad_k, grad_v, D: tl.constexpr):
    """Rows past the last query add nothing, as their `grad_out` and `delta` are zero."""
    q, grad = _load(queries, image, head, first), _load(grad_out, image, head, first)
    rows = first + tl.arange(0, q.shape[0])
    p = tl.exp2(dot(k, q.T) * (1.4426950408889634 / D**0.5) - tl.load(lse + rows)[None, :])
    grad_scores = p * (dot(v, grad.T) - tl.load(delta + rows)[None, :])
    return dot(grad_scores.to(q.dtype), q, grad_k), dot(p.to(q.dtype), grad, grad_v)


@triton.jit
def _attention_backward_keys(
    keys, queries, grad_out, last_queries, last_grad_out, lse, delta, grad_keys,
    N: tl.constexpr, Q: tl.constexpr, H: tl.constexpr, D: tl.constexpr, REVERSE: tl.constexpr,
):  # fmt: skip
    """Writes the gradient of the tokens' own keys and values."""
    outer: tl.constexpr = keys.block_shape[2]
    inner: tl.constexpr = queries.block_shape[2]
    image, head, tile = _place(N, outer, H, REVERSE)
    lse += (image * H + head) * tl.cdiv(Q, outer) * outer
    delta += (image * H + head) * tl.cdiv(Q, outer) * outer
    k, v = _load(keys, image, H + head, tile * outer), _load(keys, image, 2 * H + head, tile * outer)
    grad_k, grad_v = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    for first in range(0, Q // inner * inner, inner):
        grad_k, grad_v = _key_step(k, v, queries, grad_out, lse, delta, image, head, first, grad_k, grad_v, D)
    narrow: tl.constexpr = last_queries.block_shape[2]
    for last in tl.static_range(Q // inner * inner, Q, narrow):
        grad_k, grad_v = _key_step(k, v, last_queries, last_grad_out, lse, delta, image, head, last, grad_k, grad_v, D)
    _store(grad_keys, image, H + head, tile * outer, grad_k * D**-0.5)
    _store(grad_keys, image, 2 * H + head, tile * outer, grad_v)


TUNED = {"forward": (64, 3, None, False), "queries": (32, 3, None, False), "keys": (32, 3, None, False)}


class _Tiles(NamedTuple):
    """A program takes `outer` rows, and meets the other side `inner` rows at a time."""

    head: int
    outer: int
    inner: int
    stages: int
    registers: int | None = None
    reverse: bool = False

    @staticmethod
    def choose(kernel: str, qkv: Tensor, heads: int) -> "_Tiles":
        head = qkv.shape[2] // 3 // heads
        if qkv.dtype == torch.float32:
            return _Tiles(head, _outer(qkv), 16, 1)
        if head > 64 or not is_hopper():
            return _Tiles(head, _outer(qkv), 16, 2)
        return _Tiles(head, _outer(qkv), *TUNED[kernel])

    def tail(self, tokens: int, extra: int = 0) -> int:
        return min(self.inner, max(16, triton.next_power_of_2(tokens % self.inner + extra)))

    def describe(self, tensor: Tensor, rows: int) -> TensorDescriptor:
        by_head = tensor.unflatten(2, (-1, self.head)).transpose(1, 2)
        strides = [tensor.stride(0), self.head, tensor.stride(1), 1]
        return TensorDescriptor(tensor, list(by_head.shape), strides, [1, 1, rows, triton.next_power_of_2(self.head)])

    def sources(self, qkv: Tensor, prefix: Tensor | None, queries: int) -> tuple[Any, ...]:
        qkv, tail = qkv.contiguous(), self.tail(qkv.shape[1], 0 if prefix is None else prefix.shape[1])
        described = (
            self.describe(qkv[:, :queries], self.outer),
            self.describe(qkv, self.inner),
            self.describe(qkv, tail),
        )
        return *described, None if prefix is None else prefix.contiguous()

    def launch(self, kernel: Any, images: int, rows: int, *args: Any, **shape: int) -> None:
        grid = (images * shape["H"] * triton.cdiv(rows, self.outer),)
        kernel[grid](
            *args,
            **shape,
            D=self.head,
            REVERSE=self.reverse,
            maxnreg=self.registers,
            num_warps=4,
            num_stages=self.stages,
        )


def _outer(qkv: Tensor) -> int:
    """The same in all three kernels, which share the per-query statistics tile by tile."""
    return 16 if qkv.dtype == torch.float32 else 64


def _forward_outputs(
    qkv: Tensor, prefix: Tensor | None, old_qkv: Tensor | None, old_prefix: Tensor | None, heads: int, queries: int
) -> tuple[Tensor, Tensor, Tensor]:
    batch, width, outer = qkv.shape[0], qkv.shape[2] // 3, _outer(qkv)
    return (
        qkv.new_empty(batch, queries, width),
        qkv.new_empty(0 if old_qkv is None and old_prefix is None else 2 * batch, queries, width),
        qkv.new_empty(batch, heads, (queries + outer - 1) // outer, outer, dtype=torch.float32),
    )


@torch.library.custom_op("nacre::prefix_attention", mutates_args=())
def forward_op(
    qkv: Tensor, prefix: Tensor | None, old_qkv: Tensor | None, old_prefix: Tensor | None, heads: int, queries: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the new half's result, both halves' stacked (if there is an old one), and the log-sum-exp."""
    out, rows, lse = _forward_outputs(qkv, prefix, old_qkv, old_prefix, heads, queries)
    tiles, (batch, tokens, _) = _Tiles.choose("forward", qkv, heads), qkv.shape
    old: tuple[Any, ...] = (None,) * 4
    if len(rows):
        old = tiles.sources(qkv if old_qkv is None else old_qkv, prefix if old_prefix is None else old_prefix, queries)
    groups, length = (1, 0) if prefix is None else prefix.shape[:2]
    tiles.launch(
        _attention_forward, len(rows) or batch, queries,
        *tiles.sources(qkv, prefix, queries), *old, tiles.describe(out, tiles.outer),
        tiles.describe(rows, tiles.outer) if len(rows) else None, lse, batch, batch // groups,
        N=tokens, P=length, Q=queries, H=heads,
    )  # fmt: skip
    return out, rows, lse


def _backward_outputs(
    grad: Tensor, qkv: Tensor, prefix: Tensor | None, out: Tensor, lse: Tensor, to_qkv: bool
) -> tuple[Tensor, Tensor]:
    batch, tokens, packed = qkv.shape
    shares = lse.new_empty(batch, lse.shape[2], 0 if prefix is None else prefix.shape[1], packed // 3 * 2)
    return qkv.new_empty(batch if to_qkv else 0, tokens, packed), shares


@torch.library.custom_op("nacre::prefix_attention_backward", mutates_args=())
def backward_op(
    grad: Tensor, qkv: Tensor, prefix: Tensor | None, out: Tensor, lse: Tensor, to_qkv: bool
) -> tuple[Tensor, Tensor]:
    """Returns the gradient of `qkv` (if `to_qkv`), and each image's and query tile's fp32 share of the prefix's."""
    grad_qkv, shares = _backward_outputs(grad, qkv, prefix, out, lse, to_qkv)
    (batch, queries, width), tokens, heads = out.shape, qkv.shape[1], lse.shape[1]
    grad, qkv, delta = grad.contiguous(), qkv.contiguous(), torch.empty_like(lse)
    groups, length = (1, 0) if prefix is None else prefix.shape[:2]
    if queries < tokens:
        grad_qkv[:, queries:, :width] = 0

    tiles = _Tiles.choose("queries", qkv, heads)
    tiles.launch(
        _attention_backward_queries, batch, queries,
        *tiles.sources(qkv, prefix, queries), tiles.describe(out, tiles.outer), tiles.describe(grad, tiles.outer),
        lse, delta, tiles.describe(grad_qkv[:, :queries], tiles.outer) if to_qkv else None, shares, batch // groups,
        N=tokens, P=length, Q=queries, H=heads,
    )  # fmt: skip
    if to_qkv:
        tiles = _Tiles.choose("keys", qkv, heads)
        met = [tiles.describe(x, rows) for rows in (tiles.inner, tiles.tail(queries)) for x in (qkv[:, :queries], grad)]
        tiles.launch(
            _attention_backward_keys, batch, tokens,
            tiles.describe(qkv, tiles.outer), *met, lse, delta, tiles.describe(grad_qkv, tiles.outer),
            N=tokens, Q=queries, H=heads,
        )  # fmt: skip
    return grad_qkv, shares


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    out, rows, lse = output
    ctx.save_for_backward(*inputs[:2], out, lse)
    ctx.mark_non_differentiable(rows, lse)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    qkv, prefix, out, lse = ctx.saved_tensors
    to_qkv, to_prefix = ctx.needs_input_grad[:2]
    grad_qkv, shares = backward_op(grad, qkv, prefix, out, lse, to_qkv)
    grad_prefix = shares.unflatten(0, (prefix.shape[0], -1)).sum((1, 2)).to(prefix.dtype) if to_prefix else None
    return grad_qkv if to_qkv else None, grad_prefix, None, None, None, None


forward_op.register_fake(_forward_outputs)
forward_op.register_autograd(_differentiate, setup_context=_save)
backward_op.register_fake(_backward_outputs)


def prefix_attention(qkv: Pair, prefix: Pair | None, heads: int, queries: int | None = None) -> Pair:
    batch, tokens, packed = qkv.new.shape
    if prefix is not None and (prefix.new.shape[0] not in (1, batch) or 3 * prefix.new.shape[2] != 2 * packed):
        raise ValueError(f"a prefix of shape {tuple(prefix.new.shape)} does not fit QKV of {tuple(qkv.new.shape)}")
    count = tokens if queries is None else queries
    if not uses_triton(qkv.new):
        return lift(lambda qkv, prefix: reference(qkv, prefix, heads, count), qkv, prefix)
    prefix_new, prefix_old = (None, None) if prefix is None else prefix[:2]
    new, rows, _ = forward_op(qkv.new, prefix_new, qkv.old, prefix_old, heads, count)
    return unstack(new, rows) if rows.shape[0] else Pair(new)
