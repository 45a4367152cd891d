"""`python -m bench.accuracy FOLDER`: the published methods on a part of CIFAR-100. About an hour on two cores.

The images come from NACRE_TEST_DATA. The shards and runs stay in FOLDER, so the same command goes on after a pause.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench.datasets import write_cifar100
from data_shards.pack import pack
from engine.methods.registry import METHODS

CLASSES, TRAIN, TEST = 20, 250, 100
BACKBONE = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
FLAGS = f"--backbone {BACKBONE} --image-size 112 --tasks 4 --preprocess pilot --as-published --device cpu"
ROWS = [*(name for name in METHODS if name != "nacre"), "pearl --pearl.momentum fixed --pearl.alpha 0"]


def train(out: Path, flags: list[str]) -> dict[str, Any]:
    subprocess.run([sys.executable, "-m", "engine.train", "--out", out, *flags], stdout=sys.stderr, check=True)
    return json.loads((out / "results.json").read_bytes())


def main(folder: Path, data: Path) -> None:
    shards = folder / "shards"
    if not shards.exists():
        with tempfile.TemporaryDirectory() as images:
            pack(write_cifar100(data, Path(images), CLASSES, TRAIN, TEST), shards, progress=False)
    print("| Method | Average / final | Forgetting | Time |\n|---|---:|---:|---:|")
    for row in ROWS:
        flags = ["--shards", str(shards), *FLAGS.split(), "--method", *row.split()]
        results = train(folder / row.replace(" ", "_"), flags)
        print(
            f"| `{row}` | {results['average_accuracy']:.2f} / {results['final_accuracy']:.2f} "
            f"| {results['forgetting']:.2f} | {sum(results['seconds'].values()):.0f} s |",
            flush=True,
        )


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-") or "NACRE_TEST_DATA" not in os.environ:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(os.environ["NACRE_TEST_DATA"]))
