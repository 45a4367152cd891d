"""`python -m bench.gpu_check`: the GPU tests, then the headline rows, then the docs' tables, within ten minutes.

With --rehearse it takes the same steps on a CPU, in Triton's interpreter, with a few of the tests and tiny rows, and
writes only to a temporary folder.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from bench import ROOT, report

TESTS_END, ROWS_END = 330, 570  # seconds from the start
ONE_CORE = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}  # for each of the tests' workers


def pytest(arguments: list[str], deadline: float, environment: dict[str, str]) -> bool:
    """Whether it passed in time. At the deadline it is interrupted, and still reports and saves what has run."""
    paths = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, "-m", "pytest", "-q", *arguments], environment | {"PYTHONPATH": paths}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | environment) as process:
        try:
            return process.wait(deadline - time.monotonic()) == 0
        except subprocess.TimeoutExpired:
            print(f"\nout of time; to finish: pytest {' '.join(arguments)}", file=sys.stderr)
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            process.kill()
            return False


def check(workers: int, chosen: list[str], results: Path, page: Path, patience: int = 1, **environment: str) -> bool:
    began, environment = time.monotonic(), environment | {"NACRE_BENCH_RESULTS": str(results)}
    tests = ["tests", "-m", "gpu or kernels", "--numprocesses", str(workers), *chosen]
    rows = ["bench", "--benchmark-only", "-m", "headline", "-k", "not eager"]
    passed = {
        "tests": pytest(tests, began + patience * TESTS_END, environment | ONE_CORE),
        "rows": pytest(rows, began + patience * ROWS_END, environment),
    }
    report.rewrite(page, results)
    outcome = ", ".join(f"{name} {'passed' if good else 'FAILED'}" for name, good in passed.items())
    print(f"{outcome} in {time.monotonic() - began:.0f} s; the tables are in {page}")
    return all(passed.values())


def rehearse() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        page = Path(shutil.copy(report.PAGE, folder))
        environment = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "XDG_CACHE_HOME": folder}
        passed = check(2, ["-k", "opcheck"], Path(folder), page, patience=10, **environment)
        return (
            passed and "--fast" in page.read_text(encoding="utf-8").partition(report.START)[2].partition(report.END)[0]
        )


def main() -> None:
    if sys.argv[1:] == ["--rehearse"]:
        sys.exit(not rehearse())
    if sys.argv[1:]:
        sys.exit(__doc__)
    if not torch.cuda.is_available():
        sys.exit("error: PyTorch sees no GPU; `make gpu-rehearsal` takes the same steps on a CPU")
    # The tests spend their time compiling, so they run side by side, with 3 GB of the GPU for each.
    workers = min(len(os.sched_getaffinity(0)), torch.cuda.get_device_properties(0).total_memory // (3 << 30), 16)
    sys.exit(not check(max(1, workers), [], report.RESULTS, report.PAGE))


if __name__ == "__main__":
    main()
