"""A frozen linear layer, through the fastest library product."""

import torch
import torch.nn.functional as F
from torch import Tensor

SMALL = 20480  # PyTorch gives oneDNN no convolution on this many values or fewer


def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. In fp32 on a CPU, a 1×1 convolution reaches oneDNN, which on AMD processors is twice as fast.

    The dilation changes no value. Without it, a process with one thread, as under torchrun, does not get oneDNN.
    """
    if x.is_cuda or x.dtype != torch.float32 or torch.compiler.is_compiling() or x.numel() <= SMALL:
        return F.linear(x, weight, bias)
    pixels = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    return F.conv2d(pixels, weight[:, :, None, None], bias, dilation=2).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
