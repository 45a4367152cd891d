"""Chooses, op by op, between a Triton kernel and the library's ops. No kernel runs before it has passed a check."""

import contextlib
import json
import sys
from dataclasses import dataclass
from typing import NamedTuple

import torch

from data_shards.files import cache_folder, write_whole
from engine.errors import NacreError
from engine.runtime.world import World
from nacre_kernels import probes
from nacre_kernels.dispatch import HOPPER, Kernels, architecture, source_digest
from nacre_kernels.language import INSTALLED, INTERPRETED, triton

OPS = Kernels._fields
MARGIN = 1.05  # a kernel that takes this many times the library's time is slower, and not by chance


class Verdict(NamedTuple):
    fault: str | None = None
    slowness: float | None = None  # the kernel's time over the library's, where the check timed them


@dataclass(frozen=True)
class Choice:
    replaced: dict[str, str]  # the ops that run on the library, and why
    triton_works: bool = True

    @property
    def kernels(self) -> Kernels:
        return Kernels(*(op not in self.replaced for op in OPS))

    def record(self) -> dict[str, str]:
        return {op: f"library: {self.replaced[op]}" if op in self.replaced else "triton" for op in OPS}

    def __str__(self) -> str:
        if len(self.replaced) == len(OPS):
            return "PyTorch reference ops"
        but = f" except {' and '.join(self.replaced)}" if self.replaced else ""
        return "Triton kernels" + " (interpreted)" * INTERPRETED + but


def choose_kernels(wanted: str, device: torch.device, dtype: torch.dtype, world: World) -> Choice:
    """`wanted` is the value of `--kernels`. An op that any rank cannot use is replaced on all."""
    if device.type == "cpu" and not INTERPRETED:
        if wanted == "triton":
            raise NacreError("--kernels triton needs a GPU, or TRITON_INTERPRET=1 on a CPU")
        return Choice(dict.fromkeys(OPS, "on a CPU"), triton_works=False)
    obstacle = next(filter(None, world.collect(_obstacle(device))), None)
    if wanted == "library":
        return Choice(dict.fromkeys(OPS, "--kernels library"), triton_works=not obstacle)
    if obstacle or architecture() < 80:
        mine = dict.fromkeys(OPS, obstacle or "Triton has no tensor-core code for GPUs before Ampere")
    else:
        mine = {op: reason for op in OPS if (reason := _objection(_verdict(op, device, dtype), wanted))}
    replaced = {op: reason for reasons in world.collect(mine) for op, reason in reasons.items()}
    for reason in dict.fromkeys(replaced.values()):
        ops = ", ".join(op for op in replaced if replaced[op] == reason)
        if wanted == "triton":
            raise NacreError(
                f"--kernels triton cannot run {ops} ({reason}); --kernels auto would use the library's ops"
            )
        if world.rank == 0:
            print(f"note: the library's ops replace the kernels of {ops} ({reason})", file=sys.stderr)
    return Choice(replaced, triton_works=not obstacle)


def _objection(verdict: Verdict, wanted: str) -> str | None:
    slower = wanted == "auto" and verdict.slowness and verdict.slowness > MARGIN
    return verdict.fault or (f"{verdict.slowness:.2f} times the library's time here" if slower else None)


def _obstacle(device: torch.device) -> str | None:
    """Why Triton can launch nothing at all. It is never cached: a C compiler, say, may come and go."""
    if not INSTALLED:
        return "triton is not installed"
    try:
        probes.launch_anything(device)
    except Exception as error:  # the compiler's, the driver's or the system's
        return f"Triton does not work here: {_summary(error)}"
    return None


def _verdict(op: str, device: torch.device, dtype: torch.dtype) -> Verdict:
    gpu = "interpreter" if INTERPRETED else torch.cuda.get_device_name(device)
    subject = {"op": op, "gpu": gpu, "triton": triton.__version__, "source": source_digest(), "dtype": str(dtype)}
    path = cache_folder("kernels", json.dumps(subject).encode()) / "verdict.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return Verdict(**json.loads(path.read_bytes())["verdict"])
    try:
        fault = probes.fault(op, device, dtype)
        untimed = not fault and op in probes.TILED and architecture() != HOPPER
        verdict = Verdict(fault, probes.slowness(op, device, dtype) if untimed else None)
    except (OSError, torch.OutOfMemoryError) as error:  # which say nothing about the kernel
        return Verdict(f"could not be checked: {_summary(error)}")
    except Exception as error:  # each stage of the compiler has its own
        verdict = Verdict(f"does not compile or run here: {_summary(error)}")
    with contextlib.suppress(OSError):  # with no cache to write to, the next run checks again
        write_whole(path, json.dumps(subject | {"verdict": verdict._asdict()}).encode())
    try:
        torch.ones((), device=device).item()
    except RuntimeError as error:  # after a stray access, CUDA refuses all further work from this process
        raise NacreError(f"checking the {op} kernel crashed CUDA; run the same command again to replace it") from error
    return verdict


def _summary(error: BaseException) -> str:
    """Triton wraps the cause in one error for each function that it was compiling, which quotes the source."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(getattr(error, 'error_message', None) or error).split())[:200]}"
