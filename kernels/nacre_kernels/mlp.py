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

from nacre_kernels.dispatch import INTERPRETED, dot, is_hopper, uses_triton
from nacre_kernels.pair import Pair, attach, needs_grad, unstack

ALIGNMENT = 64  # the widest strip: none holds both GELU units and an adapter's
_HARDWARE_TANH = tl.constexpr(not INTERPRETED)


class MlpWeights(NamedTuple):
    up: Tensor
    up_bias: Tensor
    down: Tensor
    down_bias: Tensor
    adapter_sums: Tensor | None = None  # Σup, in fp32, of each trailing hidden unit that belongs to an adapter


def reference(x: Tensor, weights: MlpWeights) -> Tensor:
    return F.linear(F.gelu(F.linear(x, weights.up, weights.up_bias)), weights.down.T, weights.down_bias)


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
def _product(x, weight, tile, W: tl.constexpr, H: tl.constexpr, STRIP: tl.constexpr):
    """One tile of x·weightᵀ, with its first row and column. Neighbouring tiles share rows of x.

    The tile comes in strips of STRIP columns: finishing one strip at a time keeps the registers few enough for two
    programs to share a multiprocessor, so that one multiplies while the other finishes.
    """
    tall: tl.constexpr = x.block_shape[0]
    wide: tl.constexpr = weight.block_shape[0]
    row, col = tile // tl.cdiv(H, wide) * tall, tile % tl.cdiv(H, wide) * wide
    total = tl.zeros([tall, wide], tl.float32)
    for k in range(0, W, x.block_shape[1]):
        total = dot(x.load([row, k]), weight.load([col, k]).T, total)
    if wide == STRIP:
        return (total,), row, col
    elif wide == 2 * STRIP:
        return _halves(total), row, col
    else:
        left, right = _halves(total)
        return _halves(left) + _halves(right), row, col


@triton.jit
def _finish(z, row, col, bias, hidden, slope, moments, sums, count, H: tl.constexpr, ADAPTER: tl.constexpr):
    cols = col + tl.arange(0, z.shape[1])[None, :]
    shift = tl.load(bias + cols, cols < H, other=0.0).to(tl.float32)
    if ADAPTER > 0 and col >= H - ADAPTER:
        rows = row + tl.arange(0, z.shape[0])[:, None]
        mean = tl.load(moments + 2 * rows, rows < count, other=0.0)
        std = 1 / tl.load(moments + 2 * rows + 1, rows < count, other=1.0)
        totals = tl.load(sums + cols - (H - ADAPTER), cols < H, other=0.0)
        hidden.store([row, col], tl.maximum(z * std + mean * totals + shift, 0.0).to(hidden.dtype))
    else:
        value, derivative = _gelu(z + shift, hidden.dtype == tl.float32)
        hidden.store([row, col], value.to(hidden.dtype))
        if slope is not None:  # past its last row, which is the new half's, a descriptor stores nothing
            slope.store([row, col], derivative.to(hidden.dtype))


@triton.jit(do_not_specialize=["count", "kept"])
def _forward(
    x, up, bias, hidden, slope, moments, sums, count, kept, W: tl.constexpr, H: tl.constexpr, ADAPTER: tl.constexpr,
    PERSIST: tl.constexpr,
):  # fmt: skip
    strip: tl.constexpr = hidden.block_shape[1]
    if PERSIST > 0:
        for tile in tl.range(tl.program_id(0), tl.cdiv(count, x.block_shape[0]) * tl.cdiv(H, up.block_shape[0]), tl.num_programs(0), flatten=True):
            strips, row, col = _product(x, up, tile, W, H, strip)
            for i in tl.static_range(len(strips)):
                _finish(strips[i], row, col + i * strip, bias, hidden, slope, moments, sums, count, H, ADAPTER)
    else:
        strips, row, col = _product(x, up, tl.program_id(0), W, H, strip)
        if PERSIST < 0 or (slope is not None and row < kept):
            for i in tl.static_range(len(strips)):
                _finish(strips[i], row, col + i * strip, bias, hidden, slope, moments, sums, count, H, ADAPTER)
        else:
            for i in tl.static_range(len(strips)):
                _finish(strips[i], row, col + i * strip, bias, hidden, None, moments, sums, count, H, ADAPTER)


