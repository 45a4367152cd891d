"""Prompt tokens beside the image's (VPT; Jia et al., 2022), as PECTP and APER use them."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from engine.heads.prototypes import Prototypes
from engine.heads.whitened import WhitenedPrototypes
from engine.settings import Settings, require_range


@dataclass(frozen=True)
class PromptSettings:
    """The prompt tokens."""

    # LayerNorm divides the gradient of a prompt by its size, and magnifies it a thousand times at zero.
    usual_range: ClassVar[float] = 0.0625

    tokens: int = 5
    """Prompt tokens per block, also for APER's VPT."""
    prompt_range: float | None = None
    """Prompts start uniform in plus or minus this. Default: 0.2, or 0.0625 for APER's VPT; 0 as published."""

    def __post_init__(self) -> None:
        require_range(self, "pectp.", 1, math.inf, "tokens")
        require_range(self, "pectp.", 0, 1e30, "prompt_range")

    def planned(self, settings: Settings) -> dict[str, Any]:
        default = 0.0 if settings.as_published else self.usual_range
        return {"pectp.prompt_range": default if self.prompt_range is None else self.prompt_range}

    def new_prompts(self, blocks: int, width: int) -> nn.Parameter:
        assert self.prompt_range is not None
        return nn.Parameter(torch.empty(blocks, self.tokens, width).uniform_(-self.prompt_range, self.prompt_range))


def prototypes(width: int, settings: Settings) -> Prototypes | WhitenedPrototypes:
    """Prompts stretch the feature along their task's classes, and a plain cosine then sees little else."""
    return Prototypes(width) if settings.as_published else WhitenedPrototypes(width)
