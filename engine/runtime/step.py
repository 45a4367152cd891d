"""The training step of any method."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from engine.methods.base import Batch, Method
from engine.methods.schedule import Schedule
from engine.runtime.graph import Replay

LANE_BATCH = 32
LANE_PARAMETERS = 200_000  # each lane repeats what does not depend on the images, such as PEARL's encoder


@functools.cache
def _streams(device: torch.device) -> Sequence[torch.cuda.Stream | None]:
    """Made once: cuBLAS keeps a workspace for every stream that it has seen."""
    return [torch.cuda.Stream(device, priority=priority) for priority in (0, -1, -1)]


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
        self.ahead, self.main, self.beside = _streams(self.runtime.device) if self.runtime.graphed else [None] * 3
        self.runtime.synchronize()

    def _gradients(self, targets: Tensor, *trunk: Tensor) -> tuple[()]:
        """A large batch goes in two lanes side by side, so that one's kernels fill the gaps between the other's."""
        halved = self.beside is not None and len(targets) >= LANE_BATCH and len(self.optimizer.flat) <= LANE_PARAMETERS
        lanes, results = [self.beside, self.main] if halved and len(targets) % 2 == 0 else [self.main], []
        for n, lane in enumerate(lanes):
            rows, *tensors = (tensor.chunk(len(lanes))[n] for tensor in (targets, *trunk))
            _wait(lane, self.main)
            with _on(lane):
                results.append(self.optimizer.differentiate(*self.method.loss(tensors, Batch.unpack(rows))))
        _wait(self.main, lanes[0])
        self.optimizer.take(results)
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
    if stream is not None and other is not None and stream != other:
        stream.wait_stream(other)
