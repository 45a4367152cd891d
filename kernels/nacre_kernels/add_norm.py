"""What lies between two branches of a transformer, in one pass over memory.

h        = stream + branch            [batch, tokens, width], summed in fp32
drift    = pooled + (h_new - h_old)   only if asked for: OPG's running sum, and this difference's sum over the width
stream'  = h, its last rows replaced by `prompts` [1, count, width], if there are any
normed   = LayerNorm(stream')         no scale or shift: those are folded into the next layer's weights

The kernels are bound by memory, so they store nothing twice. The stream is kept as `normed`, which the next product
reads anyway, and what that lost to rounding: 16 significant bits in bf16, and 22 in fp16. A sum in the middle of a
block is not stored at all. The stream's gradient is the branch's, and is one tensor in the branch's format.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nacre_kernels.dispatch import contiguous, options
from nacre_kernels.language import tl, triton
from nacre_kernels.pair import Pair, attach, lift

_LIFT = tl.constexpr(1024.0)  # keeps a rounding error out of fp16's subnormal range


class Plain(NamedTuple):
    """The residual stream on the library's ops."""

    normed: Pair
    exact: Pair  # fp32

    def values(self) -> Pair:
        return self.exact

    def first(self, tokens: int) -> "Plain":
        return Plain(_first(self.normed, tokens), _first(self.exact, tokens))


class Packed(NamedTuple):
    """The stream between two blocks, on the kernels. Autograd carries its gradient on `rounding`."""

    normed: Pair
    rounding: Pair  # what `normed` lost, times _LIFT
    moments: Pair  # [batch, tokens, 2]: the mean and the standard deviation

    def values(self) -> Pair:
        """In fp32."""

        def join(normed: Tensor, rounding: Tensor, moments: Tensor) -> Tensor:
            values = torch.addcmul(_restored(normed, moments), rounding.detach(), moments[:, :, 1:] / _LIFT.value)
            return _with_gradient_to(rounding, values)

        return lift(join, self.normed, self.rounding, self.moments)

    def first(self, tokens: int) -> "Packed":
        return Packed(_first(self.normed, tokens), _first(self.rounding, tokens), _first(self.moments, tokens))


class Pending(NamedTuple):
    """The stream in the middle of a block, on the kernels: `before + branch`. Its gradient is carried on `branch`."""

    normed: Pair
    branch: Pair
    moments: Pair
    before: Packed

    def values(self) -> Pair:
        """In fp32, but only as precise as `normed`."""

        def join(normed: Tensor, branch: Tensor, moments: Tensor) -> Tensor:
            return _with_gradient_to(branch, _restored(normed, moments))

        return lift(join, self.normed, self.branch, self.moments)


type Stream = Plain | Packed


def stream_from(parts: Sequence[Pair]) -> Stream:
    """Undoes `tuple(stream)`."""
    return Plain(parts[0], parts[1]) if len(parts) == 2 else Packed(parts[0], parts[1], parts[2])


def _first(pair: Pair, tokens: int) -> Pair:
    return pair.map(lambda half: half[:, :tokens])


def _restored(normed: Tensor, moments: Tensor) -> Tensor:
    mean, std = moments.split(1, dim=2)
    return torch.addcmul(mean, normed.detach(), std)


def _with_gradient_to(carrier: Tensor, values: Tensor) -> Tensor:
    return attach([values], [carrier], [], lambda grad: (grad,))[0]


def reference(
    stream: Pair, branch: Pair | None, prompts: Pair | None, eps: float, dtype: torch.dtype,
    drift: bool = False, pooled: Tensor | None = None,
) -> tuple[Plain, Sequence[Tensor]]:  # fmt: skip
    def replace(h: Tensor, rows: Tensor) -> Tensor:
        return torch.cat([h[:, : h.shape[1] - rows.shape[1]], rows.expand(h.shape[0], -1, -1)], dim=1)

    h = stream if branch is None else lift(torch.add, stream, branch)
    out = h if prompts is None else lift(replace, h, prompts)
    normed = out.map(lambda half: F.layer_norm(half, half.shape[-1:], eps=eps).to(dtype))
    if not drift or h.old is None:
        return Plain(normed, out), ()
    change = h.new - h.old
    return Plain(normed, out), ((change if pooled is None else pooled + change).to(dtype), change.sum(2))


