"""Attention on SDPA, and the choice of its backend."""

import contextlib
import functools
import warnings
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nacre_kernels.measure import seconds

BACKENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


def attend(qkv: Tensor, prefix: Tensor | None, heads: int) -> Tensor:
    batch, tokens, _ = qkv.shape
    q, k, v = qkv.view(batch, tokens, 3, heads, -1).permute(2, 0, 3, 1, 4)
    if prefix is not None:
        extra = prefix.to(k.dtype).view(prefix.shape[0], prefix.shape[1], 2, heads, -1).permute(2, 0, 3, 1, 4)
        extra_k, extra_v = extra.expand(-1, batch, -1, -1, -1)
        k, v = torch.cat([extra_k, k], dim=2), torch.cat([extra_v, v], dim=2)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch, tokens, -1)


def best_backend(
    shape: tuple[int, int, int], heads: int, dtype: torch.dtype, device: torch.device, backward: bool
) -> AbstractContextManager[object]:
    """The context in which SDPA prefers whichever backend is fastest on activations of this shape."""
    return sdpa_kernel([*_ranked(shape, heads, dtype, device, backward), SDPBackend.MATH], set_priority=True)


@functools.cache
@torch.enable_grad()
def _ranked(
    shape: tuple[int, int, int], heads: int, dtype: torch.dtype, device: torch.device, backward: bool
) -> list[SDPBackend]:
    qkv, times = torch.randn(*shape[:2], 3 * shape[2], device=device).to(dtype).requires_grad_(backward), {}

    def call() -> object:
        out = attend(qkv, None, heads)
        return torch.autograd.grad(out, qkv, out.detach()) if backward else out

    for backend in BACKENDS:
        with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):
            call()  # raises where this GPU lacks the backend
            times[backend] = seconds(call, device)
    return sorted(times, key=times.__getitem__)
