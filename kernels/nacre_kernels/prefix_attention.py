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

from nacre_kernels.dispatch import dot, is_hopper, uses_triton
from nacre_kernels.pair import Pair, lift, needs_grad, unstack


def reference(qkv: Tensor, prefix: Tensor | None, heads: int, queries: int) -> Tensor:
    q, k, v = qkv.chunk(3, dim=-1)
    if prefix is not None:
        prefix_k, prefix_v = prefix.to(qkv.dtype).expand(qkv.shape[0], -1, -1).chunk(2, dim=-1)
        k, v = torch.cat([prefix_k, k], dim=1), torch.cat([prefix_v, v], dim=1)
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (q[:, :queries], k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


# In the kernels N is the token count, P the prefix length, Q the query count, W the width and D the head width.
# Keys are numbered with the prefix last, so that a ragged end of the tokens and a short prefix share one narrow tile.


@triton.jit
def _tile(base, rows, first, end, STRIDE: tl.constexpr, D: tl.constexpr):
    cols = tl.arange(0, triton.next_power_of_2(D))[None, :]
    rows = rows[:, None]
    return base + (rows - first) * STRIDE + cols, (rows >= first) & (rows < end) & (cols < D)


@triton.jit
def _load(base, rows, first, end, STRIDE: tl.constexpr, D: tl.constexpr):
    pointers, mask = _tile(base, rows, first, end, STRIDE, D)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def _store(base, rows, first, end, values, STRIDE: tl.constexpr, D: tl.constexpr):
    pointers, mask = _tile(base, rows, first, end, STRIDE, D)
    tl.store(pointers, values.to(base.dtype.element_ty), mask)


@triton.jit
def _load_keys(qkv, prefix, rows, N: tl.constexpr, P: tl.constexpr, W: tl.constexpr, D: tl.constexpr):
    k = _load(qkv + W, rows, 0, N, 3 * W, D)
    v = _load(qkv + 2 * W, rows, 0, N, 3 * W, D)
    if P > 0:
        k += _load(prefix, rows, N, N + P, 2 * W, D).to(k.dtype)
        v += _load(prefix + W, rows, N, N + P, 2 * W, D).to(v.dtype)
    return k, v


@triton.jit
def _place(COUNT: tl.constexpr, SPAN: tl.constexpr, W: tl.constexpr, D: tl.constexpr):
    """This program's image and head, and which SPAN of the COUNT rows it covers."""
    spans: tl.constexpr = (COUNT + SPAN - 1) // SPAN
    program = tl.program_id(0)
    return (program // spans // (W // D)).to(tl.int64), program // spans % (W // D), program % spans * SPAN


@triton.jit
def _softmax_step(q, k, v, visible, top, mass, total, D: tl.constexpr):
    scores = dot(q, k.T)
    if visible is not None:
        scores = tl.where(visible[None, :], scores, -float("inf"))
    scale: tl.constexpr = 1.4426950408889634 / D**0.5
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    p = tl.exp2(scores * scale - new_top[:, None])
    shrink = tl.exp2(top - new_top)
    return new_top, mass * shrink + tl.sum(p, 1), dot(p.to(v.dtype), v, total * shrink[:, None])


@triton.jit(do_not_specialize=["batch", "sources", "group"])
def _forward(
    qkv, prefix, out, out_new, qkv_new, lse, batch, sources, group,
    N: tl.constexpr, P: tl.constexpr, Q: tl.constexpr, W: tl.constexpr, D: tl.constexpr,
    OUTER: tl.constexpr, INNER: tl.constexpr, TAIL: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    image, head, first = _place(Q, SPAN, W, D)
    qkv += image % sources * N * 3 * W + head * D
    if P > 0:
        prefix += image // group * P * 2 * W + head * D
    whole: tl.constexpr = N // INNER * INNER
    if SPAN > OUTER:
        held = ()
        for start in tl.static_range(0, whole, INNER):
            held += (_load_keys(qkv, prefix, start + tl.arange(0, INNER), N, 0, W, D),)
    tails = ()
    for start in tl.static_range(whole, N + P, TAIL):
        tails += (_load_keys(qkv, prefix, start + tl.arange(0, TAIL), N, P, W, D),)

    for offset in range(0, SPAN, OUTER):
        rows = first + offset + tl.arange(0, OUTER)
        q = _load(qkv, rows, 0, Q, 3 * W, D)
        top = tl.full([OUTER], -float("inf"), tl.float32)
        mass = tl.zeros([OUTER], tl.float32)
        total = tl.zeros(q.shape, tl.float32)
        for i in tl.static_range(len(tails)):
            visible = whole + i * TAIL + tl.arange(0, TAIL) < N + P
            top, mass, total = _softmax_step(q, tails[i][0], tails[i][1], visible, top, mass, total, D)
        if SPAN > OUTER:
            for i in tl.static_range(len(held)):
                top, mass, total = _softmax_step(q, held[i][0], held[i][1], None, top, mass, total, D)
        else:
            for key in range(0, whole, INNER):
                k, v = _load_keys(qkv, prefix, key + tl.arange(0, INNER), N, 0, W, D)
                top, mass, total = _softmax_step(q, k, v, None, top, mass, total, D)
        total = (total * (1 / mass)[:, None]).to(q.dtype)
        _store(out + image * Q * W + head * D, rows, 0, Q, total, W, D)
        end = tl.where(image < batch, Q, 0)
        tl.store(lse + (image * (W // D) + head) * Q + rows, top + tl.log2(mass), rows < end)
        if out_new is not None:
            _store(out_new + image * Q * W + head * D, rows, 0, end, total, W, D)

    # The backward pass gets its own copy of the new half, so that it does not keep the old one alive.
    if qkv_new is not None:  # noqa: SIM102 (one test is made at compile time, the other at run time)
        if image < batch:
            qkv_new += image * N * 3 * W + head * D
            for offset in range(0, SPAN, OUTER):
                rows = first + offset + tl.arange(0, OUTER)
                for part in tl.static_range(3):
                    _store(qkv_new + part * W, rows, 0, N, _load(qkv + part * W, rows, 0, N, 3 * W, D), 3 * W, D)


@triton.jit
def _query_step(q, k, v, visible, grad, lse, delta, total, D: tl.constexpr):
    p = tl.exp2(dot(q, k.T) * (1.4426950408889634 / D**0.5) - lse[:, None])
    if visible is not None:
        p = tl.where(visible[None, :], p, 0.0)
    return dot((p * (dot(grad, v.T) - delta[:, None])).to(k.dtype), k, total)


@triton.jit(do_not_specialize=["group"])
def _backward_queries(
    qkv, prefix, out, lse, grad_out, delta, grad_qkv, group,
    N: tl.constexpr, P: tl.constexpr, Q: tl.constexpr, W: tl.constexpr, D: tl.constexpr,
    OUTER: tl.constexpr, INNER: tl.constexpr, TAIL: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Writes delta = Σ out · grad_out for `_backward_keys`, and the queries' gradient if it is wanted."""
    image, head, first = _place(Q, SPAN, W, D)
    qkv += image * N * 3 * W + head * D
    if P > 0:
        prefix += image // group * P * 2 * W + head * D
    whole: tl.constexpr = N // INNER * INNER
    if SPAN > OUTER:
        held = ()
        for start in tl.static_range(0, whole, INNER):
            held += (_load_keys(qkv, prefix, start + tl.arange(0, INNER), N, 0, W, D),)
    tails = ()
    for start in tl.static_range(whole, N + P, TAIL):
        tails += (_load_keys(qkv, prefix, start + tl.arange(0, TAIL), N, P, W, D),)

    for offset in range(0, SPAN, OUTER):
        rows = first + offset + tl.arange(0, OUTER)
        stats = (image * (W // D) + head) * Q + rows
        grad = _load(grad_out + image * Q * W + head * D, rows, 0, Q, W, D)
        row_delta = tl.sum(_load(out + image * Q * W + head * D, rows, 0, Q, W, D).to(tl.float32) * grad, 1)
        tl.store(delta + stats, row_delta, rows < Q)
        if grad_qkv is not None:
            q = _load(qkv, rows, 0, Q, 3 * W, D)
            row_lse = tl.load(lse + stats, rows < Q, other=0.0)
            total = tl.zeros(q.shape, tl.float32)
            for i in tl.static_range(len(tails)):
                visible = whole + i * TAIL + tl.arange(0, TAIL) < N + P
                total = _query_step(q, tails[i][0], tails[i][1], visible, grad, row_lse, row_delta, total, D)
            if SPAN > OUTER:
                for i in tl.static_range(len(held)):
                    total = _query_step(q, held[i][0], held[i][1], None, grad, row_lse, row_delta, total, D)
            else:
                for key in range(0, whole, INNER):
                    k, v = _load_keys(qkv, prefix, key + tl.arange(0, INNER), N, 0, W, D)
                    total = _query_step(q, k, v, None, grad, row_lse, row_delta, total, D)
            _store(grad_qkv + image * N * 3 * W + head * D, rows, 0, Q, total * D**-0.5, 3 * W, D)


@triton.jit
def _load_queries(qkv, grad_out, rows, Q: tl.constexpr, W: tl.constexpr, D: tl.constexpr):
    return _load(qkv, rows, 0, Q, 3 * W, D), _load(grad_out, rows, 0, Q, W, D)


@triton.jit
def _key_step(k, v, q, grad, lse, delta, rows, grad_k, grad_v, Q: tl.constexpr, D: tl.constexpr):
    row_lse = tl.load(lse + rows, rows < Q, other=float("inf"))
    row_delta = tl.load(delta + rows, rows < Q, other=0.0)
    p = tl.exp2(dot(k, q.T) * (1.4426950408889634 / D**0.5) - row_lse[None, :])
    grad_scores = p * (dot(v, grad.T) - row_delta[None, :])
    return dot(grad_scores.to(q.dtype), q, grad_k), dot(p.to(q.dtype), grad, grad_v)


@triton.jit(do_not_specialize=["group"])
def _backward_keys(
    qkv, prefix, lse, grad_out, delta, grad_qkv, grad_prefix, group,
    N: tl.constexpr, P: tl.constexpr, Q: tl.constexpr, W: tl.constexpr, D: tl.constexpr,
    OUTER: tl.constexpr, INNER: tl.constexpr, TAIL: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Writes the gradient of the keys and values: each image's prefix, and its own tokens if they are wanted."""
    skipped: tl.constexpr = N if grad_qkv is None else 0
    image, head, first = _place(N + P - skipped, SPAN, W, D)
    qkv += image * N * 3 * W + head * D
    if P > 0:
        prefix += image // group * P * 2 * W + head * D
    grad_out += image * Q * W + head * D
    lse += (image * (W // D) + head) * Q
    delta += (image * (W // D) + head) * Q
    whole: tl.constexpr = Q // INNER * INNER
    if SPAN > OUTER:
        held = ()
        for start in tl.static_range(0, whole, INNER):
            held += (_load_queries(qkv, grad_out, start + tl.arange(0, INNER), Q, W, D),)
    tails = ()
    for start in tl.static_range(whole, Q, TAIL):
        tails += (_load_queries(qkv, grad_out, start + tl.arange(0, TAIL), Q, W, D),)

    for offset in range(0, SPAN, OUTER):
        rows = skipped + first + offset + tl.arange(0, OUTER)
        k, v = _load_keys(qkv, prefix, rows, N, P, W, D)
        grad_k = tl.zeros(k.shape, tl.float32)
        grad_v = tl.zeros(k.shape, tl.float32)
        for i in tl.static_range(len(tails)):
            last = whole + i * TAIL + tl.arange(0, TAIL)
            grad_k, grad_v = _key_step(k, v, tails[i][0], tails[i][1], lse, delta, last, grad_k, grad_v, Q, D)
        if SPAN > OUTER:
            for i in tl.static_range(len(held)):
                inner = i * INNER + tl.arange(0, INNER)
                grad_k, grad_v = _key_step(k, v, held[i][0], held[i][1], lse, delta, inner, grad_k, grad_v, Q, D)
        else:
            for query in range(0, whole, INNER):
                inner = query + tl.arange(0, INNER)
                q, grad = _load_queries(qkv, grad_out, inner, Q, W, D)
                grad_k, grad_v = _key_step(k, v, q, grad, lse, delta, inner, grad_k, grad_v, Q, D)
        grad_k *= D**-0.5
        if grad_qkv is not None:
            _store(grad_qkv + image * N * 3 * W + W + head * D, rows, 0, N, grad_k, 3 * W, D)
            _store(grad_qkv + image * N * 3 * W + 2 * W + head * D, rows, 0, N, grad_v, 3 * W, D)
        if P > 0:
            _store(grad_prefix + image * P * 2 * W + head * D, rows, N, N + P, grad_k, 2 * W, D)
            _store(grad_prefix + image * P * 2 * W + W + head * D, rows, N, N + P, grad_v, 2 * W, D)


class _Tiles(NamedTuple):
    outer: int
    inner: int
    warps: int
    stages: int
    resident: bool = False
    registers: int | None = None


TUNED = {"_forward": _Tiles(64, 64, 4, 2), "_backward_queries": _Tiles(64, 64, 4, 2), "_backward_keys": _Tiles(64, 32, 4, 2)}


def _launch(kernel: Any, images: int, outer: int, plain: int, inner: int, *args: Any, **shape: int) -> None:
    """Covers `outer` rows of each image and head, each against `inner` rows of which the first `plain` are tokens."""
    if args[0].dtype == torch.float32:
        tiles = _Tiles(16, 16, 4, 1)
    elif shape["D"] > 64 or not is_hopper():
        tiles = _Tiles(64, 16, 4, 2)
    else:
        tiles = TUNED[kernel.__name__]
    rest = inner - plain // tiles.inner * tiles.inner
    tail = min(tiles.inner, max(16, triton.next_power_of_2(rest)))
    span = triton.cdiv(outer, tiles.outer) * tiles.outer if tiles.resident else tiles.outer
    grid = (images * shape["W"] // shape["D"] * triton.cdiv(outer, span),)
    kernel[grid](
        *args, **shape, OUTER=tiles.outer, INNER=tiles.inner, TAIL=tail, SPAN=span,
        num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.registers,
    )  # fmt: skip


def _shape(qkv: Tensor, prefix: Tensor | None, heads: int, queries: int) -> dict[str, int]:
    width, length = qkv.shape[2] // 3, 0 if prefix is None else prefix.shape[1]
    return {"N": qkv.shape[1], "P": length, "Q": queries, "W": width, "D": width // heads}


def _forward_outputs(
    qkv: Tensor, prefix: Tensor | None, qkv_rows: Tensor | None, prefix_rows: Tensor | None,
    heads: int, queries: int, keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    batch, tokens, packed = qkv.shape
    paired = qkv_rows is not None or prefix_rows is not None
    return (
        qkv.new_empty(batch, queries, packed // 3),
        qkv.new_empty(2 * batch if paired else 0, queries, packed // 3),
        qkv.new_empty(batch if keep else 0, tokens, packed),
        qkv.new_empty(batch, heads, queries, dtype=torch.float32),
    )


@torch.library.custom_op("nacre::prefix_attention", mutates_args=())
def forward_op(
    qkv: Tensor, prefix: Tensor | None, qkv_rows: Tensor | None, prefix_rows: Tensor | None,
    heads: int, queries: int, keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns the new half's result, both halves' (if paired), a copy of `qkv` (if `keep`) and the log-sum-exp."""
    new, rows, kept, lse = _forward_outputs(qkv, prefix, qkv_rows, prefix_rows, heads, queries, keep)
    out = rows if len(rows) else new
    source = (qkv if qkv_rows is None else qkv_rows).contiguous()
    if prefix is not None and prefix_rows is None and len(prefix) > 1 and len(rows):
        prefix_rows = prefix.repeat(2, 1, 1)
    prefix = prefix if prefix_rows is None else prefix_rows
    shape = _shape(qkv, prefix, heads, queries)
    _launch(
        _forward, len(out), queries, shape["N"], shape["N"] + shape["P"],
        source, None if prefix is None else prefix.contiguous(), out, new if len(rows) else None,
        kept if keep else None, lse, len(qkv), len(source), 1 if prefix is None else len(out) // len(prefix), **shape,
    )  # fmt: skip
    return new, rows, kept, lse


def _backward_outputs(
    grad: Tensor, qkv: Tensor, prefix: Tensor | None, out: Tensor, lse: Tensor, to_qkv: bool
) -> tuple[Tensor, Tensor]:
    batch, tokens, packed = qkv.shape
    length = 0 if prefix is None else prefix.shape[1]
    return qkv.new_empty(batch if to_qkv else 0, tokens, packed), lse.new_empty(batch, length, packed // 3 * 2)


@torch.library.custom_op("nacre::prefix_attention_backward", mutates_args=())
def backward_op(
    grad: Tensor, qkv: Tensor, prefix: Tensor | None, out: Tensor, lse: Tensor, to_qkv: bool
) -> tuple[Tensor, Tensor]:
    """Returns the gradient of `qkv` (if `to_qkv`) and each image's fp32 gradient of its prefix."""
    grad_qkv, grad_prefix = _backward_outputs(grad, qkv, prefix, out, lse, to_qkv)
    batch, heads, queries = lse.shape
    shape = _shape(qkv, prefix, heads, queries)
    tokens, length = shape["N"], shape["P"]
    if queries < tokens:
        grad_qkv[:, queries:, : shape["W"]] = 0
    grad, qkv, delta = grad.contiguous(), qkv.contiguous(), torch.empty_like(lse)
    prefix, group = (None, 1) if prefix is None else (prefix.contiguous(), batch // len(prefix))
    wanted = grad_qkv if to_qkv else None
    _launch(
        _backward_queries, batch, queries, tokens, tokens + length,
        qkv, prefix, out, lse, grad, delta, wanted, group, **shape,
    )  # fmt: skip
    _launch(
        _backward_keys, batch, tokens * to_qkv + length, queries, queries,
        qkv, prefix, lse, grad, delta, wanted, grad_prefix, group, **shape,
    )  # fmt: skip
    return grad_qkv, grad_prefix


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    qkv, prefix, *_, keep = inputs
    new, rows, kept, lse = output
    ctx.save_for_backward(kept if keep else qkv, prefix, new, lse)
    ctx.mark_non_differentiable(rows, kept, lse)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    qkv, prefix, out, lse = ctx.saved_tensors
    to_qkv, to_prefix = ctx.needs_input_grad[:2]
    grad_qkv, grad_prefix = backward_op(grad, qkv, prefix, out, lse, to_qkv)
    to_prefix = grad_prefix.sum_to_size(prefix.shape).to(prefix.dtype) if to_prefix else None
    return grad_qkv if to_qkv else None, to_prefix, None, None, None, None, None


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
    prefix_new = None if prefix is None else prefix.new
    qkv_rows = None if qkv.old is None else qkv.rows()
    prefix_rows = None if prefix is None or prefix.old is None else prefix.rows()
    keep = qkv_rows is not None and count == tokens and needs_grad(qkv.new, prefix_new)
    new, rows, _, _ = forward_op(qkv.new, prefix_new, qkv_rows, prefix_rows, heads, count, keep)
    return unstack(new, rows) if rows.shape[0] else Pair(new)
