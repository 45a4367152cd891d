"""L2P, DualPrompt and CODA-Prompt on stock PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.stock.base import Stock, cos, sinusoids
from engine.methods.pool import PoolSettings


def as_prefix(rows: Tensor) -> Tensor:
    """[images, rows, width], in which keys and values alternate, to [images, rows / 2, 2 * width]."""
    return torch.cat([rows[:, 0::2], rows[:, 1::2]], dim=2)


class StockPool(Stock):
    memory: Tensor
    positions: Tensor
    earlier_prompts: Tensor
    earlier_keys: Tensor
    earlier_attention: Tensor

    def build(self) -> None:
        weight = self.state["head.weight"]
        self.head = self.loaded(nn.Linear(weight.shape[1], weight.shape[0]), "head.")
        self.prompts = self.growing("prompts", "pool.entries")
        self.register_buffer("memory", self.state["pool.memory"])
        self.options = self.settings.group("pool", PoolSettings)
        if self.options.encoder:
            self.encoder = self.load_encoder("pool.encoder.blocks.", 2)
            entries, rows = len(self.earlier_prompts) + len(self.prompts), self.prompts.shape[2]
            segments = [entry // len(self.prompts) + 1 for entry in range(entries) for _ in range(rows)]
            self.register_buffer("positions", sinusoids(segments, self.vit.embed_dim))
        self.choose, self.judge = self.compiled(self._choose), self.compiled(self._judge)

    def growing(self, name: str, source: str) -> nn.Parameter:
        """Returns the current task's part, and keeps the frozen one as `earlier_<name>`."""
        self.register_buffer(f"earlier_{name}", self.state[f"{source}.earlier"])
        return self.parameter(f"{source}.current")

    def pool(self) -> Tensor:
        """[entries, blocks, rows, width]"""
        pool = torch.cat([self.earlier_prompts, self.prompts])
        if not self.options.encoder:
            return pool
        entries, blocks, rows, width = pool.shape
        x = pool.transpose(0, 1).reshape(blocks, entries * rows, width) + self.positions
        with self.autocast():
            for block in self.encoder:
                x = block(x)
        pool = x.view(blocks, entries, rows, width).transpose(0, 1)
        known, momentum = self.memory.shape[0], self.options.momentum
        return torch.cat([momentum * self.memory + (1 - momentum) * pool[:known], pool[known:]])

    def _choose(self, query: Tensor, training: bool) -> tuple[Any, Tensor]:
        """What each image is prompted with, and its summed cosine to the keys that the loss pulls."""
        raise NotImplementedError

    def prompted(self, images: Tensor, chosen: Any) -> Tensor:
        return self(images, dict(enumerate(chosen)))[0]

    def feature(self, images: Tensor, training: bool = False) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            query = self.vit.norm(self.trunk(images, len(self.vit.blocks), whole=True)[:, 0])
        chosen, match = self.choose(query, training)
        return self.prompted(images, chosen), match

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.judge(*self.feature(images, training=True), labels)

    def _judge(self, feature: Tensor, match: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(feature), labels) - 0.1 * match.mean()


class StockL2p(StockPool):
    def build(self) -> None:
        super().build()
        self.keys = self.parameter("keys")

    def _choose(self, query: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        match, nearest = cos(query, self.keys).topk(5)
        tokens = self.pool()[nearest].reshape(query.shape[0], 25, -1)
        return tokens if self.vit.no_embed_class else tokens + self.vit.pos_embed[:, :1], match.sum(1)

    def prompted(self, images: Tensor, chosen: Tensor) -> Tensor:
        with self.autocast():
            x = self.embed(images)
            x = torch.cat([x[:, :1], chosen, x[:, 1:]], dim=1)
            for block in self.vit.blocks:
                x = self.block(block, x, None, None, False, None, 0)
        return self.vit.norm(x[:, 1:26]).mean(1)


class StockDualPrompt(StockPool):
    def build(self) -> None:
        super().build()
        self.general, self.key = self.parameter("general"), self.growing("keys", "keys")

    def _choose(self, query: Tensor, training: bool) -> tuple[list[Tensor], Tensor]:
        match = cos(query, torch.cat([self.earlier_keys, self.key]))
        expert = self.pool()[self.task][None] if training else self.pool()[match.argmax(1)]
        prefixes = [self.general[0:1], self.general[1:2], expert[:, 0], expert[:, 1], expert[:, 2]]
        return [as_prefix(rows) for rows in prefixes], match[:, self.task]


class StockCoda(StockPool):
    def build(self) -> None:
        super().build()
        self.keys, self.attention = self.growing("keys", "keys"), self.growing("attention", "masks")

    def _choose(self, query: Tensor, training: bool) -> tuple[list[Tensor], Tensor]:
        keys, masks = torch.cat([self.earlier_keys, self.keys]), torch.cat([self.earlier_attention, self.attention])
        pool, prefixes = self.pool(), []
        for n in range(5):
            weights = F.cosine_similarity(query[:, None] * masks[:, n], keys[None, :, n], dim=2)
            prefixes.append(as_prefix(torch.einsum("bc,crw->brw", weights, pool[:, n])))
        return prefixes, query.new_zeros(query.shape[0])
