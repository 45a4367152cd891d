"""How far apart two results are, and how long a call takes on a GPU."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

# A few roundings of each format.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def error(actual: Tensor, expected: Tensor) -> float:
    """Relative RMS error."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def graphed(call: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """`call` as a CUDA graph, so that Python's time does not count. On a CPU, `call` itself."""
    if device.type != "cuda":
        return call
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            call()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        call()
    return graph.replay


def seconds(call: Callable[[], object], device: torch.device) -> float:
    """The best of a few short rounds: enough to choose between two ways of doing one thing."""
    replay, rounds = graphed(call, device), []
    rounds_wanted, calls = (8, 10) if device.type == "cuda" else (2, 1)
    for _ in range(rounds_wanted):
        began = time.perf_counter()
        for _ in range(calls):
            replay()
        torch.get_device_module(device).synchronize(device)
        rounds.append((time.perf_counter() - began) / calls)
    return min(rounds)
