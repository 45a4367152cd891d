"""A frozen linear layer over a pair: one cuBLAS product for both halves, and no gradient for the weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nacre_kernels.dispatch import uses_triton
from nacre_kernels.pair import Pair, attach, unstack


def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. In fp32 on a CPU, a 1×1 convolution reaches oneDNN, which on AMD processors is twice as fast."""
    if x.is_cuda or x.dtype != torch.float32 or torch.compiler.is_compiling():
        return F.linear(x, weight, bias)
    pixels = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    return F.conv2d(pixels, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def linear(x: Pair, weight: Tensor, bias: Tensor) -> Pair:
    if x.old is None or not uses_triton(x.new):
        return x.map(lambda half: dense(half, weight, bias))
    rows = F.linear(x.rows(), weight, bias)
    (new,) = attach([rows[: x.new.shape[0]]], [x.new], [weight], lambda weight, grad: (grad @ weight,))
    return unstack(new, rows)
