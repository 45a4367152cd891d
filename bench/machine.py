"""The machine that the benchmarks run on."""

import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from engine.results import versions
from nacre_kernels.linear import dense

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
STOCK_DTYPE = torch.bfloat16

Result = TypeVar("Result")


def synchronize() -> None:
    if GPU:
        torch.cuda.synchronize()


def dtype_of(contender: str, ours: torch.dtype) -> torch.dtype:
    return {"nacre": ours if GPU else torch.float32, "stock": STOCK_DTYPE, "eager": torch.float32}[contender]


def graphed(call: Callable[[], Result], warm_up: int = 2) -> Callable[[], None]:
    """`call` as a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(warm_up):
            call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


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


def describe_machine() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = f"{model[1] if model else os.uname().machine}, {len(os.sched_getaffinity(0))} cores"
    return {
        "name": torch.cuda.get_device_name() if GPU else processor,
        "processor": processor,
        "gpu": GPU,
        "versions": versions(),
        "product_peak": product_peak(),
    }
