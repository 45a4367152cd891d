"""`python -m bench.ablation FOLDER [SET...]`: Nacre's own method without each part, on held-out training images.

The images come from NACRE_TEST_DATA. The classifier has no effect on training, so its variants share a run's features.
"""

import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.accuracy import BACKBONE
from bench.small_sets import TASKS, packed
from data_shards.index import ShardSet
from engine import Hardware, Learner, Settings
from engine.data.tasks import Task, class_order, cut, even_sizes
from engine.data.validation import held_out
from engine.methods.nacre import SCHEDULE, NacreSettings
from engine.model.features import joined, training_features
from engine.model.model import Clock, Model
from engine.model.training import NoCheckpoints
from engine.settings import ORDER_SEED

WHOLE = "All of it"
TRAININGS: dict[str, dict[str, Any]] = {
    WHOLE: {},
    "The last task's weights, not the mean": {"nacre": {"average": False}},
    "Training on the first task only": {"first_epochs": SCHEDULE.epochs, "epochs": 0},
    "No training": {"epochs": 0},
}
CLASSIFIERS = {  # the options, and whether the statistics follow the features
    "Statistics that do not follow": (NacreSettings(), False),
    "No allowance": (NacreSettings(allowance=0), True),
    "The class token alone": (NacreSettings(blocks=0), True),
    "No whitening": (NacreSettings(shrinkage=1), True),
}


class Lesson(NamedTuple):
    moved: list[Tensor]  # the task's features before and after its steps, if the classifier was told to follow
    features: Tensor
    labels: Tensor


def lessons(model: Model, shards: ShardSet, tasks: int) -> Iterator[Lesson]:
    """Trains the model, and yields what its classifier would have been given."""
    moved: list[Tensor] = []
    batches: list[tuple[Tensor, Tensor]] = []
    model.method.classifier.follow = lambda *features: moved.extend(features)
    model.method.classifier.learn = lambda given, counts: batches.extend(given)
    for classes in cut(class_order(shards.classes, ORDER_SEED), even_sizes(len(shards.classes), tasks)):
        model.learn(decoded(shards, classes, model), Clock(model.runtime), NoCheckpoints(), speaks=False)
        yield Lesson(list(moved), *joined(batches))
        del moved[:], batches[:]


def decoded(shards: ShardSet, classes: list[str], model: Model) -> Task:
    task = Task.start(shards, classes, model.runtime)
    task.images.wait()
    return task


def accuracies(shards: ShardSet, tasks: int) -> Iterator[tuple[str, float]]:
    for name, changes in TRAININGS.items():
        model = Learner.create(Settings("nacre", BACKBONE, 112, **changes), hardware=Hardware(device="cpu")).model
        taught = list(lessons(model, shards, tasks))
        held = decoded(dataclasses.replace(shards, train=shards.test), model.classes, model)
        with torch.no_grad():
            tested, truth = joined(training_features(model.method, held, model.preprocess))
        for row, (options, follows) in (
            {name: (NacreSettings(), True)} | (CLASSIFIERS if name == WHOLE else {})
        ).items():
            width = model.vit.width * (1 + options.blocks)
            classifier = options.classifier(width)
            for moved, features, labels in taught:
                if moved and follows:
                    classifier.follow(*(each[:, :width] for each in moved))
                classifier.learn([(features[:, :width], labels)], labels.bincount())
            yield row, 100 * (classifier(tested[:, :width]).argmax(1) == truth).double().mean().item()


def main(folder: Path, data: Path, names: list[str]) -> None:
    columns = [dict(accuracies(held_out(ShardSet.open(packed(n, folder, data)), 0.25), TASKS[n])) for n in names]
    print(f"| | {' | '.join(names)} |\n|---|" + "---:|" * len(names))
    for row in columns[0]:
        print(f"| {row} | {' | '.join(f'{column[row]:.1f}' for column in columns)} |")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-") or "NACRE_TEST_DATA" not in os.environ:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(os.environ["NACRE_TEST_DATA"]), sys.argv[2:] or list(TASKS))
