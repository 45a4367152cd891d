"""PEARL on stock PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.stock.adapted import StockAdapter
from bench.stock.base import cos, kl, sinusoids
from engine.methods.pearl import PearlSettings


class StockPearl(StockAdapter):
    pool: Tensor
    memory: Tensor
    R: Tensor
    W: Tensor
    alpha: Tensor
    positions: Tensor

    def build(self) -> None:
        super().build()
        self.options = self.settings.group("pearl", PearlSettings)
        options, width = self.options, self.vit.embed_dim
        self.tokens, self.slice = self.parameter("encoder.tokens"), self.parameter("encoder.slice")
        self.encoder = self.load_encoder("encoder.blocks.", options.depth)
        self.to_prefix = self.loaded(nn.Linear(width, 2 * width), "encoder.to_prefix.")
        held = {"pool": "encoder.earlier", "memory": "memory", "R": "classifier.projection", "W": "classifier.rows"}
        for name, source in held.items():
            self.register_buffer(name, self.state[source])
        self.register_buffer("alpha", torch.tensor(options.alpha))
        places = [0] * options.tokens + [j + 1 for j in range(self.task + 1) for _ in self.slice]
        if options.positions == "continual":
            places = list(range(len(places)))
        self.register_buffer("positions", sinusoids(places, width))
        self.encode, self.judge = self.compiled(self._encode), self.compiled(self._judge)

    def _encode(self) -> Tensor:
        x, prefixes = (torch.cat([self.tokens, self.pool, self.slice]) + self.positions)[None], []
        for block in self.encoder:
            x = block(x)
            prefixes.append(self.to_prefix(x[0, : self.tokens.shape[0]]))
        return torch.stack(prefixes).float()

    def by_block(self, prefixes: Tensor) -> dict[int, Tensor]:
        return dict(enumerate(prefixes.split(1), len(self.vit.blocks) - len(prefixes)))

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        with self.autocast():
            encoded = self.encode()
        if self.task == 0:
            encoded.register_hook(lambda grad: self.options.first_gradient * grad)
            feature, _ = self(images, self.by_block(encoded), dropout=True)
            return F.cross_entropy(self.scale * cos(feature, self.rows), labels)
        mixed = self.alpha * self.memory + (1 - self.alpha) * encoded
        fork = len(self.vit.blocks) - len(mixed)
        where = {"keep_from": fork if self.pooled else None, "start": fork if self.shares_trunk else 0}
        with torch.no_grad():
            x = self.trunk(images, fork) if where["start"] else images
            old = self(x, self.by_block(self.memory), **where)
        loss, self.mae = self.judge(*self(x, self.by_block(mixed), **where), *old, mixed, labels)
        return loss

    def _judge(
        self, new: Tensor, news: list[Tensor], old: Tensor, olds: list[Tensor], mixed: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        h_new, h_old = F.relu(new @ self.R), F.relu(old @ self.R)
        a, b = self.scale * cos(h_new, self.W), self.scale * cos(h_old, self.W)
        name = self.options.divergence
        if name == "cosine":
            divergence = 1 - (F.normalize(a) * F.normalize(b)).sum(1).mean()
        else:
            divergence = kl(a, b) if name == "kl" else F.l1_loss(a, b) if name == "mae" else F.mse_loss(a, b)
        loss = F.cross_entropy(self.scale * cos(h_new, self.rows), labels)
        loss = loss + self.retention(mixed - self.memory, news, olds, (a, b))
        return loss, self.options.gain * divergence.detach()

    def after_update(self) -> None:
        o = self.options
        if self.task > 0 and o.momentum == "nka":
            level = torch.sigmoid(self.mae if o.sigmoid == "plain" else 10 * (self.mae - 0.5))
            self.alpha.copy_(o.gamma * self.alpha + (1 - o.gamma) * (o.alpha_min + (o.alpha_max - o.alpha_min) * level))
