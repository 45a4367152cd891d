"""The training step of any method."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from engine.backbone.patches import SomePatches
from engine.methods.base import Batch, Method
from engine.methods.schedule import Schedule
from engine.runtime.deepspeed_optimizer import DeepSpeedOptimizer
from engine.runtime.graph import Replay
from engine.runtime.optimizer import Optimizer, Rule
from engine.runtime.relay import RelayOptimizer

LANE_BATCH = 32
LANE_PARAMETERS = 200_000  # each lane repeats what does not depend on the images, such as PEARL's encoder


class Streams(NamedTuple):
    """All None where there are no CUDA graphs."""

    ahead: torch.cuda.Stream | None = None  # the next batch's trunk, at a lower priority
    main: torch.cuda.Stream | None = None  # the gradients and the update
    beside: torch.cuda.Stream | None = None  # the gradients of the batch's other half


@functools.cache
def _streams(device: torch.device) -> Streams:
    """Made once: cuBLAS keeps a workspace for every stream that it has seen."""
    return Streams(*(torch.cuda.Stream(device, priority=priority) for priority in (0, -1, -1)))


def _optimizer(method: Method, schedule: Schedule) -> Optimizer:
    runtime, parameters, generator = method.vit.runtime, method.trainable(), method.generator()
    rule = Rule(schedule.optimizer, schedule.lr, schedule.weight_decay, schedule.loss_scale)
    if not runtime.world.launched:
        return Optimizer(parameters, rule, runtime)
    if generator is None:
        return DeepSpeedOptimizer(parameters, rule, runtime)
    return RelayOptimizer(parameters, generator, method.generate, rule, runtime)


class Stepper:
    """Takes steps on one task, as three CUDA graphs: the trunk, the gradients and the update.

    The trunk depends on nothing that trains, so it has a stream of its own and starts on the next batch while the
    many small kernels of the head, the encoder and the update finish this one.
    """

    def __init__(self, method: Method, schedule: Schedule) -> None:
        runtime = method.vit.runtime
        self.method, self.runtime, self.patches = method, runtime, schedule.patches
        self.optimizer = _optimizer(method, schedule)
        self.ahead, self.main, self.beside = _streams(runtime.device) if runtime.graphed else Streams()
        if sum(parameter.numel() for parameter in method.trainable()) > LANE_PARAMETERS:
            self.beside = None
        # Each runs as usual the first time, is captured the second, and is replayed from then on.
        self.trunk = Replay(self._trunk, runtime.graphed)
        self.gradients = Replay(self._gradients, runtime.graphed)
        self.update = Replay(self._update, runtime.graphed)
        runtime.synchronize()  # the three streams do not wait for what was queued on the default one

    @torch.no_grad()
    def _trunk(self, images: Tensor, *targets: Tensor) -> Sequence[Tensor]:
        return self.method.trunk(SomePatches(images, Batch.unpack(*targets).keys, self.patches) if targets else images)

    def prepare(self, images: Tensor, targets: Tensor) -> Sequence[Tensor]:
        """A part for `step`: the packed targets, then the trunk's outputs, which last until the next call."""
        self.trunk.load(images, *[targets] * (self.patches < 1))
        return targets, *self.trunk()

    def _gradients(self, targets: Tensor, *trunk: Tensor) -> tuple[()]:
        """A large batch goes in two lanes side by side, so that one's kernels fill the gaps between the other's."""
        halved = self.beside is not None and len(targets) >= LANE_BATCH
        lanes, results = [self.beside, self.main] if halved and len(targets) % 2 == 0 else [self.main], []
        for n, lane in enumerate(lanes):
            rows, *tensors = (tensor.chunk(len(lanes))[n] for tensor in (targets, *trunk))
            _wait(lane, self.main)
            with _on(lane):
                batch = self.method.batch(rows)
                results.append(self.optimizer.differentiate(*self.method.loss(tensors, batch), batch.generated))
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

    def step(self, parts: Iterator[Sequence[Tensor]], lr: float) -> Tensor:
        """Draws one step's `parts`, which calls `prepare` as it is drawn from. The result is ready on `main`."""
        for part in range(self.optimizer.parts):
            with _on(self.ahead):
                tensors = next(parts)
            with _on(self.main):
                _wait(self.main, self.ahead)
                self.gradients.load(*tensors)
                _wait(self.ahead, self.main)
                del tensors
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
