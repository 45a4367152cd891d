"""A frozen linear layer over a pair: one cuBLAS product for both halves, and no gradient for the weights."""

import torch.nn.functional as F
from torch import Tensor

from nacre_kernels.dispatch import uses_triton
from nacre_kernels.pair import Pair, attach, unstack


def linear(x: Pair, weight: Tensor, bias: Tensor) -> Pair:
    if x.old is None or not uses_triton(x.new):
        return x.map(lambda half: F.linear(half, weight, bias))
    rows = F.linear(x.rows(), weight, bias)
    (new,) = attach([rows[: x.new.shape[0]]], [x.new], lambda grad: (grad @ weight,))
    return unstack(new, rows)
