"""Times each row's contenders through pytest-benchmark, and ends the session with the table of ratios."""

import gc
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch

from bench import report
from bench.machine import DEVICE, GPU, KERNELS, REHEARSAL, describe_machine, describe_run, synchronize

Measure = Callable[..., None]

ROWS: dict[str, dict[str, Any]] = {}
ROUND_SECONDS = 0.04  # calls are queued back to back for about this long, as in training, between synchronisations


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if item.get_closest_marker("gpu") and not (GPU or REHEARSAL):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif item.get_closest_marker("kernels") and KERNELS != "triton":
            item.add_marker(pytest.mark.skip(reason="needs an Ampere or newer GPU"))
        if REHEARSAL and not item.get_closest_marker("headline"):
            item.add_marker(pytest.mark.skip(reason="too large for Triton's interpreter"))
        if item.get_closest_marker("cpu") and GPU:
            item.add_marker(pytest.mark.skip(reason="sized for a machine without a GPU"))


@pytest.fixture(params=["nacre", "stock", "eager"])
def contender(request: pytest.FixtureRequest) -> str:
    if request.param == "stock" and not (GPU or REHEARSAL):
        pytest.skip("stock is compiled and graphed on a GPU; on a CPU the baseline is plain eager")
    return request.param


def _reserved() -> int:
    gc.collect()
    if not GPU:
        return 0
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_reserved()


@pytest.fixture
def measure(benchmark: Any) -> Iterator[Measure]:
    """`measure(row, contender, call)` times `call`, which the test has already checked and warmed up."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    if GPU:
        torch._C._cuda_clearCublasWorkspaces()  # so that each contender pays for its own
    before = _reserved()

    def run(
        row: str, contender: str, call: Callable[[], object], *, flops: float = 0, images: int = 0,
        memory: bool = False, once: bool = False, part: Callable[[], float] | None = None,
    ) -> None:  # fmt: skip
        """`flops` is the arithmetic that the row cannot avoid. With `once`, the call is timed a single time.

        `part`, if given, returns the seconds of the part of the call that the row is about.
        """

        def repeat(count: int) -> None:
            for _ in range(count):
                call()
            synchronize()

        count, rounds = 1, 3
        if not once and GPU:
            _reserved()
            began = time.perf_counter()
            repeat(2)
            seconds = (time.perf_counter() - began) / 2
            count, rounds = math.ceil(ROUND_SECONDS / seconds), 7 if seconds < 0.1 else 3
        benchmark.group = row
        benchmark.extra_info["calls_per_round"] = count
        benchmark.pedantic(repeat, (count,), rounds=1 if once else rounds)
        if benchmark.stats:
            entry = ROWS.setdefault(row, {"flops": flops, "images": images})
            entry[contender] = {"seconds": part() if part else benchmark.stats.stats.median / count}
            if memory and GPU:
                entry[contender]["memory"] = torch.cuda.max_memory_reserved(DEVICE) - before

    with torch.compiler.set_stance(force_backend="eager" if REHEARSAL else None):  # traced whole, but not built
        yield run


def pytest_terminal_summary(terminalreporter: Any) -> None:
    if not ROWS:
        return
    machine, run = describe_machine(), describe_run()
    rows = {name: row | {"run": run} for name, row in ROWS.items()}
    path = report.save(machine, rows)
    terminalreporter.section("ratios")
    terminalreporter.line(report.table(machine, rows))
    skipped: dict[str, set[str]] = {}
    for outcome in terminalreporter.stats.get("skipped", []):
        skipped.setdefault(outcome.longrepr[2].removeprefix("Skipped: "), set()).add(
            outcome.head_line.partition("[")[0]
        )
    for reason, names in skipped.items():
        terminalreporter.line(f"skipped ({reason}): {', '.join(sorted(names))}")
    terminalreporter.line(f"saved {path}; `python -m bench.report` puts it into docs/performance.md")
