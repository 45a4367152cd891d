"""A frozen transformer MLP, with GELU fused into the first product and its derivative into the backward one.

    x       [batch, tokens, width]
    result  GELU(x·upᵀ + up_bias)·down + down_bias,  with `up` and `down` both [hidden, width]

A frozen ReLU adapter on the stream that x was normalised from can ride along as extra hidden units, when no
gradient is needed: stream = x·std + mean, so its pre-activation is (x·upᵀ)·std + mean·Σup + bias.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nacre_kernels.dispatch import INTERPRETED, is_hopper, uses_triton
from nacre_kernels.linear import dense
from nacre_kernels.pair import Pair, attach, needs_grad, unstack

ALIGNMENT = 128  # a tile holds GELU units or an adapter's, never both
_HARDWARE_TANH = tl.constexpr(not INTERPRETED)


class MlpWeights(NamedTuple):
    up: Tensor
    up_bias: Tensor
    down: Tensor
    down_bias: Tensor
    adapter_sums: Tensor | None = None  # Σup, in fp32, of each trailing hidden unit that belongs to an adapter


def reference(x: Tensor, weights: MlpWeights) -> Tensor:
    return dense(F.gelu(dense(x, weights.up, weights.up_bias)), weights.down.T, weights.down_bias)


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
        if slope is not None:  # past its last row, which is the new half's, a descriptor stores nothing
            slope.store([row, col + i * strip], derivative.to(x.dtype))


@triton.jit(do_not_specialize=["count", "kept"])
def _mlp_forward(
    x, up, bias, hidden, slope, adapter, moments, sums, count, kept,
    W: tl.constexpr, H: tl.constexpr, ADAPTER: tl.constexpr,
):  # fmt: skip
    """Each program takes every n-th tile: first those that need the derivative, then the rest, then the adapter's."""
    tall: tl.constexpr = x.block_shape[0]
    wide: tl.constexpr = up.block_shape[0]
    across: tl.constexpr = (H + wide - 1) // wide
    start, step, end = tl.program_id(0), tl.num_programs(0), tl.cdiv(count, tall) * across
    if slope is not None:
        middle = tl.cdiv(kept, tall) * across
        for tile in tl.range(start, middle, step, flatten=True):
            _hidden_tile(x, up, bias, hidden, slope, tile // across * tall, tile % across * wide, W, H)
        start += (middle - start + step - 1) // step * step
    for tile in tl.range(start, end, step, flatten=True):
        _hidden_tile(x, up, bias, hidden, None, tile // across * tall, tile % across * wide, W, H)
    if ADAPTER > 0:
        strip: tl.constexpr = hidden.block_shape[1]
        start += (end - start + step - 1) // step * step - end
        for row in range(start * tall, count, step * tall):
            rows = row + tl.arange(0, tall)[:, None]
            mean = tl.load(moments + 2 * rows, rows < count, other=0.0)
            std = 1 / tl.load(moments + 2 * rows + 1, rows < count, other=1.0)
            strips = _product(x, adapter, row, H, W, strip)
            for i in tl.static_range(len(strips)):
                units = i * strip + tl.arange(0, strip)[None, :]
                z = strips[i] * std + mean * tl.load(sums + units) + tl.load(bias + H + units)
                hidden.store([row, H + i * strip], tl.maximum(z, 0.0).to(x.dtype))


@triton.jit
def _mlp_backward(grad, down, slope, grad_z, W: tl.constexpr, H: tl.constexpr):
    tall: tl.constexpr = grad.block_shape[0]
    wide: tl.constexpr = down.block_shape[0]
    row, col = tl.program_id(0) // tl.cdiv(H, wide) * tall, tl.program_id(0) % tl.cdiv(H, wide) * wide
    grad_z.store([row, col], (_product(grad, down, row, col, W, wide)[0] * slope.load([row, col])).to(grad.dtype))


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
        if x.shape[0] * x.shape[1] <= 512 or not is_hopper():
            return _Tiles(64, 64, 32, 4, 4)
        return _Tiles(128, 128, 64, 4, 3)

    def describe(self, x: Tensor, weight: Tensor, *outputs: Tensor, strip: int) -> list[TensorDescriptor | None]:
        blocks = [[self.rows, self.depth], [self.cols, self.depth]] + [[self.rows, strip]] * len(outputs)
        return [
            TensorDescriptor.from_tensor(tensor.contiguous().flatten(0, -2), block) if tensor.numel() else None
            for tensor, block in zip((x, weight, *outputs), blocks, strict=True)
        ]

    def count(self, out: Tensor) -> int:
        return triton.cdiv(out.shape[0] * out.shape[1], self.rows) * triton.cdiv(out.shape[2], self.cols)


def _forward_outputs(
    x: Tensor, up: Tensor, bias: Tensor, moments: Tensor | None, sums: Tensor | None, keep: int
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], x.shape[1], up.shape[0]), x.new_empty(keep, x.shape[1], up.shape[0])


@torch.library.custom_op("nacre::mlp_hidden", mutates_args=())
def forward_op(
    x: Tensor, up: Tensor, bias: Tensor, moments: Tensor | None, sums: Tensor | None, keep: int
) -> tuple[Tensor, Tensor]:
    """Returns the hidden units, and GELU's derivative for the first `keep` images."""
    hidden, slope = _forward_outputs(x, up, bias, moments, sums, keep)
    tiles, (batch, tokens, width) = _Tiles.choose(x), x.shape
    source, weight, *outputs = tiles.describe(x, up, hidden, slope, strip=32)
    adapter, programs = 0 if sums is None else len(sums), tiles.count(hidden)
    if tiles.rows == 128 and x.is_cuda:
        # Given enough tiles, two programs stay on each multiprocessor and load a tile while finishing the last.
        # With fewer, one program per tile is as fast, and lets another stream's kernels in between.
        resident = 2 * torch.cuda.get_device_properties(x.device).multi_processor_count
        programs = resident if programs >= 6 * resident else programs
    _mlp_forward[(programs,)](
        source, weight, bias, *outputs, TensorDescriptor.from_tensor(up, [adapter, tiles.depth]) if adapter else None,
        moments, sums, batch * tokens, keep * tokens,
        W=width, H=len(up) - adapter, ADAPTER=adapter, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return hidden, slope


@torch.library.custom_op("nacre::mlp_hidden_backward", mutates_args=())
def backward_op(grad: Tensor, down: Tensor, slope: Tensor) -> Tensor:
    """Takes the gradient of the MLP's result to that of GELU's input."""
    grad_z, tiles = torch.empty_like(slope), _Tiles.choose(grad)
    _mlp_backward[(tiles.count(grad_z),)](
        *tiles.describe(grad, down, slope, grad_z, strip=tiles.cols),
        W=grad.shape[2], H=len(down), num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return grad_z


forward_op.register_fake(_forward_outputs)
backward_op.register_fake(lambda grad, down, slope: torch.empty_like(slope))


def mlp(x: Pair, weights: MlpWeights, moments: Tensor | None = None) -> Pair:
    """`moments`, from `add_norm`, are needed when `weights` hold an adapter."""
    if weights.adapter_sums is not None and (moments is None or needs_grad(x.new)):
        raise ValueError("an adapter inside the MLP needs the kernels' moments, and has no backward pass")
    if weights.adapter_sums is not None and (len(weights.up) - len(weights.adapter_sums)) % ALIGNMENT:
        raise ValueError(f"an adapter inside the MLP must start at a multiple of {ALIGNMENT} hidden units")
    if not uses_triton(x.new):
        return x.map(lambda half: reference(half, weights))
    up, up_bias, down, down_bias, sums = weights
    batch = x.new.shape[0]
    hidden, slope = forward_op(x.rows(), up, up_bias, moments, sums, batch if needs_grad(x.new) else 0)
    rows = F.linear(hidden, down.T, down_bias)
    (new,) = attach(
        [rows[:batch]], [x.new], [up, down, slope], lambda up, down, slope, grad: (backward_op(grad, down, slope) @ up,)
    )
    return unstack(new, rows)
