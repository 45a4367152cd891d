"""Random numbers that depend on each image's key alone, not on its batch or rank, and that a CUDA graph can replay."""

import torch
from torch import Tensor


def _scramble(x: Tensor) -> Tensor:
    """A 32-bit integer hash, in int64. No two inputs collide."""
    for _ in range(2):
        x = x & 0xFFFFFFFF
        x = (x ^ (x >> 16)) * 0x45D9F3B
    x = x & 0xFFFFFFFF
    return x ^ (x >> 16)


def draws(keys: Tensor, count: int) -> Tensor:
    """[images, count] distinct integers below 2³²."""
    return _scramble(_scramble(keys)[:, None] + torch.arange(count, device=keys.device))
