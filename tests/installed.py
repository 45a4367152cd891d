"""Trains the demo and classifies a digit, in an empty folder, with the Nacre that this interpreter has installed."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits


def run(folder, *command):
    done = subprocess.run([sys.executable, "-m", *command], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Warning:" not in done.stderr, done.stderr
    assert "nanobind" not in done.stderr, done.stderr
    return done.stdout


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(run(folder, "engine.train", "--out", "run"))
        for task in json.loads(Path(folder, "run", "results.json").read_bytes())["tasks"]:
            assert statistics.fmean(task["trace"]["loss"][-10:]) < 0.6, task["trace"]["loss"]  # chance is 0.69
        Image.fromarray((255 - load_digits().images[0] * 255 / 16).astype("uint8")).save(Path(folder, "zero.png"))
        assert json.loads(run(folder, "engine.predict", "run", "zero.png", "--json"))["label"] == "0"
    print(f"trained and predicted on Python {sys.version.split()[0]}")
