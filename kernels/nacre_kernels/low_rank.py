"""A low-rank change to a frozen linear layer: y = x·(weight + up·down)ᵀ + bias.

The change is added to the weight before the pass, so the large products and the kernels are those of the frozen layer.
Only the backward pass sees the two factors, in four thin products; no gradient of the weight's size is ever formed.
"""

from typing import NamedTuple

from torch import Tensor

from nacre_kernels.linear import dense, weight_gradient
from nacre_kernels.pair import attach


class LowRank(NamedTuple):
    down: Tensor  # [rank, inputs], fp32
    up: Tensor  # [outputs, rank], fp32

    def added_to(self, weight: Tensor) -> Tensor:
        """Outside autograd, rounded once, and laid out as `weight` is."""
        return (weight + self.up.detach() @ self.down.detach()).to(weight.dtype)


def factor_gradients(x: Tensor, grad: Tensor, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Those of `down` and `up`, from the layer's input and the gradient of its output."""
    narrow_x, narrow_grad = dense(x, down.to(x.dtype)), dense(grad, up.T.to(x.dtype))
    return weight_gradient(narrow_grad, x).T.float(), weight_gradient(narrow_x, grad).float()


def changed_dense(x: Tensor, weight: Tensor, bias: Tensor, change: LowRank | None) -> Tensor:
    """`weight` already holds the change, which gets its gradient here."""
    y = dense(x, weight, bias)
    if change is None:
        return y

    def rule(x: Tensor, down: Tensor, up: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return grad, *factor_gradients(x, grad, down, up)

    return attach([y.detach()], [y, *change], [x.detach(), *(factor.detach() for factor in change)], rule)[0]
