"""What the commands that use a finished model share: its flags, loading it (and only then PyTorch), and printing."""

import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from tyro.conf import Positional, arg

from engine.settings import Hardware, require_range

if TYPE_CHECKING:
    from engine.model.learner import Learner


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    run: Annotated[Positional[Path], arg(metavar="RUN")]
    """The folder of a model or a run."""
    weights: Path | None = None
    """A local copy of the backbone's weights, instead of timm's download."""
    method: str | None = None
    """my_package.module:MyMethod, if the run's method is neither Nacre's own nor an installed entry point."""

    def hardware(self) -> Hardware:
        return Hardware(device="cpu", kernels="library")

    def load(self) -> "Learner":
        from engine.model.learner import Learner

        return Learner.load(self.run, hardware=self.hardware(), weights=self.weights, method=self.method)


@dataclass(frozen=True, kw_only=True)
class InferenceFlags(ModelFlags):
    device: str = "auto"
    """cpu, cuda or cuda:N, wherever the run was trained. Default: a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Default: fp32 on a CPU, and the method's own 16-bit format on a GPU."""
    eval_batch_size: int | None = None
    """Images per pass."""
    kernels: Literal["auto", "triton", "library"] = "auto"
    """auto takes each Triton kernel that passes its first-use check on this GPU; triton never falls back."""

    def __post_init__(self) -> None:
        require_range(self, "", 1, math.inf, "eval_batch_size")

    def hardware(self) -> Hardware:
        """Compiling would take longer than most of these commands run."""
        return Hardware(
            self.device, self.precision, compile=False, eval_batch_size=self.eval_batch_size, kernels=self.kernels
        )


def say(line: str) -> None:
    """Prints a file's name as its own bytes, and ends quietly once a reader such as `head` has had enough."""
    try:
        sys.stdout.buffer.write(f"{line}\n".encode(errors="surrogateescape"))
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        raise SystemExit(141) from None  # as if by SIGPIPE
