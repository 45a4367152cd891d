"""The machine that the benchmarks run on."""

import os
import platform
import re
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any, Literal

import torch

from bench import ROOT
from engine.runtime.gpus import is_ampere_or_newer
from engine.store.results import versions
from nacre_kernels.dispatch import source_digest
from nacre_kernels.language import INTERPRETED
from nacre_kernels.linear import dense

GPU = torch.cuda.is_available() and not INTERPRETED
REHEARSAL = INTERPRETED  # the GPU's rows, shrunk until Triton's interpreter can run them
DEVICE = torch.device("cuda" if GPU else "cpu")
# Never "auto", which would hide a broken kernel behind the library's ops.
KERNELS: Literal["triton", "library"] = "triton" if INTERPRETED or (GPU and is_ampere_or_newer(DEVICE)) else "library"
STOCK_DTYPE = torch.bfloat16 if GPU and is_ampere_or_newer(DEVICE) else torch.float16


def synchronize() -> None:
    if GPU:
        torch.cuda.synchronize()


def is_tuned(contender: str) -> bool:
    """Whether this baseline is in 16 bits, compiled and graphed."""
    return contender in ("stock", "shared") and (GPU or REHEARSAL)


def dtype_of(contender: str, ours: torch.dtype) -> torch.dtype:
    if contender == "nacre" and (GPU or REHEARSAL):
        return ours if GPU else torch.float16
    return STOCK_DTYPE if is_tuned(contender) else torch.float32


def product_peak() -> float:
    """FLOP/s of the fastest library matrix product on ViT-B's MLP shapes, sustained, with random operands."""
    rows, dtype = (19392, STOCK_DTYPE) if GPU else (1576, torch.float32)
    x, up, down = (torch.randn(shape, device=DEVICE).to(dtype) for shape in [(rows, 768), (3072, 768), (768, 3072)])
    calls, seconds = 200 if GPU else 2, []
    for _ in range(5):
        synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            dense(dense(x, up), down)
        synchronize()
        seconds.append((time.perf_counter() - began) / calls)
    return 4 * rows * 768 * 3072 / statistics.median(seconds)


def describe_run() -> dict[str, Any]:
    """What each saved row is stamped with. NACRE_COMMIT names the commit where the checkout has no history."""
    installed = {name: version for name, version in versions().items() if name in ("torch", "triton", "timm")}
    commit = os.environ.get("NACRE_COMMIT") or _git("rev-parse", "--short", "HEAD") or None
    if commit and _git("status", "--porcelain", "--", "*.py"):
        commit += " with changes"
    return {
        "commit": commit,
        "kernels": source_digest(),
        "versions": {"Python": platform.python_version(), **installed},
    }


def _git(*arguments: str) -> str:
    if not (ROOT / ".git").exists():
        return ""
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout.strip()


def describe_machine() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = f"{model[1] if model else os.uname().machine}, {len(os.sched_getaffinity(0))} cores"
    return {
        "name": torch.cuda.get_device_name() if GPU else "Rehearsal" if REHEARSAL else processor,
        "processor": processor,
        "gpu": GPU,
        "product_peak": product_peak(),
    }
