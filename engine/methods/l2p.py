"""L2P (Wang et al., 2022): the prompts whose keys are nearest the query join the input sequence."""

import torch
from torch import Tensor, nn

from engine.backbone.vit import FrozenViT
from engine.heads.cosine import cosine
from engine.methods.pool import PoolMethod, pick, uniform
from engine.methods.schedule import Schedule
from engine.settings import Settings

POOL, CHOSEN, TOKENS = 10, 5, 5


class L2p(PoolMethod):
    def __init__(self, vit: FrozenViT, settings: Settings) -> None:
        super().__init__(vit, settings, blocks=1, rows=TOKENS)
        self.pool.append(uniform(POOL, 1, TOKENS, vit.width))
        self.keys = nn.Parameter(uniform(POOL, vit.width))

    def schedule(self) -> Schedule:
        return Schedule(epochs=5, batch_size=16, lr=0.001875, optimizer="adam", cosine=False)

    def prompted(self, stream: Tensor, query: Tensor, prompts: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        vit, count = self.vit, CHOSEN * TOKENS
        match, nearest = cosine(query, self.keys).topk(CHOSEN, dim=1)
        tokens = pick(nearest, prompts).flatten(1, 3) + vit.class_position
        outputs = vit.run(vit.enter(torch.cat([tokens, stream], dim=1)), outputs=count).stream.new
        return vit.final_norm(outputs).mean(1), match.sum(1)
