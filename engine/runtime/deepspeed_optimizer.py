"""The optimiser under a launcher: DeepSpeed accumulates, reduces and steps, in fp32 and outside the CUDA graphs."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from engine.errors import NacreError
from engine.runtime.device import Runtime
from engine.runtime.optimizer import Optimizer, Rule, add_part


class DeepSpeedOptimizer(Optimizer):
    """DeepSpeed sees one parameter, the flat vector, so nothing frozen is ever broadcast or reduced."""

    def __init__(self, parameters: Sequence[nn.Parameter], rule: Rule, runtime: Runtime) -> None:
        assert runtime.world.deepspeed
        self.initialize, self.config = runtime.world.deepspeed
        super().__init__(parameters, rule, runtime)

    def _build(self, rule: Rule) -> torch.optim.Optimizer:
        inner = self._torch_optimizer(rule)
        bucket = 2 * len(self.flat)  # the default is 2 GB
        zero = {"reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
        config = self.config | {
            "train_micro_batch_size_per_gpu": 1,  # only DeepSpeed's own statistics use it
            "gradient_accumulation_steps": self.parts,
            "gradient_clipping": 0.0,  # its default is 1
            "zero_allow_untested_optimizer": True,
            "zero_optimization": zero | self.config.get("zero_optimization", {}),
        }
        try:
            self.engine = self.initialize(model=nn.ParameterList([self.flat]), optimizer=inner, config=config)[0]
        except ValueError as error:
            raise NacreError(f"DeepSpeed refuses --deepspeed-config: {' '.join(str(error).split())}") from error
        self._start_moments(inner)
        return inner

    def collect(self, part: int) -> None:
        if self.parts > 1:
            add_part(self.report, self.part_report, part)
        grad = self.part_grad.nan_to_num(0, 0, 0) if self.scaled else self.part_grad  # the step is skipped anyway
        # The graph has computed the gradient; this product hands it over. DeepSpeed averages where we need the sum.
        self.engine.backward(self.flat.dot(grad) * (self.parts * self.runtime.world.size / self.scale))
        if part == self.parts - 1:
            self._reduce_report()
            self._note_overflow()
        self.engine.step()

    def _reduce_report(self) -> None:
        dist.all_reduce(self.report)

    def apply(self) -> Tensor:
        self._rescale()
        return self.report

    def state(self) -> dict[str, Tensor]:
        state = super().state()
        if self.engine.zero_optimization():
            state |= {k: self.runtime.world.gather(v)[: len(self.flat)] for k, v in self._moments().items() if v.ndim}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        if self.engine.zero_optimization():
            world = self.runtime.world
            for name, mine in self._moments().items():
                if mine.ndim:
                    whole = F.pad(state[name], (0, len(mine) * world.size - len(self.flat)))
                    state = state | {name: whole.view(world.size, -1)[world.rank]}
        super().restore(state)

    def close(self) -> None:
        super().close()
        self.engine.destroy()
