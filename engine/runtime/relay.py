"""The optimiser under a launcher, for a method with a generator such as PEARL's encoder.

The generator's gradient is a linear function of its output's, which is hundreds of times smaller. So the ranks sum the
output's gradient, and each takes the same step on its own copy of the generator. DeepSpeed has the other parameters.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engine.runtime.deepspeed_optimizer import DeepSpeedOptimizer
from engine.runtime.device import Runtime
from engine.runtime.graph import Replay
from engine.runtime.optimizer import Optimizer, Rule, add_part, gradients, in_flat_order


class RelayOptimizer(DeepSpeedOptimizer):
    def __init__(
        self, parameters: Sequence[nn.Parameter], generator: nn.Module, generate: Callable[[], Tensor], rule: Rule,
        runtime: Runtime,
    ) -> None:  # fmt: skip
        self.everything, relayed = in_flat_order(parameters), set(generator.parameters())
        super().__init__([p for p in self.everything if p not in relayed], rule, runtime)
        self.local = Optimizer([p for p in self.everything if p in relayed], rule, runtime, follows=self)
        self.generate, self.backward = generate, Replay(self._backward, runtime.graphed)
        self.part_relayed = torch.zeros_like(self.generate())
        self.relayed = torch.zeros_like(self.part_relayed)
        self.pieces.append(self.part_relayed)

    def differentiate(self, loss: Tensor, signal: Tensor, generated: Tensor) -> list[Tensor]:
        return [loss.detach(), signal.detach(), *gradients(loss, [*self.parameters, generated], self.scale)]

    def collect(self, part: int) -> None:
        add_part(self.relayed, self.part_relayed, part)
        super().collect(part)

    def _backward(self) -> tuple[Tensor]:
        torch._foreach_copy_(self.local.pieces, gradients(self.generate(), self.local.parameters, self.relayed))
        return (self.local.part_grad.norm() / self.scale,)

    def _reduce_report(self) -> None:
        dist.all_reduce(self.relayed)
        (norm,) = self.backward()
        # Each rank's norm is summed, so that all of them skip the step if the generator overflows on any.
        sums = torch.cat([self.report, norm[None] / self.runtime.world.size])
        dist.all_reduce(sums)
        sums[2].hypot_(sums[3])
        self.report.copy_(sums[:3])

    def apply(self) -> Tensor:
        self.local.inner.step()
        return super().apply()

    def state(self) -> dict[str, Tensor]:
        """Laid out as one optimiser over all the parameters would hold it."""
        state, local = super().state(), self.local.state()
        for name in (name for name, tensor in local.items() if tensor.ndim):
            pieces = _split(state[name], self.parameters) | _split(local[name], self.local.parameters)
            state = state | {name: torch.cat([pieces[p] for p in self.everything])}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        vectors = {name: _split(state[name], self.everything) for name, held in self._moments().items() if held.ndim}
        for restore, own in ((super().restore, self.parameters), (self.local.restore, self.local.parameters)):
            restore(state | {name: torch.cat([pieces[p] for p in own]) for name, pieces in vectors.items()})

    def close(self) -> None:
        self.local.close()
        super().close()
        del self.backward  # it refers back to self, and holds a graph's memory


def _split(flat: Tensor, parameters: list[nn.Parameter]) -> dict[Tensor, Tensor]:
    return dict(zip(parameters, flat.split([p.numel() for p in parameters]), strict=True))
