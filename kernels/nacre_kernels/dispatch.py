"""Which ops run as Triton kernels, and on which architecture."""

import functools
import hashlib
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from nacre_kernels.language import INTERPRETED, triton

HOPPER = 90


def options(warps: int, **others: int | None) -> dict[str, int | None]:
    """Of a launch. Multiply-adds are fused by request, as Triton is about to stop doing so by default."""
    return {"num_warps": warps, "enable_fp_fusion": True, **others}


class Kernels(NamedTuple):
    """For each op: true to launch its Triton kernels, false to run its reference on the library's ops."""

    prefix_attention: bool = True
    add_norm: bool = True
    mlp: bool = True
    opg: bool = True
    crop: bool = True


LIBRARY = Kernels(*[False] * len(Kernels._fields))


def architecture() -> int:
    """The current GPU's compute capability, such as 89. The interpreter takes Hopper's paths."""
    return HOPPER if INTERPRETED else triton.runtime.driver.active.get_current_target().arch


@functools.cache
def source_digest() -> str:
    """Changes with any file of this package."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
