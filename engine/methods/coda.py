"""CODA-Prompt (Smith et al., 2023): each prefix is a sum of components, weighted by their match with the query."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.backbone.vit import FrozenViT
from engine.methods.pool import Entries, PoolMethod
from engine.methods.schedule import Schedule
from engine.settings import Settings, require_range

BLOCKS = 5
ROWS = 8  # 4 keys and 4 values


def orthonormal(earlier: Tensor, count: int) -> Tensor:
    """`count` random unit vectors for each block, orthogonal to each other and to `earlier` while there is room."""
    fresh = torch.randn(count, *earlier.shape[1:])
    basis = torch.linalg.qr(torch.cat([earlier.detach().to(fresh), fresh]).flatten(2).permute(1, 2, 0)).Q
    vectors = basis.permute(2, 0, 1)[len(earlier) :]
    return torch.cat([vectors, F.normalize(fresh.flatten(2), dim=2)[len(vectors) :]]).reshape(fresh.shape).contiguous()


@dataclass(frozen=True)
class CodaSettings:
    """CODA-Prompt's components."""

    components: int = 100
    """Each block's components over all planned tasks."""
    share: int | None = None
    """Components per task. Default: max(1, components // tasks)."""

    def __post_init__(self) -> None:
        require_range(self, "coda.", 1, math.inf, "components", "share")


class Coda(PoolMethod):
    options: ClassVar = {**PoolMethod.options, "coda": CodaSettings}

    def __init__(self, vit: FrozenViT, settings: Settings) -> None:
        super().__init__(vit, settings, BLOCKS, ROWS)
        self.keys, self.masks = Entries(BLOCKS, vit.width), Entries(BLOCKS, vit.width)  # K and A

    @classmethod
    def planned(cls, settings: Settings, tasks: int) -> dict[str, Any]:
        coda = settings.group("coda", CodaSettings)
        return {"coda.share": coda.share or max(1, coda.components // tasks)}

    def begin_task(self, classes: int) -> None:
        super().begin_task(classes)
        share = self.settings.group("coda", CodaSettings).share
        assert share is not None
        self.pool.append(orthonormal(self.pool.entries(), share))
        for entries in (self.keys, self.masks):
            entries.append(orthonormal(entries(), share))

    def schedule(self) -> Schedule:
        return Schedule(epochs=20, batch_size=128, lr=0.001, optimizer="adam")

    def prompted(self, stream: Tensor, query: Tensor, prompts: Tensor, training: bool) -> tuple[Tensor, None]:
        keys, masks = F.normalize(self.keys(), dim=2), self.masks()
        # cos(q ⊙ A, K) as two products, [block, image, component], so that q ⊙ A is never stored
        squares = query.square() @ masks.square().permute(1, 2, 0)
        weights = query @ (masks * keys).permute(1, 2, 0) * squares.clamp(min=1e-24).rsqrt()
        prefixes = (weights @ prompts.flatten(2).transpose(0, 1)).unflatten(2, (ROWS, -1))
        return self.prefixed(stream, prefixes.unbind()), None
