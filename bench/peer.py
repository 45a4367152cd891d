"""`python -m bench.peer BACKBONE [SET...]`: `nacre learn` beside timm with logistic regression, on a CPU.

The images come from NACRE_TEST_DATA. Both are timed as whole commands, and neither is shown the test split.
"""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from bench import timm_learn
from bench.ablation import decoded
from bench.datasets import write_cifar100
from bench.small_sets import TASKS, unpacked
from data_shards.loose import open_loose
from engine import Hardware, Learner
from engine.model.features import joined, training_features

PARTS = 5
PENALTIES = (0.1, 1, 10, 100)  # the peer's. It gets the best of them, on the test split
ECE_BINS = 15

type Classes = list[list[Path]]


def instalments(classes: Classes) -> list[list[Path]]:
    """Each brings half of the images of a fifth of the classes. Their other half is spread over the later ones."""
    parts: list[list[Path]] = [[] for _ in range(PARTS)]
    for label, paths in enumerate(classes):
        first, later = label % PARTS, range(min(label % PARTS + 1, PARTS - 1), PARTS)
        for n, path in enumerate(paths):
            parts[first if n < len(paths) / 2 else later[n % len(later)]].append(path)
    return parts


def uneven(classes: Classes) -> list[Path]:
    """Sizes fall geometrically from 100 images to one, in a random order of the classes, as far as each has them."""
    sizes = np.random.default_rng(0).permutation(np.geomspace(100, 1, len(classes)).round().astype(int))
    return [path for paths, size in zip(classes, sizes, strict=True) for path in paths[:size]]


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    bins = np.minimum(confidence * ECE_BINS, ECE_BINS - 1).astype(int)
    return np.abs(np.bincount(bins, right - confidence)).sum() / len(right)


def timed(*arguments: object) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], stdout=sys.stderr, check=True)
    return time.perf_counter() - began


@dataclasses.dataclass
class Contest:
    backbone: str
    test: Path
    scratch: Path
    ours: torch.Tensor | None = None  # the test images' features, which no frozen model changes

    def __post_init__(self) -> None:
        self.theirs, self.truth = timm_learn.features_of(self.backbone, self.test)

    def learn(self, name: str, parts: list[list[Path]]) -> Iterator[tuple[Path, list[np.ndarray], np.ndarray]]:
        """After each part: our model, the peer's features and names, and both contenders' seconds so far."""
        store, seconds, start = self.scratch / f"{name}.npz", np.zeros(2), ["--backbone", self.backbone]
        for n, paths in enumerate(parts):
            folder, model = self.scratch / f"{name}-{n}", self.scratch / f"{name}-{n}-model"
            for path in paths:
                (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
                (folder / path.parent.name / path.name).hardlink_to(path)
            ours = timed("-m", "engine.learn", folder, "--out", model, "--device", "cpu", *start)
            seconds = seconds + np.array([ours, timed("-P", timm_learn.__file__, self.backbone, folder, store)])
            yield model, list(np.load(store).values()), seconds
            start = ["--from", str(model)]

    @torch.no_grad()
    def judge(self, folder: Path, kept: list[np.ndarray]) -> dict[str, str]:
        learner = Learner.load(folder, hardware=Hardware(device="cpu"))
        model, estimate = learner.model, learner.history[-1]["held_out"]
        if self.ours is None:
            with open_loose(self.test, holdout=0) as images:
                task = decoded(images, list(images.classes), model)
                self.ours = joined(training_features(model.method, task, model.preprocess))[0]
        verdict, peers = (
            model.calibration(model.method.scores(self.ours)),
            [timm_learn.fitted(*kept, alpha) for alpha in PENALTIES],
        )
        if not (known := np.isin(self.truth, model.classes)).all():
            best = max(roc_auc_score(known, peer.predict_proba(self.theirs).max(1)) for peer in peers)
            return {"AUROC": f"{roc_auc_score(known, verdict.known_score):.3f} / {best:.3f}"}
        confidence, labels = (each.numpy() for each in verdict.probabilities.max(1))
        right, best = (
            np.array(model.classes)[labels] == self.truth,
            max(p.score(self.theirs, self.truth) for p in peers),
        )
        return {
            "Accuracy": f"{100 * right.mean():.1f} / {100 * best:.1f}",
            "Estimate": f"{estimate['accuracy']:.1f}",
            "ECE": f"{calibration_error(confidence, right):.3f}",
            "Known": f"{100 * verdict.known.double().mean():.1f}%",
        }


def rows(backbone: str, name: str, data: Path, scratch: Path) -> Iterator[dict[str, str]]:
    def listed(root: Path) -> Classes:
        return [sorted(folder.iterdir()) for folder in sorted((root / "train").iterdir())]

    root = unpacked(name, scratch, data)
    classes, contest = listed(root), Contest(backbone, root / "test", scratch)
    large = listed(write_cifar100(data, scratch / "large", len(classes), 100, 0)) if name == "cifar100" else classes
    most = [path for label, paths in enumerate(classes) if label % PARTS < PARTS - 1 for path in paths]
    ways = {"at once": [[p for paths in classes for p in paths]], "in five parts": instalments(classes)}
    for way, parts in (ways | {"uneven": [uneven(large)]}).items():
        stages = list(contest.learn(way, parts))
        (model, kept, seconds), lacking = stages[-1], stages[-2:-1]  # the model that lacks a fifth of the classes
        lacking = list(contest.learn("most", [most])) if way == "at once" else lacking
        row = {"Set": name, "Images arrive": way, "Seconds": " / ".join(f"{each:.0f}" for each in seconds)}
        yield row | contest.judge(model, kept) | (contest.judge(*lacking[0][:2]) if lacking else {})


def main(backbone: str, names: list[str], data: Path) -> None:
    columns = ["Set", "Images arrive", "Accuracy", "Seconds", "AUROC", "Estimate", "ECE", "Known"]
    print(f"| {' | '.join(columns)} |\n|---|---|" + "---:|" * (len(columns) - 2))
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            for row in rows(backbone, name, data, Path(scratch)):
                print(f"| {' | '.join(row.get(column, '') for column in columns)} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-") or "NACRE_TEST_DATA" not in os.environ:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2:] or list(TASKS), Path(os.environ["NACRE_TEST_DATA"]))
