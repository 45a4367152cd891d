"""Resolves `Hardware` into the path that a run takes."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar, cast

import torch
from torch import Tensor

from engine.errors import NacreError
from engine.runtime.world import World
from engine.settings import Hardware
from nacre_kernels.dispatch import INTERPRETED

Function = TypeVar("Function", bound=Callable[..., object])

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    hardware: Hardware
    device: torch.device
    precision: str
    compiled: bool
    graphed: bool
    world: World = field(default_factory=World)

    @staticmethod
    def choose(hardware: Hardware, gpu_precision: str, world: World | None = None) -> "Runtime":
        world = world or World()
        device = _find_device(hardware.device, world)
        gpu = device.type == "cuda"
        precision = (gpu_precision if gpu else "fp32") if hardware.precision == "auto" else hardware.precision
        if INTERPRETED and (gpu or precision == "bf16"):
            raise NacreError("TRITON_INTERPRET=1 only works with --device cpu in fp32 or fp16; unset it")
        return Runtime(hardware, device, precision, gpu and hardware.compile, gpu and hardware.graphs, world)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def kernels(self) -> bool:
        return self.gpu or INTERPRETED

    @functools.cached_property
    def copy_stream(self) -> torch.cuda.Stream:
        """For the threads that upload images and download checkpoints."""
        return torch.cuda.Stream(self.device)

    @property
    def eval_batch_size(self) -> int:
        return self.hardware.eval_batch_size or (256 if self.gpu else 32)

    def compile(self, function: Function) -> Function:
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
        kernels = "Triton kernels" + " (interpreted)" * INTERPRETED if self.kernels else "PyTorch reference ops"
        parts = [
            torch.cuda.get_device_name(self.device) if self.gpu else "CPU",
            self.precision + " with loss scaling" * (self.precision == "fp16"),
            kernels,
            "torch.compile" if self.compiled else "not compiled",
            "CUDA graphs" if self.graphed else "no CUDA graphs",
        ]
        return ", ".join(parts + [f"DeepSpeed on {self.world.size} rank(s)"] * self.world.launched)


def _find_device(name: str, world: World) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, colon, number = name.partition(":")
    if kind != "cuda" or (colon and not number.isdecimal()):
        raise NacreError(f"unknown --device {name!r}; use cpu, cuda or cuda:N")
    if number and world.local_size > 1:
        raise NacreError(f"--device {name} would put every rank on one GPU; use --device cuda")
    index = int(number) if number else world.local_rank
    if index >= torch.cuda.device_count():
        raise NacreError(f"--device cuda:{index} is not there: PyTorch sees {torch.cuda.device_count()} GPU(s)")
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise NacreError(
            f"the kernels need an Ampere or newer GPU, not {torch.cuda.get_device_name(index)}; use --device cpu"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
