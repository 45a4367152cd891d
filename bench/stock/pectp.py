"""PECTP on stock PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.stock.base import Stock, cos


class StockPectp(Stock):
    default_terms = ("ipg", "opg-block", "opg-dim")

    old_prompts: Tensor
    earlier: Tensor

    def build(self) -> None:
        self.prompts, self.scale, self.rows = map(self.parameter, ("prompts", "head.scale", "head.rows"))
        self.register_buffer("old_prompts", self.state["old_prompts"])
        self.register_buffer("earlier", self.state["earlier_rows"])
        self.judge = self.compiled(self._judge)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        if self.task == 0:
            return F.cross_entropy(self.scale * cos(self(images, prompts=self.prompts)[0], self.rows), labels)
        with torch.no_grad():
            old = self(images, prompts=self.old_prompts, keep_from=0)
        return self.judge(*self(images, prompts=self.prompts, keep_from=0), *old, labels)

    def _judge(self, new: Tensor, news: list[Tensor], old: Tensor, olds: list[Tensor], labels: Tensor) -> Tensor:
        logits = [self.scale * cos(feature, self.earlier) for feature in (new, old)]
        loss = F.cross_entropy(self.scale * cos(new, self.rows), labels)
        return loss + self.retention(self.prompts - self.old_prompts, news, olds, logits)