@triton.jit
def _add_norm_forward(
    source, source_rounding, source_moments, pending, branch, prompts, pooled,
    normed, rounding, moments, drift, row_sums, eps, N: tl.constexpr, K: tl.constexpr, W: tl.constexpr,
):  # fmt: skip
    """One program takes the same row of both halves. All but OPG's have a pointer for each half, or are None."""
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, triton.next_power_of_2(W))
    at, mask = row * W + cols, cols < W
    if pooled is not None:
        earlier = tl.load(pooled + at, mask, other=0.0)
    sums = ()
    for half in tl.static_range(len(source)):
        h = tl.load(source[half] + at, mask, other=0.0).to(tl.float32)
        if source_rounding is not None:
            h += tl.load(source_rounding[half] + at, mask, other=0.0).to(tl.float32) * (1 / _LIFT)
        if source_moments is not None:
            h = h * tl.load(source_moments[half] + 2 * row + 1) + tl.load(source_moments[half] + 2 * row)
        if pending is not None:
            h += tl.load(pending[half] + at, mask, other=0.0).to(tl.float32)
        if branch is not None:
            h += tl.load(branch[half] + at, mask, other=0.0).to(tl.float32)
        sums += (h,)
    if drift is not None:
        change = tl.where(mask, sums[0] - sums[1], 0.0)
        tl.store(row_sums + row, tl.sum(change))
        tl.store(drift + at, change if pooled is None else earlier + change, mask)
    for half in tl.static_range(len(source)):
        h = sums[half]
        if K > 0:
            prompt = tl.program_id(0) % N - (N - K)
            if prompt >= 0:
                h = tl.load(prompts[half] + prompt * W + cols, mask, other=0.0)
        mean = tl.sum(tl.where(mask, h, 0.0)) / W
        h = tl.where(mask, h - mean, 0.0)
        std = tl.sqrt(tl.sum(h * h) / W + eps)
        h *= 1 / std
        rounded = h.to(normed[half].dtype.element_ty)
        tl.store(normed[half] + at, rounded, mask)
        if rounding is not None:
            tl.store(rounding[half] + at, (h - rounded.to(tl.float32)) * _LIFT, mask)
        tl.store(moments[half] + 2 * row, mean)
        tl.store(moments[half] + 2 * row + 1, std)


