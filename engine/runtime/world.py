"""The processes of a run. This class is the lone process; `ranks.LaunchedWorld` is the same under a launcher."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from engine.errors import NacreError
from engine.runtime.deepspeed_config import DeepSpeed


class World:
    launched = False
    rank, size = 0, 1
    local_rank, local_size = 0, 1
    deepspeed: DeepSpeed | None = None  # under a launcher, once `configure` has been called

    def configure(self, deepspeed_config: Path | None, batch_size: int | None, accumulate: int) -> None:
        """Readies the distributed engine for a run with these flags."""
        if deepspeed_config:
            raise NacreError("--deepspeed-config needs a launcher: deepspeed --module engine.train, or torchrun")

    def collect[Value](self, value: Value) -> list[Value]:
        """Every rank's small host value, in rank order. All ranks wait for each other here."""
        return [value]

    def gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows, equal in number, joined in rank order."""
        return rows

    def node_memory(self, size: int) -> Tensor:
        """`size` bytes that all the ranks on this node see."""
        return torch.empty(size, dtype=torch.uint8)

    def guard(self) -> AbstractContextManager[None]:
        """The context for all the work: when one rank fails in it, they all end."""
        return nullcontext()

    def share(self, batch: np.ndarray, size: int, part: int = 0, parts: int = 1) -> np.ndarray:
        """The given part of this rank's slice of a global batch, where a full part has `size` entries."""
        start = (self.rank * parts + part) * size
        return batch[start : start + size]
