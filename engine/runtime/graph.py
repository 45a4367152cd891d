"""Replays a function as a CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Replay:
    """Calls `function` on the tensors last given to `load`.

    When enabled, the first call runs as usual (it is the warm-up, and a real call, so nothing has to be undone), the
    second is captured, and from then on the graph is replayed and the outputs are overwritten in place. Every call
    must be made on the same side stream.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], enabled: bool) -> None:
        self.function, self.enabled = function, enabled
        self.inputs: Sequence[Tensor] = ()
        self.outputs: Sequence[Tensor] = ()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.warm = False

    def load(self, *inputs: Tensor) -> None:
        if self.enabled and self.inputs:
            for held, tensor in zip(self.inputs, inputs, strict=True):
                held.copy_(tensor)
        else:
            self.inputs = [tensor.clone() for tensor in inputs] if self.enabled else inputs

    def __call__(self) -> Sequence[Tensor]:
        if not (self.enabled and self.warm):
            self.warm = True
            return self.function(*self.inputs)
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            # Other threads may be uploading the next task or writing a checkpoint meanwhile.
            with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
                self.outputs = self.function(*self.inputs)
        self.graph.replay()
        return self.outputs
