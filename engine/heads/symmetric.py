"""A symmetric matrix in half the room: its lower triangle, row by row."""

import math

import torch
from torch import Tensor


def _triangle(width: int, device: torch.device) -> Tensor:
    return torch.ones(width, width, dtype=torch.bool, device=device).tril_()


def pack_symmetric(matrix: Tensor) -> Tensor:
    return matrix.masked_select(_triangle(len(matrix), matrix.device))


def unpack_symmetric(packed: Tensor) -> Tensor:
    width = math.isqrt(2 * len(packed))
    triangle = _triangle(width, packed.device)
    lower = packed.new_empty(width, width).masked_scatter_(triangle, packed)
    return torch.where(triangle, lower, lower.T)
