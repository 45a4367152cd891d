"""Running the product's commands on a small made-up dataset and a small random backbone."""

import itertools
import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).parents[1]
LEARNING = ("--epochs", "20", "--batch-size", "24", "--lr", "0.1")  # enough for PEARL and PECTP to pass `assert_learnt`


def write_photos(folder, classes, train=8, test=4, side=24):
    """Each class is a coarse pattern of its own under noise. A class's images depend on its name alone."""
    for name in classes:
        random = np.random.default_rng(list(name.encode()))
        pattern = random.integers(256, size=(2, 2, 3)).repeat(side // 2, 0).repeat(side // 2, 1)
        for split, count in (("train", train), ("test", test)):
            for n in range(count):
                pixels = (pattern + random.normal(0, 60, pattern.shape)).clip(0, 255).astype(np.uint8)
                (folder / split / name).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(folder / split / name / f"{n:03}.png")
    return folder


def fitted(small_flags, method, trains=True):
    """Without those that the method would refuse."""
    unread = ["--ridge-width"] * (method not in ("pearl", "ranpac"))
    unread += ["--epochs", "--batch-size"] * (method == "simplecil" or not trains)
    return [word for pair in itertools.batched(small_flags, 2) if pair[0] not in unread for word in pair]


def assert_learnt(results):
    """The test classes are so easy that accuracy says little about training. The loss has to end well below chance."""
    trained = [task for task in results["tasks"] if task["trace"]]
    assert trained
    for task in trained:
        assert statistics.fmean(task["trace"]["loss"][-4:]) < 0.8 * math.log(len(task["classes"]))


def read_results(run):
    return json.loads((run / "results.json").read_text())


def environment(**extra):
    paths = [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | extra


def run_module(module, *args, cwd=None, **extra):
    """`python -m module` in a process of its own."""
    command = [sys.executable, "-m", module, *map(str, args)]
    return subprocess.run(command, cwd=cwd, env=environment(**extra), capture_output=True, text=True, timeout=600)
