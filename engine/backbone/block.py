"""One transformer block of the paired pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.backbone.adapter import AdapterWeights
from engine.backbone.changes import BlockChanges
from nacre_kernels.add_norm import Pending, Stream, add_in_block, end_block
from nacre_kernels.dispatch import Kernels
from nacre_kernels.linear import dense
from nacre_kernels.low_rank import changed_dense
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
    kernels: Kernels

    @staticmethod
    def fold(block: Any, device: torch.device, dtype: torch.dtype, kernels: Kernels) -> "BlockWeights":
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
            MlpWeights(*folded(block.mlp.fc1, block.norm2), down.T.contiguous() if kernels.mlp else down.T, down_bias),
            block.attn.num_heads,
            block.norm1.eps,
            kernels,
        )

    def changed(self, changes: BlockChanges) -> "BlockWeights":
        up, up_bias, down, down_bias, _ = self.mlp
        mlp = MlpWeights(changes.fc1.added_to(up), up_bias, changes.fc2.added_to(down.T).T, down_bias)
        return BlockWeights(
            changes.qkv.added_to(self.qkv), self.qkv_bias, self.proj, self.proj_bias, mlp, self.heads, self.eps,
            self.kernels,
        )  # fmt: skip


def run_block(
    stream: Stream,
    weights: BlockWeights,
    prefix: Pair | None,
    adapter: AdapterWeights | None,
    keys: Tensor | None,
    next_prompts: Pair | None,
    queries: int | None,
    drift: bool,
    pooled: Tensor | None,
    changes: BlockChanges | None = None,
) -> tuple[Stream, Sequence[Tensor]]:
    """Takes the residual stream to the next block's. With `drift` it also gives OPG's sums, as `end_block` does.

    With `queries`, only that many leading tokens are computed. The two passes part at the first input with an old half.
    """
    weights = weights if changes is None else weights.changed(changes)
    to_qkv, to_mlp = (None, None) if changes is None else (changes.qkv, (changes.fc1, changes.fc2))
    # These two products are taken half by half: the backward pass keeps what lies between them, but not its old half.
    qkv = stream.normed.map(lambda half: changed_dense(half, weights.qkv, weights.qkv_bias, to_qkv))
    mixed = prefix_attention(qkv, prefix, weights.heads, queries, weights.kernels.prefix_attention)
    attended = mixed.map(lambda half: dense(half, weights.proj, weights.proj_bias))
    middle = add_in_block(stream if queries is None else stream.first(queries), attended, weights.eps)
    moments = middle.moments if isinstance(middle, Pending) else None
    branch = mlp(middle.normed, weights.mlp, moments, weights.kernels.mlp, to_mlp)
    if adapter is not None:
        branch = lift(lambda branch, values: branch + adapter(values, keys, branch.dtype), branch, middle.values())
    return end_block(middle, branch, next_prompts, weights.eps, drift, pooled)
