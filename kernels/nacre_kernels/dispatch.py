"""Decides whether an op runs as a Triton kernel or as its PyTorch reference."""

import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret


def uses_triton(tensor: Tensor) -> bool:
    """True on a GPU, and on a CPU under `TRITON_INTERPRET=1`."""
    if INTERPRETED and tensor.dtype == torch.bfloat16:
        raise TypeError("Triton's interpreter computes bf16 wrongly: use fp32 or fp16, or unset TRITON_INTERPRET")
    return tensor.is_cuda or INTERPRETED


def is_hopper() -> bool:
    """Tiles are tuned on Hopper. Other chips get tiles that fit the smallest shared memory, sm_89's."""
    return INTERPRETED or triton.runtime.driver.active.get_current_target().arch == 90


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