@triton.jit
def _add_norm_backward(
    grad_normed, grad_out, grad_drift, grad_rows, normed, moments, grad_sum, grad_prompts,
    N: tl.constexpr, K: tl.constexpr, W: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, triton.next_power_of_2(W))
    at, mask = row * W + cols, cols < W
    total = tl.load(grad_out + at, mask, other=0.0).to(tl.float32)
    if grad_drift is not None:
        pooled, by_row = tl.load(grad_drift + at, mask, other=0.0), tl.load(grad_rows + row)
    grad = tl.load(grad_normed + at, mask, other=0.0).to(tl.float32)
    h = tl.load(normed + at, mask, other=0.0).to(tl.float32)
    total += (grad - (tl.sum(grad) + h * tl.sum(grad * h)) / W) * (1 / tl.load(moments + 2 * row + 1))
    if K > 0:
        prompt = tl.program_id(0) % N - (N - K)
        if prompt >= 0:
            tl.store(grad_prompts + (row // N * K + prompt) * W + cols, total, mask)
            total = tl.zeros_like(total)
    if grad_drift is not None:
        total += pooled.to(tl.float32) + by_row
    tl.store(grad_sum + at, total, mask)


Halves = list[Tensor]  # new, then old; empty for what is absent


def _warps(width: int) -> int:
    return max(1, triton.next_power_of_2(width) // 512)


def _forward_outputs(
    source: Halves, source_rounding: Halves, source_moments: Halves, pending: Halves, branch: Halves, prompts: Halves,
    pooled: Tensor | None, eps: float, dtype: torch.dtype, defer: bool, drift: bool,
) -> tuple[Halves, Halves, Halves, Tensor, Tensor]:  # fmt: skip
    batch, tokens, width = source[0].shape
    return (
        [half.new_empty(batch, tokens, width, dtype=dtype) for half in source],
        [half.new_empty(0 if defer else batch, tokens, width, dtype=dtype) for half in source],
        [half.new_empty(batch, tokens, 2, dtype=torch.float32) for half in source],
        source[0].new_empty(batch if drift else 0, tokens, width, dtype=dtype),
        source[0].new_empty(batch if drift else 0, tokens, dtype=torch.float32),
    )


@torch.library.custom_op("nacre::add_norm", mutates_args=())
def forward_op(
    source: Halves, source_rounding: Halves, source_moments: Halves, pending: Halves, branch: Halves, prompts: Halves,
    pooled: Tensor | None, eps: float, dtype: torch.dtype, defer: bool, drift: bool,
) -> tuple[Halves, Halves, Halves, Tensor, Tensor]:  # fmt: skip
    """Returns normed, its rounding error, the moments and OPG's two sums; those not asked for are empty."""
    inputs = source, source_rounding, source_moments, pending, branch, prompts
    normed, rounding, moments, total, row_sums = _forward_outputs(*inputs, pooled, eps, dtype, defer, drift)
    batch, tokens, width = source[0].shape
    replaced = prompts[0].shape[1] if prompts else 0
    _add_norm_forward[(batch * tokens,)](
        *(tuple(half.contiguous() for half in halves) or None for halves in inputs), contiguous(pooled),
        tuple(normed), None if defer else tuple(rounding), tuple(moments),
        *((total, row_sums) if drift else (None, None)),
        eps, N=tokens if replaced else 0, K=replaced, W=width, **options(_warps(width)),
    )  # fmt: skip
    return normed, rounding, moments, total, row_sums


def _backward_outputs(grads: list[Tensor], normed: Tensor, moments: Tensor, replaced: int) -> tuple[Tensor, Tensor]:
    return torch.empty_like(normed), moments.new_empty(normed.shape[0], replaced, normed.shape[2])


@torch.library.custom_op("nacre::add_norm_backward", mutates_args=())
def backward_op(grads: list[Tensor], normed: Tensor, moments: Tensor, replaced: int) -> tuple[Tensor, Tensor]:
    """From the gradients of normed, the stream and any of OPG's sums to those of h and of each image's prompts."""
    grad_sum, grad_prompts = _backward_outputs(grads, normed, moments, replaced)
    batch, tokens, width = normed.shape
    _add_norm_backward[(batch * tokens,)](
        *map(contiguous, [*grads, None, None][:4]), normed, moments, grad_sum, grad_prompts if replaced else None,
        N=tokens if replaced else 0, K=replaced, W=width, **options(_warps(width)),
    )  # fmt: skip
    return grad_sum, grad_prompts


forward_op.register_fake(_forward_outputs)
backward_op.register_fake(_backward_outputs)


def _run(
    sources: Sequence[Pair | None], carrier: Pair, branch: Pair | None, prompts: Pair | None, eps: float,
    dtype: torch.dtype, defer: bool = False, drift: bool = False, pooled: Tensor | None = None,
) -> tuple[Packed, Sequence[Tensor]]:  # fmt: skip
    """With `defer`, the branch itself is returned in the place of the rounding error."""
    pairs = (*sources, branch, prompts)
    paired = any(pair is not None and pair.old is not None for pair in pairs)
    drift, added, replaced = drift and paired, branch is not None, 0 if prompts is None else prompts.new.shape[1]
    halves, carried = [[] if pair is None else pair.halves(paired) for pair in pairs], pooled is not None
    normed, rounding, moments, *sums = forward_op(
        *halves, None if pooled is None else pooled.detach(), eps, dtype, defer, drift
    )
    rounding = halves[-2] if defer else rounding

    def rule(normed: Tensor, moments: Tensor, *grads: Tensor) -> list[Tensor | None]:
        grad, shares = backward_op(list(grads), normed, moments, replaced)
        to_prompts = shares.sum(0, keepdim=True) if replaced else None
        return [grad, grad if added else None, to_prompts, grads[2] if carried else None]

    inputs = [*(None if pair is None else pair.new for pair in (carrier, branch, prompts)), pooled]
    new = attach([normed[0], rounding[0], *(sums if drift else [])], inputs, [normed[0], moments[0]], rule)
    return Packed(Pair(new[0], *normed[1:]), Pair(new[1], *rounding[1:]), Pair(*moments)), new[2:]


def start_stream(values: Tensor, prompts: Pair | None, eps: float, dtype: torch.dtype, fused: bool = True) -> Stream:
    """A stream that starts on the kernels stays on them, and one that does not stays on the reference."""
    if not fused:
        return reference(Pair(values), None, prompts, eps, dtype)[0]
    return _run([Pair(values), None, None, None], Pair(values), None, prompts, eps, dtype)[0]


def add_in_block(stream: Stream, branch: Pair, eps: float) -> Plain | Pending:
    """A block's first sum. It is only normalised here, so `stream.normed` is precise enough to start from."""
    dtype = branch.new.dtype
    if isinstance(stream, Plain):
        return reference(stream.exact, branch, None, eps, dtype)[0]
    middle, _ = _run([stream.normed, None, stream.moments, None], stream.rounding, branch, None, eps, dtype, defer=True)
    return Pending(middle[0], middle[1], middle[2], stream)


def end_block(
    middle: Plain | Pending, branch: Pair, prompts: Pair | None, eps: float, drift: bool = False,
    pooled: Tensor | None = None,
) -> tuple[Stream, Sequence[Tensor]]:  # fmt: skip
    """A block's second sum, which takes the first again at full precision. OPG's sums need `drift` and two halves."""
    dtype = branch.new.dtype
    if isinstance(middle, Plain):
        return reference(middle.exact, branch, prompts, eps, dtype, drift, pooled)
    sources = [middle.before.normed, middle.before.rounding, middle.before.moments, middle.branch]
    return _run(sources, middle.branch, branch, prompts, eps, dtype, False, drift, pooled)
