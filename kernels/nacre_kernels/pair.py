"""The value that flows through a paired pass: the same images under the new prompts and under the old ones.

The kernels take both halves in one launch, outside autograd. Autograd only ever sees the new half, so the backward
pass costs what a single pass's does.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Pair(NamedTuple):
    """With no `old`, the two passes have not parted yet (or there is only one) and `new` stands for both."""

    new: Tensor
    old: Tensor | None = None

    def halves(self, both: bool) -> list[Tensor]:
        """The new half outside autograd and, if `both`, the old one."""
        new = self.new.detach()
        return [new, new if self.old is None else self.old] if both else [new]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Pair":
        return lift(function, self)


def lift(function: Callable[..., Tensor], *pairs: Pair | None) -> Pair:
    """Applies a plain PyTorch function to each half, the old one without gradients."""
    new = function(*(None if pair is None else pair.new for pair in pairs))
    if all(pair is None or pair.old is None for pair in pairs):
        return Pair(new)
    with torch.no_grad():
        old = function(*(None if pair is None else pair.new if pair.old is None else pair.old for pair in pairs))
    return Pair(new, old)


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rule: Callable[..., Any], values: Sequence[Tensor], saved: Sequence[Any], *inputs: Tensor | None
    ) -> Any:
        ctx.rule = rule
        ctx.save_for_backward(*saved)
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, None, *ctx.rule(*ctx.saved_tensors, *grads)


def attach(
    values: Sequence[Tensor],
    inputs: Sequence[Tensor | None],
    saved: Sequence[Tensor | None],
    rule: Callable[..., Sequence[Tensor | None]],
) -> Sequence[Tensor]:
    """Makes `values`, computed outside autograd, differentiable: `rule(*saved, *grads)` gives those of `inputs`.

    `rule` must not close over an activation. It would outlive the backward pass and, once compiled, never be freed.
    """
    return _Attach.apply(rule, tuple(values), tuple(saved), *inputs) if needs_grad(*inputs) else values
