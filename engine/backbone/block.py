"""One transformer block of the paired pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.backbone.adapter import AdapterWeights
from nacre_kernels.add_norm import add_norm
from nacre_kernels.dispatch import uses_triton
from nacre_kernels.linear import dense, linear
from nacre_kernels.mlp import MlpWeights, mlp
from nacre_kernels.pair import Pair, lift
from nacre_kernels.prefix_attention import prefix_attention


class BlockWeights(NamedTuple):
    """A block with its LayerNorms' scales and shifts, and its LayerScales, folded into the linear layers."""

    qkv: Tensor
    qkv_bias: Tensor
    proj: Tensor
    proj_bias: Tensor
    mlp: MlpWeights
    heads: int
    eps: float

    @staticmethod
    def fold(block: Any, device: torch.device, dtype: torch.dtype) -> "BlockWeights":
        def folded(layer: Any, norm: Any = None, scale: Any = None) -> tuple[Tensor, Tensor]:
            weight = layer.weight.to(device)
            bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.to(device)
            if norm is not None:
                weight, bias = weight * norm.weight.to(device), bias + weight @ norm.bias.to(device)
            if hasattr(scale, "gamma"):
                weight, bias = weight * scale.gamma.to(device)[:, None], bias * scale.gamma.to(device)
            return weight.detach().to(dtype), bias.detach().to(dtype)

        down, down_bias = folded(block.mlp.fc2, scale=block.ls2)
        return BlockWeights(
            *folded(block.attn.qkv, block.norm1),
            *folded(block.attn.proj, scale=block.ls1),
            MlpWeights(
                *folded(block.mlp.fc1, block.norm2), down.T.contiguous() if uses_triton(down) else down.T, down_bias
            ),
            block.attn.num_heads,
            block.norm1.eps,
        )


def run_block(
    stream: Pair,
    normed: Pair,
    weights: BlockWeights,
    prefix: Pair | None,
    adapter: AdapterWeights | None,
    keys: Tensor | None,
    next_prompts: Pair | None,
    queries: int | None,
    drift: bool,
) -> tuple[Pair, Pair, Tensor | None]:
    """Takes the fp32 residual stream and its normalised form to the next block's, and h_new - h_old if `drift`.

    With `queries`, only that many leading tokens are computed. The two passes part at the first input with an old half.
    """
    dtype = weights.qkv.dtype
    # The one product that is taken half by half: the backward pass keeps its result, and must not keep the old half.
    qkv = normed.map(lambda half: dense(half, weights.qkv, weights.qkv_bias))
    mixed = prefix_attention(qkv, prefix, weights.heads, queries)
    if queries is not None:
        stream = stream.map(lambda half: half[:, :queries])
    attended = linear(mixed, weights.proj, weights.proj_bias)
    middle = add_norm(stream, attended, weights.eps, dtype, defer=adapter is None)  # only an adapter reads the sum
    branch = mlp(middle.normed, weights.mlp, middle.moments)
    if adapter is not None:
        branch = lift(lambda branch, stream: branch + adapter(stream, keys, dtype), branch, middle.stream)
    out = add_norm(middle.stream, branch, weights.eps, dtype, next_prompts, drift, pending=middle.pending)
    return out.stream, out.normed, out.drift