@triton.jit
def _backward(grad, down, slope, grad_z, count, W: tl.constexpr, H: tl.constexpr, PERSIST: tl.constexpr):
    strip: tl.constexpr = slope.block_shape[1]
    if PERSIST > 0:
        for tile in tl.range(tl.program_id(0), tl.cdiv(count, grad.block_shape[0]) * tl.cdiv(H, down.block_shape[0]), tl.num_programs(0), flatten=True):
            strips, row, col = _product(grad, down, tile, W, H, strip)
            for i in tl.static_range(len(strips)):
                grad_z.store([row, col + i * strip], (strips[i] * slope.load([row, col + i * strip])).to(grad.dtype))
    else:
        strips, row, col = _product(grad, down, tl.program_id(0), W, H, strip)
        for i in tl.static_range(len(strips)):
            grad_z.store([row, col + i * strip], (strips[i] * slope.load([row, col + i * strip])).to(grad.dtype))


class _Tiles(NamedTuple):
    rows: int
    cols: int
    depth: int
    strip: int
    warps: int
    stages: int
    persist: int = 0
    registers: int | None = None

    def describe(self, x: Tensor, weight: Tensor, *outputs: Tensor) -> list[TensorDescriptor | None]:
        blocks = [[self.rows, self.depth], [self.cols, self.depth]] + [[self.rows, self.strip]] * len(outputs)
        return [
            TensorDescriptor.from_tensor(tensor.contiguous().flatten(0, -2), block) if tensor.numel() else None
            for tensor, block in zip((x, weight, *outputs), blocks, strict=True)
        ]

    def grid(self, out: Tensor) -> tuple[int]:
        return (132 * max(0,self.persist) or triton.cdiv(out.shape[0] * out.shape[1], self.rows) * triton.cdiv(out.shape[2], self.cols),)


TUNED = [_Tiles(128, 128, 64, 64, 8, 3)]


def _tiles(x: Tensor) -> _Tiles:
    if x.dtype == torch.float32:
        return _Tiles(64, 64, 16, 32, 8, 2)
    if x.shape[0] * x.shape[1] <= 512 or not is_hopper():
        return _Tiles(64, 64, 32, 32, 4, 4)
    return TUNED[0]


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
    tiles, (batch, tokens, width) = _tiles(x), x.shape
    source, weight, *outputs = tiles.describe(x, up, hidden, slope)
    _forward[tiles.grid(hidden)](
        source, weight, bias, *outputs, moments, sums, batch * tokens, keep * tokens,
        W=width, H=len(up), ADAPTER=0 if sums is None else len(sums), PERSIST=tiles.persist, maxnreg=tiles.registers, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return hidden, slope


@torch.library.custom_op("nacre::mlp_hidden_backward", mutates_args=())
def backward_op(grad: Tensor, down: Tensor, slope: Tensor) -> Tensor:
    """Takes the gradient of the MLP's result to that of GELU's input."""
    grad_z, tiles = torch.empty_like(slope), _tiles(grad)
    _backward[tiles.grid(grad_z)](
        *tiles.describe(grad, down, slope, grad_z), grad.shape[0]*grad.shape[1],
        W=grad.shape[2], H=len(down), PERSIST=tiles.persist, maxnreg=tiles.registers, num_warps=tiles.warps, num_stages=tiles.stages,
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
    (new,) = attach([rows[:batch]], [x.new], lambda grad: (backward_op(grad, down, slope) @ up,))
    return unstack(new, rows)
