"""A frozen transformer MLP, with GELU fused into the first product and its derivative into the backward one.

    x       [batch, tokens, width]
    result  GELU(x·upᵀ + up_bias)·down + down_bias,  with `up` and `down` both [hidden, width]

A frozen ReLU adapter on the stream that x was normalised from can ride along as extra hidden units, when no
gradient is needed: stream = x·std + mean, so its pre-activation is (x·upᵀ)·std + mean·Σup + bias.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nacre_kernels.dispatch import HOPPER, architecture, options
from nacre_kernels.language import INTERPRETED, TensorDescriptor, tl, triton
from nacre_kernels.low_rank import LowRank, changed_dense, factor_gradients
from nacre_kernels.pair import Pair, attach, needs_grad

ALIGNMENT = 128  # a tile holds GELU units or an adapter's, never both
_STRIP = tl.constexpr(32)  # columns that the forward pass finishes at a time
_HARDWARE_TANH = tl.constexpr(not INTERPRETED)


class MlpWeights(NamedTuple):
    up: Tensor
    up_bias: Tensor
    down: Tensor
    down_bias: Tensor
    adapter_sums: Tensor | None = None  # Σup, in fp32, of each trailing hidden unit that belongs to an adapter


def reference(x: Tensor, weights: MlpWeights, changes: tuple[LowRank, LowRank] | None = None) -> Tensor:
    first, second = changes or (None, None)
    hidden = F.gelu(changed_dense(x, weights.up, weights.up_bias, first))
    return changed_dense(hidden, weights.down.T, weights.down_bias, second)


@triton.jit
def _gelu(z, EXACT: tl.constexpr):
    """GELU and its derivative. The 16-bit form is within 2.6e-5 of the exact one; the usual tanh form is not."""
    if EXACT:
        gate = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
        return z * gate, gate + z * 0.3989422804014327 * tl.exp(-0.5 * z * z)
    else:
        u = tl.minimum(z * z, 36.0)
        angle = z * (0.797507884 + u * (0.037005646 - 0.000351517 * u))
        if _HARDWARE_TANH:
            tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
        else:
            tanh = 2 * tl.sigmoid(2 * tl.clamp(angle, -20.0, 20.0)) - 1
        gate = 0.5 + 0.5 * tanh
        value = z * gate
        return value, gate + (value - value * tanh) * (0.797507884 + u * (0.111016938 - 0.001757585 * u))


@triton.jit
def _halves(tile):
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _product(x, weight, row, col, W: tl.constexpr, STRIP: tl.constexpr):
    """The tile of x·weightᵀ at (row, col), in strips of STRIP columns.

    Finishing one strip at a time keeps the registers few enough for two programs to share a multiprocessor, so that
    one multiplies while the other finishes.
    """
    tall: tl.constexpr = x.block_shape[0]
    wide: tl.constexpr = weight.block_shape[0]
    deep: tl.constexpr = x.block_shape[1]
    precision: tl.constexpr = "tf32x3" if x.dtype == tl.float32 else None  # plain tf32 would round to 10 bits
    total = tl.zeros([tall, wide], tl.float32)
    for k in range(0, W, deep):
        total = tl.dot(x.load([row, k]), weight.load([col, k]).T, total, input_precision=precision)
    if wide == STRIP:
        return (total,)
    elif wide == 2 * STRIP:
        return _halves(total)
    else:
        left, right = _halves(total)
        return _halves(left) + _halves(right)


@triton.jit
def _hidden_tile(x, up, bias, hidden, slope, row, col, W: tl.constexpr, H: tl.constexpr):
    strip: tl.constexpr = hidden.block_shape[1]
    strips = _product(x, up, row, col, W, strip)
    for i in tl.static_range(len(strips)):
        cols = col + i * strip + tl.arange(0, strip)[None, :]
        value, derivative = _gelu(strips[i] + tl.load(bias + cols, cols < H, other=0.0), x.dtype == tl.float32)
        hidden.store([row, col + i * strip], value.to(x.dtype))
        if slope is not None:
            slope.store([row, col + i * strip], derivative.to(x.dtype))


@triton.jit
def _hidden_half(
    x, up, bias, hidden, slope, adapter, moments, sums, count, start,
    W: tl.constexpr, H: tl.constexpr, ADAPTER: tl.constexpr,
):  # fmt: skip
    """Takes every n-th tile from `start` on, the adapter's last. Returns where that count goes on in the next half."""
    tall: tl.constexpr = x.block_shape[0]
    wide: tl.constexpr = up.block_shape[0]
    across: tl.constexpr = (H + wide - 1) // wide
    step, end = tl.num_programs(0), tl.cdiv(count, tall) * across
    for tile in tl.range(start, end, step, flatten=True):
        _hidden_tile(x, up, bias, hidden, slope, tile // across * tall, tile % across * wide, W, H)
    start += (end - start + step - 1) // step * step - end
    if ADAPTER > 0:
        strip: tl.constexpr = hidden.block_shape[1]
        for row in range(start * tall, count, step * tall):
            rows = row + tl.arange(0, tall)[:, None]
            mean = tl.load(moments + 2 * rows, rows < count, other=0.0)
            std = tl.load(moments + 2 * rows + 1, rows < count, other=0.0)
            strips = _product(x, adapter, row, H, W, strip)
            for i in tl.static_range(len(strips)):
                units = i * strip + tl.arange(0, strip)[None, :]
                z = strips[i] * std + mean * tl.load(sums + units) + tl.load(bias + H + units)
                hidden.store([row, H + i * strip], tl.maximum(z, 0.0).to(x.dtype))
    return start


@triton.jit(do_not_specialize=["count"])
def _mlp_forward(
    x, old_x, up, adapter, hidden, old_hidden, slope, bias, moments, sums, count,
    W: tl.constexpr, H: tl.constexpr, ADAPTER: tl.constexpr,
):  # fmt: skip
    start = _hidden_half(x, up, bias, hidden, slope, adapter, moments[0], sums, count, tl.program_id(0), W, H, ADAPTER)
    if old_x is not None:
        _hidden_half(old_x, up, bias, old_hidden, None, adapter, moments[1], sums, count, start, W, H, ADAPTER)


@triton.jit
def _mlp_backward(grad, down, slope, grad_z, W: tl.constexpr, H: tl.constexpr):
    tall: tl.constexpr = grad.block_shape[0]
    wide: tl.constexpr = down.block_shape[0]
    row, col = tl.program_id(0) // tl.cdiv(H, wide) * tall, tl.program_id(0) % tl.cdiv(H, wide) * wide
    grad_z.store([row, col], (_product(grad, down, row, col, W, wide)[0] * slope.load([row, col])).to(grad.dtype))


# Before Hopper there is no TMA, and Triton turns a descriptor's loads into pointer loads. Those are wide and
# asynchronous only if it can see that the rows are aligned, so there the descriptors are made inside the kernel.


@triton.jit
def _tiled(tensor, rows, WIDTH: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr):
    return tl.make_tensor_descriptor(tensor, [rows, WIDTH], [WIDTH, 1], [TALL, WIDE])


@triton.jit(do_not_specialize=["count"])
def _mlp_forward_by_pointers(
    x, old_x, up, hidden, old_hidden, slope, bias, moments, sums, count,
    W: tl.constexpr, H: tl.constexpr, ADAPTER: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    units: tl.constexpr = H + ADAPTER
    _mlp_forward(
        _tiled(x, count, W, ROWS, DEPTH), None if old_x is None else _tiled(old_x, count, W, ROWS, DEPTH),
        _tiled(up, units, W, COLS, DEPTH), None if ADAPTER == 0 else _tiled(up, units, W, ADAPTER, DEPTH),
        _tiled(hidden, count, units, ROWS, _STRIP),
        None if old_hidden is None else _tiled(old_hidden, count, units, ROWS, _STRIP),
        None if slope is None else _tiled(slope, count, units, ROWS, _STRIP),
        bias, moments, sums, count, W, H, ADAPTER,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _mlp_backward_by_pointers(
    grad, down, slope, grad_z, count,
    W: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    _mlp_backward(
        _tiled(grad, count, W, ROWS, DEPTH), _tiled(down, H, W, COLS, DEPTH),
        _tiled(slope, count, H, ROWS, COLS), _tiled(grad_z, count, H, ROWS, COLS), W, H,
    )  # fmt: skip


class _Tiles(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int

    @staticmethod
    def choose(x: Tensor) -> "_Tiles":
        if x.dtype == torch.float32:
            return _Tiles(32, 64, 16, 4, 2)
        if x.shape[0] * x.shape[1] <= 512:
            return _Tiles(64, 64, 32, 4, 4)
        # Only Hopper's were timed. The others' fit 99 KB of shared memory, the least that any of them has.
        return _Tiles(128, 128, 64, 4, 3) if architecture() == HOPPER else _Tiles(128, 128, 32, 8, 3)

    def count(self, out: Tensor) -> int:
        return triton.cdiv(out.shape[0] * out.shape[1], self.rows) * triton.cdiv(out.shape[2], self.cols)

    def options(self) -> dict[str, int | None]:
        limit = 255 if architecture() == 100 and self.rows == 64 else None  # left to itself, ptxas spills these
        return options(self.warps, num_stages=self.stages, maxnreg=limit)


def _flat(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None or not tensor.numel() else tensor.contiguous().flatten(0, -2) for tensor in tensors]


def _describe(rows: int, cols: int, *tensors: Tensor | None) -> list:
    return [None if flat is None else TensorDescriptor.from_tensor(flat, [rows, cols]) for flat in _flat(*tensors)]


def _forward_outputs(
    x: list[Tensor], up: Tensor, bias: Tensor, moments: list[Tensor], sums: Tensor | None, keep: bool
) -> tuple[Tensor, Tensor]:
    batch, tokens, _ = x[0].shape
    return up.new_empty(len(x) * batch, tokens, up.shape[0]), up.new_empty(batch if keep else 0, tokens, up.shape[0])


@torch.library.custom_op("nacre::mlp_hidden", mutates_args=())
def forward_op(
    x: list[Tensor], up: Tensor, bias: Tensor, moments: list[Tensor], sums: Tensor | None, keep: bool
) -> tuple[Tensor, Tensor]:
    """`x` is one half or both. Returns their hidden units, stacked, and if `keep` the new half's GELU derivative."""
    hidden, slope = _forward_outputs(x, up, bias, moments, sums, keep)
    tiles, (batch, tokens, width) = _Tiles.choose(x[0]), x[0].shape
    adapter, programs = 0 if sums is None else len(sums), len(x) * tiles.count(hidden[:batch])
    if tiles.rows == 128 and up.is_cuda and architecture() == HOPPER:
        # Given enough tiles, two programs stay on each multiprocessor and load a tile while finishing the last.
        # With fewer, one program per tile is as fast, and lets another stream's kernels in between.
        resident = 2 * torch.cuda.get_device_properties(up.device).multi_processor_count
        programs = resident if programs >= 6 * resident else programs
    inputs, outputs = (x[0], x[1] if x[1:] else None), (hidden[:batch], hidden[batch:], slope)
    rest = bias, tuple(moments) or (None, None), sums, batch * tokens, width, len(up) - adapter, adapter
    if architecture() < HOPPER:
        _mlp_forward_by_pointers[(programs,)](*_flat(*inputs, up, *outputs), *rest, *tiles[:3], **tiles.options())
    else:
        _mlp_forward[(programs,)](
            *_describe(tiles.rows, tiles.depth, *inputs),
            *_describe(tiles.cols, tiles.depth, up), *_describe(adapter, tiles.depth, up if adapter else None),
            *_describe(tiles.rows, _STRIP.value, *outputs), *rest, **tiles.options(),
        )  # fmt: skip
    return hidden, slope


@torch.library.custom_op("nacre::mlp_hidden_backward", mutates_args=())
def backward_op(grad: Tensor, down: Tensor, slope: Tensor) -> Tensor:
    """Takes the gradient of the MLP's result to that of GELU's input."""
    grad_z, tiles = torch.empty_like(slope), _Tiles.choose(grad)
    grid, (batch, tokens, width) = (tiles.count(grad_z),), grad.shape
    if architecture() < HOPPER:
        _mlp_backward_by_pointers[grid](
            *_flat(grad, down, slope, grad_z), batch * tokens, width, len(down), *tiles[:3], **tiles.options()
        )
    else:
        _mlp_backward[grid](
            *_describe(tiles.rows, tiles.depth, grad), *_describe(tiles.cols, tiles.depth, down),
            *_describe(tiles.rows, tiles.cols, slope, grad_z), width, len(down), **tiles.options(),
        )  # fmt: skip
    return grad_z


forward_op.register_fake(_forward_outputs)
backward_op.register_fake(lambda grad, down, slope: torch.empty_like(slope))


def _to_input(up: Tensor, down: Tensor, slope: Tensor, grad: Tensor) -> tuple[Tensor]:
    return (backward_op(grad, down, slope) @ up,)


def _to_input_and_changes(
    up: Tensor, down: Tensor, slope: Tensor, x: Tensor, hidden: Tensor,
    first_down: Tensor, first_up: Tensor, second_down: Tensor, second_up: Tensor, grad: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    grad_z = backward_op(grad, down, slope)
    first = factor_gradients(x, grad_z, first_down, first_up)
    return grad_z @ up, *first, *factor_gradients(hidden, grad, second_down, second_up)


def mlp(
    x: Pair, weights: MlpWeights, moments: Pair | None = None, fused: bool = True,
    changes: tuple[LowRank, LowRank] | None = None,
) -> Pair:  # fmt: skip
    """`moments`, from the `Stream`, are needed when `weights` hold an adapter.

    `changes` are those that the two layers' weights already hold. They get gradients.
    """
    if weights.adapter_sums is not None and (not fused or moments is None or needs_grad(x.new)):
        raise ValueError("an adapter inside the MLP needs the kernels and their moments, and has no backward pass")
    if weights.adapter_sums is not None and (len(weights.up) - len(weights.adapter_sums)) % ALIGNMENT:
        raise ValueError(f"an adapter inside the MLP must start at a multiple of {ALIGNMENT} hidden units")
    if not fused:
        return x.map(lambda half: reference(half, weights, changes))
    up, up_bias, down, down_bias, sums = weights
    batch, paired = x.new.shape[0], x.old is not None
    scales = [] if sums is None or moments is None else moments.halves(paired)
    factors = [*changes[0], *changes[1]] if changes else []
    hidden, slope = forward_op(x.halves(paired), up, up_bias, scales, sums, needs_grad(x.new, *factors))
    rows = F.linear(hidden, down.T, down_bias)
    more = [tensor.detach() for tensor in (x.new, hidden[:batch], *factors)] if changes else []
    rule = _to_input_and_changes if changes else _to_input
    (new,) = attach([rows[:batch]], [x.new, *factors], [up, down, slope, *more], rule)
    return Pair(new, rows[batch:] if paired else None)
