"""One task's optimiser: fp32, over one flat vector, with a loss scale that never leaves the device."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from engine.runtime.device import Runtime

INITIAL_SCALE = 65536.0
GROWTH_INTERVAL = 2000


class Rule(NamedTuple):
    kind: Literal["sgd", "adam"]
    lr: float
    weight_decay: float
    loss_scale: float = INITIAL_SCALE


def in_flat_order(parameters: Sequence[nn.Parameter]) -> list[nn.Parameter]:
    return sorted(parameters, key=lambda p: p.numel() % 4 != 0)  # keeps the large ones 16-byte aligned


class Optimizer:
    """Each part of a batch goes through `differentiate`, `take` and `collect`; then `apply` takes the step.

    All but `collect` never synchronise, and keep their state in tensors that stay in place, so they can be graphed.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        rule: Rule,
        runtime: Runtime,
        follows: "Optimizer | None" = None,
    ) -> None:
        """One that `follows` another gets whole gradients, and steps at that one's rate and loss scale."""
        self.runtime, self.parts = runtime, 1 if follows else runtime.hardware.accumulate
        self.parameters = in_flat_order(parameters)
        self.flat = nn.Parameter(nn.utils.parameters_to_vector(self.parameters).detach())
        self.scaled = runtime.dtype == torch.float16
        self.scale = self.flat.new_tensor(rule.loss_scale if self.scaled else 1.0)
        self.clean_steps, self.skip = self.flat.new_zeros(()), self.flat.new_zeros(())
        self.lr = self.flat.new_tensor(rule.lr)
        if follows:
            self.scale, self.skip, self.lr = follows.scale, follows.skip, follows.lr
        self.part_grad, self.part_report = torch.zeros_like(self.flat), self.flat.new_zeros(3)
        pieces = self.part_grad.split([parameter.numel() for parameter in self.parameters])
        self.pieces = [piece.view_as(parameter) for piece, parameter in zip(pieces, self.parameters, strict=True)]
        self.report = self.part_report if self.parts == 1 else torch.zeros_like(self.part_report)
        self.inner = self._build(rule)
        nn.utils.vector_to_parameters(self.flat.detach(), self.parameters)

    def _build(self, rule: Rule) -> torch.optim.Optimizer:
        inner = self._torch_optimizer(rule)
        self.flat.grad = self.part_grad if self.parts == 1 else torch.zeros_like(self.flat)
        if self.scaled:
            inner.grad_scale = self.scale  # type: ignore[attr-defined]  # a fused optimiser unscales as it steps
        self._start_moments(inner)
        return inner

    def _torch_optimizer(self, rule: Rule) -> torch.optim.Optimizer:
        inner: torch.optim.Optimizer
        if rule.kind == "sgd":
            inner = torch.optim.SGD([self.flat], self.lr, 0.9, weight_decay=rule.weight_decay, fused=True)
        else:
            inner = torch.optim.Adam(
                [self.flat], self.lr, weight_decay=rule.weight_decay, fused=True, capturable=self.runtime.gpu
            )
        if self.scaled:
            inner.found_inf = self.skip  # type: ignore[union-attr]  # a fused optimiser then leaves everything as it is
        return inner

    @staticmethod
    def _start_moments(inner: torch.optim.Optimizer) -> None:
        """Creates the state up front: PyTorch leaves the momentum uninitialised if the first step is skipped."""
        (vector,) = inner.param_groups[0]["params"]
        names = ["momentum_buffer"] if isinstance(inner, torch.optim.SGD) else ["exp_avg", "exp_avg_sq"]
        inner.state[vector] = {name: torch.zeros_like(vector) for name in names}
        if isinstance(inner, torch.optim.Adam):
            inner.state[vector]["step"] = vector.new_zeros(())

    def differentiate(self, loss: Tensor, signal: Tensor, generated: Tensor) -> list[Tensor]:
        """`generated` is the batch's, where an optimiser may stop the backward pass."""
        return [loss.detach(), signal.detach(), *gradients(loss, self.parameters, self.scale)]

    def take(self, results: Sequence[list[Tensor]]) -> None:
        """Makes the sum of these results of `differentiate` the current part's."""
        totals = [self.part_report[0], self.part_report[1], *self.pieces]
        torch._foreach_copy_(totals, results[0])
        for result in results[1:]:
            torch._foreach_add_(totals, result)
        torch.div(self.part_grad.norm(), self.scale, out=self.part_report[2])

    def collect(self, part: int) -> None:
        if self.parts > 1:
            add_part(self.flat.grad, self.part_grad, part)
            add_part(self.report, self.part_report, part)

    def apply(self) -> Tensor:
        """Returns the whole batch's loss, its feedback signal, and the sum of its parts' gradient norms."""
        self._note_overflow()
        self.inner.step()
        self._rescale()
        return self.report

    def _note_overflow(self) -> None:
        if self.scaled:
            self.skip.copy_(~self.report[2].isfinite())

    def _rescale(self) -> None:
        if self.scaled:
            self.clean_steps.add_(1).mul_(1 - self.skip)
            grow = self.clean_steps == GROWTH_INTERVAL
            self.scale.mul_(1 + grow - self.skip / 2)
            self.clean_steps.remainder_(GROWTH_INTERVAL)

    def _moments(self) -> dict[str, Tensor]:
        """Under ZeRO 1 and 2, this rank's slice of each."""
        return self.inner.state[self.inner.param_groups[0]["params"][0]]

    def _held(self) -> dict[str, Tensor]:
        return self._moments() | ({"scale": self.scale, "clean_steps": self.clean_steps} if self.scaled else {})

    def state(self) -> dict[str, Tensor]:
        """What a resumed task needs besides the parameters; the same whatever the number of ranks."""
        return self._held()

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self._held().items():
            if name in state:  # a task that was begun on a CPU has no loss scale
                tensor.copy_(state[name])

    def close(self) -> None:
        """Gives each parameter its own storage again."""
        for parameter in self.parameters:
            parameter.data = parameter.data.clone()


def gradients(output: Tensor, inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    with torch.autograd.set_multithreading_enabled(False):  # cuBLAS takes a workspace for each thread and stream
        return [each.contiguous() for each in torch.autograd.grad(output, inputs, grad)]


def add_part(total: Tensor | None, value: Tensor, part: int) -> None:
    assert total is not None
    (total.add_ if part else total.copy_)(value)
