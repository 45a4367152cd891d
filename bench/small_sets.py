"""`python -m bench.small_sets FOLDER [FLAGS...]`: what `--fast` saves and costs on three small sets, on a CPU.

The images come from NACRE_TEST_DATA. FLAGS go to every run: tune with `--validation 0.25`. The shards and runs stay in
FOLDER, so the same command goes on after a pause.
"""

import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from bench.accuracy import BACKBONE, train
from bench.datasets import write_cifar100
from data_shards.pack import pack

TASKS = {"gtsrb": 8, "grocery": 8, "cifar100": 10}
METHODS = ("pearl", "pectp")


def unpacked(name: str, folder: Path, data: Path) -> Path:
    if name == "cifar100":
        return write_cifar100(data, folder / name, 50, 60, 30)
    shutil.unpack_archive(data / f"{name}.tar.gz", folder, filter="data")
    return folder / name


def packed(name: str, folder: Path, data: Path) -> Path:
    if not (shards := folder / name).exists():
        with tempfile.TemporaryDirectory() as images:
            pack(unpacked(name, Path(images), data), shards, progress=False)
    return shards


def main(folder: Path, data: Path, extra: list[str]) -> None:
    print("| Method | Set | Final accuracy | With `--fast` | Training | With `--fast` | × |\n|---|---|" + "---:|" * 5)
    for method in METHODS:
        rows = {}
        for name, tasks in TASKS.items():
            flags = ["--shards", str(packed(name, folder, data)), "--tasks", str(tasks), "--method", method]
            flags += ["--backbone", BACKBONE, "--image-size", "112", "--device", "cpu"]
            runs = [
                train(folder / "_".join([name, method, *more]), [*flags, *more]) for more in (extra, [*extra, "--fast"])
            ]
            rows[name] = [*(run["final_accuracy"] for run in runs), *(run["seconds"]["train"] for run in runs)]
        rows["**mean**"] = [statistics.fmean(column) for column in zip(*rows.values(), strict=True)]
        for name, (exact, fast, slow, quick) in rows.items():
            cells = f"{exact:.1f} | {fast:.1f} | {slow:.0f} s | {quick:.0f} s | {slow / quick:.2f}"
            print(f"| {method.upper()} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-") or "NACRE_TEST_DATA" not in os.environ:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(os.environ["NACRE_TEST_DATA"]), sys.argv[2:])
