"""The training step of any method."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from engine.methods.base import Batch, Method
from engine.methods.schedule import Schedule
from engine.runtime.graph import Replay


@functools.cache
def _streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """Made once: cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device, priority=-1)


class Stepper:
    """Takes steps on one task, as three CUDA graphs: the trunk, the gradients and the update.

    The trunk depends on nothing that trains, so it has a stream of its own and starts on the next batch while the
    many small kernels of the head, the encoder and the update finish this one.
    """

    def __init__(self, method: Method, schedule: Schedule) -> None:
        self.method, self.runtime = method, method.vit.runtime
        self.optimizer = self.runtime.world.optimizer_type()(method.trainable(), schedule, self.runtime)
        self.trunk = Replay(torch.no_grad()(method.trunk), self.runtime.graphed)
        self.gradients = Replay(self._gradients, self.runtime.graphed)
        self.update = Replay(self._update, self.runtime.graphed)
        self.ahead: torch.cuda.Stream | None
        self.main: torch.cuda.Stream | None
        self.ahead, self.main = _streams(self.runtime.device) if self.runtime.graphed else (None, None)
        self.runtime.synchronize()

    def _gradients(self, targets: Tensor, *trunk: Tensor) -> tuple[()]:
        self.optimizer.differentiate(*self.method.loss(trunk, Batch.unpack(targets)))
        return ()

    @torch.no_grad()
    def _update(self) -> tuple[Tensor]:
        loss, signal, norm = self.optimizer.apply()
        self.method.feed_back(signal)
        return (torch.stack([loss, norm, self.optimizer.scale, *self.method.gauges(signal).values()]),)

    @property
    def columns(self) -> list[str]:
        """The names of the values that `step` returns."""
        norm = "gradient_norm" if self.optimizer.parts * self.runtime.world.size == 1 else "gradient_norm_bound"
        return ["loss", norm, "loss_scale", *self.method.gauges(self.optimizer.skip)]

    def step(self, parts: Iterator[tuple[Tensor, Tensor]], lr: float) -> Tensor:
        """Draws one step's (images, packed targets) from `parts`. The result is ready on the stream `main`."""
        for part in range(self.optimizer.parts):
            with _on(self.ahead):
                images, targets = next(parts)
                self.trunk.load(images)
                trunk = self.trunk()
            with _on(self.main):
                _wait(self.main, self.ahead)
                self.gradients.load(targets, *trunk)
                _wait(self.ahead, self.main)
                del images, targets, trunk
                self.gradients()
                self.optimizer.lr.fill_(lr)
                self.optimizer.collect(part)
        with _on(self.main):
            return self.update()[0].clone()

    def reading(self) -> AbstractContextManager[object]:
        """The context in which results and parameters may be read."""
        return _on(self.main)

    def close(self) -> None:
        self.runtime.synchronize()
        self.optimizer.close()
        del self.trunk, self.gradients, self.update  # they refer back to self, and hold the graphs' memory


def _on(stream: torch.cuda.Stream | None) -> AbstractContextManager[object]:
    return nullcontext() if stream is None else torch.cuda.stream(stream)


def _wait(stream: torch.cuda.Stream | None, other: torch.cuda.Stream | None) -> None:
    if stream is not None and other is not None:
        stream.wait_stream(other)
