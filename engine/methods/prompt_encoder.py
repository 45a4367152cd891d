"""PEARL's Sequential Prompt Adaptation (SPA): a small transformer that reads the whole pool."""

from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """sin in the even channels and cos in the odd ones, as in Vaswani et al. (2017)."""
    angles = positions[:, None] * 10000 ** (-torch.arange(0, width, 2, device=positions.device) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


def encoder_blocks(width: int, depth: int) -> nn.ModuleList:
    blocks: list[Any] = [Block(width, num_heads=2, mlp_ratio=1, qkv_bias=True) for _ in range(depth)]
    for block in blocks:
        block.attn.fused_attn = False  # two very wide heads over few rows: plain products are faster
    return nn.ModuleList(blocks).apply(_initialise)


def _initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)
        nn.init.zeros_(module.bias)


def _autocast(x: Tensor, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


class PromptEncoder(nn.Module):
    earlier: Tensor  # the pool slices of finished tasks

    def __init__(self, width: int, tokens: int, depth: int, rows: int, segmented: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.rows, self.segmented, self.dtype = rows, segmented, dtype
        self.tokens = nn.Parameter(0.02 * torch.randn(tokens, width))
        self.blocks = encoder_blocks(width, depth)
        self.to_prefix = nn.Linear(width, 2 * width).apply(_initialise)
        self.slice = nn.Parameter(torch.empty(0, width))
        self.register_buffer("earlier", torch.empty(0, width))
        self.register_buffer("encoding", torch.empty(0, width), persistent=False)

    def append_slice(self) -> None:
        self.earlier = torch.cat([self.earlier, self.slice.detach()])
        self.slice = nn.Parameter(torch.rand(self.rows, self.slice.shape[1]))
        count, width = self.tokens.shape
        places = torch.arange(count + len(self.earlier) + self.rows)
        segments = ((places - count) // self.rows + 1).clamp(min=0)
        self.encoding = sinusoids(segments if self.segmented else places, width)

    def sequence(self) -> Tensor:
        return torch.cat([self.tokens, self.earlier, self.slice]) + self.encoding

    def forward(self, sequence: Tensor) -> Tensor:
        """[depth, tokens, 2 * width]: the keys and values for each prefixed block, in fp32."""
        x, outputs = sequence[None], []
        with _autocast(x, self.dtype):
            for block in self.blocks:
                x = block(x)
                outputs.append(x[0, : self.tokens.shape[0]])
        return self.to_prefix(torch.stack(outputs))


class PoolEncoder(nn.Module):
    """The same encoder for a method that chooses from its pool: every row is replaced by its own output."""

    encoding: Tensor

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.width, self.dtype = width, dtype
        self.blocks = encoder_blocks(width, depth=2)
        self.segments: list[int] = []  # of each entry, counted from 1
        self.register_buffer("encoding", torch.empty(0, width), persistent=False)

    def append_segment(self, entries: int) -> None:
        self.segments += [max(self.segments, default=0) + 1] * entries
        self.encoding = sinusoids(torch.tensor(self.segments), self.width)

    def forward(self, pool: Tensor) -> Tensor:
        """`pool` is [entries, blocks, rows, width]. All rows that belong to one ViT block form one sequence."""
        x = (pool + self.encoding[:, None, None]).transpose(0, 1).flatten(1, 2)
        with _autocast(x, self.dtype):
            for block in self.blocks:
                x = block(x)
        return x.unflatten(1, (len(pool), -1)).transpose(0, 1).contiguous()
