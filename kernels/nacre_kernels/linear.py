"""A frozen linear layer, through the fastest library product."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

SMALL = 20480  # PyTorch gives oneDNN no convolution on this many values or fewer


def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. In fp32 on a CPU, a 1×1 convolution reaches oneDNN, which on AMD processors is twice as fast.

    The dilation changes no value. Without it, a process with one thread, as under torchrun, does not get oneDNN.
    """
    if not _by_convolution(x):
        return F.linear(x, weight, bias)
    y = F.conv2d(_as_pixels(x), weight[:, :, None, None], bias, dilation=2)
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """gradᵀ·x over all rows: [outputs, inputs]."""
    if not _by_convolution(grad):
        return grad.flatten(0, -2).T @ x.flatten(0, -2)
    shape = grad.shape[-1], x.shape[-1], 1, 1
    return conv2d_weight(_as_pixels(x), shape, _as_pixels(grad), dilation=2)[:, :, 0, 0]


def _by_convolution(x: Tensor) -> bool:
    return not (x.is_cuda or x.dtype != torch.float32 or torch.compiler.is_compiling() or x.numel() <= SMALL)


def _as_pixels(x: Tensor) -> Tensor:
    return x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
