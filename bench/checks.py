"""No row is timed before its result has been compared with a reference."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from nacre_kernels.measure import error

# Of a whole ViT's output or gradient, against fp32. The tests hold the engine to far tighter, relative limits.
LIMITS = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().float().cpu() for tensor in tensors])


def check(actual: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> None:
    for n, (one, other) in enumerate(zip(actual, expected, strict=True)):
        assert error(one, other) < LIMITS[dtype], f"result {n}"
