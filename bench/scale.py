"""`python -m bench.scale`: time and memory as the images and the tasks multiply. About ten minutes on two cores.

The backbone is tiny, so that what grows with the data shows: the index, the caches, the loader and the heads.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from bench.datasets import noise_pngs, write_folder
from bench.scenario import random_backbone
from data_shards.pack import pack

CLASSES = 80
CACHE_GB = 0.0006  # 0.2 MB for a task and as much for the test set: too little at either size


def run(root: Path, name: str, *flags: object) -> tuple[dict[str, Any], float, list[float]]:
    """The results, the seconds from process start, and the process's peak memory so far (MB) as each task ends."""
    small = ["--backbone", "test_vit", "--weights", root / "weights.safetensors", "--image-size", 16, "--device", "cpu"]
    small += [] if "pectp" in flags else ["--ridge-width", 256]
    small += ["--epochs", 1, "--cache-gb", CACHE_GB, "--eval-batch-size", 256]
    command = [sys.executable, "-m", "engine.train", *small, "--out", root / name, *flags]
    began, peaks = time.perf_counter(), []
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        for line in process.stdout or ():
            if line.startswith("task "):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peaks.append(int(status.partition("VmHWM:")[2].split()[0]) / 1000)
    assert process.returncode == 0, command
    return json.loads((root / name / "results.json").read_text()), time.perf_counter() - began, peaks


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        save_file(random_backbone("test_vit").model.state_dict(), root / "weights.safetensors")
        print("| Training images | Per task | Seconds | µs per image, start-up apart | Peak MB |")
        print("| ---: " * 5 + "|")
        for count in (50_000, 500_000):
            photos = write_folder(
                root / f"photos-{count}", noise_pngs(), CLASSES, count // CLASSES, count // CLASSES // 5
            )
            shards = pack(photos, root / f"shards-{count}", progress=False).folder
            results, seconds, peaks = run(root, f"run-{count}", "--shards", shards, "--tasks", 10, "--batch-size", 256)
            each = 1e6 * sum(results["seconds"].values()) / count
            print(f"| {count:,} | {count // 10:,} | {seconds:.0f} | {each:.0f} | {peaks[-1]:.0f} |", flush=True)

        print(
            "\n| 40 tasks | ms per step, tasks 2-6 | 36-40 | Peak MB after task 5 | 20 | 40 |\n| --- |" + " ---: |" * 5
        )
        for method in ("pearl", "pectp"):
            flags = ["--shards", root / "shards-50000", "--tasks", 40, "--method", method, "--batch-size", 25]
            results, _, peaks = run(root, method, *flags)
            steps = [1e3 * task["seconds"]["train"] / task["trace"]["step"][-1] for task in results["tasks"]]
            early, late = statistics.median(steps[1:6]), statistics.median(steps[35:])
            print(
                f"| {method.upper()} | {early:.1f} | {late:.1f} | {peaks[4]:.0f} | {peaks[19]:.0f} | {peaks[39]:.0f} |"
            )


if __name__ == "__main__":
    main()
