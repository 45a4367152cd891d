"""Resolves `Hardware` into the path that a run takes."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from engine.errors import NacreError
from engine.runtime.gpus import find_device, is_ampere_or_newer
from engine.runtime.kernels import Choice, choose_kernels
from engine.runtime.world import World
from engine.settings import Hardware
from nacre_kernels.dispatch import Kernels
from nacre_kernels.language import INTERPRETED

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    hardware: Hardware
    device: torch.device
    precision: str
    choice: Choice
    compiled: bool
    graphed: bool
    world: World = field(default_factory=World)

    @staticmethod
    def choose(hardware: Hardware, gpu_precision: str, world: World | None = None) -> "Runtime":
        world = world or World()
        device = find_device(hardware.device, world)
        gpu = device.type == "cuda"
        if gpu and not all(world.collect(is_ampere_or_newer(device))):
            if hardware.precision == "bf16":
                raise NacreError("--precision bf16 needs an Ampere or newer GPU; use fp16 or fp32")
            gpu_precision = "fp32" if gpu_precision == "bf16" else gpu_precision  # such a method loses accuracy in fp16
        precision = (gpu_precision if gpu else "fp32") if hardware.precision == "auto" else hardware.precision
        if INTERPRETED and (gpu or precision == "bf16"):
            raise NacreError("TRITON_INTERPRET=1 only works with --device cpu in fp32 or fp16; unset it")
        choice = choose_kernels(hardware.kernels, device, DTYPES[precision], world)
        compiled = gpu and hardware.compile and choice.triton_works  # torch.compile writes Triton, too
        return Runtime(hardware, device, precision, choice, compiled, gpu and hardware.graphs, world)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def kernels(self) -> Kernels:
        return self.choice.kernels

    def selected(self) -> AbstractContextManager[object]:
        """The context for any thread's work on the device: CUDA's current device is per thread, and starts as GPU 0."""
        return torch.cuda.device(self.device) if self.gpu else nullcontext()

    @contextmanager
    def copying(self) -> Iterator[None]:
        """The context for the threads that upload images and download checkpoints, beside the steps."""
        with self.selected(), torch.cuda.stream(self._copy_stream) if self.gpu else nullcontext():
            yield

    @functools.cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    @property
    def eval_batch_size(self) -> int:
        return self.hardware.eval_batch_size or (256 if self.gpu else 32)

    def compile[Function: Callable[..., object]](self, function: Function) -> Function:
        """Shapes are static unless marked with `growing`. With `fullgraph`, failing to compile is an error."""
        if not self.compiled:
            return function
        # One block function serves every position and phase: frozen, paired, prefixed, last, and so on.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 256)
        warnings.filterwarnings("ignore", module=r"torch\._inductor\.")  # advice for us, such as TF32, not for the user
        return cast(Function, torch.compile(function, fullgraph=True, dynamic=False))

    def growing(self, tensor: Tensor) -> Tensor:
        """Marks a tensor whose row count changes between tasks, so that it causes no recompilation."""
        if self.compiled:
            tensor = tensor.view_as(tensor)  # a parameter itself is always compiled as static
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return tensor

    def upload(self, tensor: Tensor) -> Tensor:
        """Copies a host tensor to the device without waiting for the work queued there."""
        if not self.gpu or tensor.is_cuda:
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def synchronize(self) -> None:
        if self.gpu:
            torch.cuda.synchronize(self.device)

    def __str__(self) -> str:
        parts = [
            torch.cuda.get_device_name(self.device) if self.gpu else "CPU",
            self.precision + " with loss scaling" * (self.precision == "fp16"),
            str(self.choice),
            "torch.compile" if self.compiled else "not compiled",
            "CUDA graphs" if self.graphed else "no CUDA graphs",
        ]
        return ", ".join(parts + [f"DeepSpeed on {self.world.size} rank(s)"] * self.world.launched)
