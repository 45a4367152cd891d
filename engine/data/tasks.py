"""Which classes make up each task, and a task's samples."""

import itertools
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_shards.index import ShardSet
from engine.data.budget import Budget
from engine.data.images import Images
from engine.errors import NacreError
from engine.runtime.device import Runtime


def class_order(classes: Sequence[str], seed: int | None) -> list[str]:
    names = sorted(classes)
    return names if seed is None else [names[i] for i in np.random.RandomState(seed).permutation(len(names))]


def default_count(classes: int) -> int:
    """Ten tasks, as far as each gets two classes: one alone gives no gradient."""
    return min(10, max(1, classes // 2))


def even_sizes(classes: int, tasks: int) -> list[int]:
    """The earlier tasks get one more when the classes do not divide."""
    if tasks > classes:
        raise NacreError(f"--tasks {tasks} is more than the {classes} classes in the shards")
    return [classes // tasks + (task < classes % tasks) for task in range(tasks)]


def incremental_sizes(classes: int, base: int | None, increment: int) -> list[int]:
    if (base or increment) > classes:
        raise NacreError(f"--{'base' if base else 'increment'} is more than the {classes} classes in the shards")
    starts = [0, *range(base or increment, classes, increment), classes]
    return [end - start for start, end in itertools.pairwise(starts)]


def cut(order: Sequence[str], sizes: Sequence[int]) -> list[list[str]]:
    if sum(sizes) != len(order):
        raise NacreError(f"--task-sizes add up to {sum(sizes)}, but the shards have {len(order)} classes")
    return [list(order[end - size : end]) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


def read_task_classes(path: Path, classes: Sequence[str]) -> list[list[str]]:
    try:
        tasks = json.loads(path.read_bytes())
    except ValueError as error:
        raise NacreError(f"--task-classes {path} is not JSON: {error}") from error
    if not (isinstance(tasks, list) and tasks and all(isinstance(task, list) and task for task in tasks)):
        raise NacreError(f'--task-classes {path} must hold a list of names per task, such as [["cat", "dog"], ["owl"]]')
    tasks = [[str(name) for name in task] for task in tasks]
    for name, count in Counter(name for task in tasks for name in task).items():
        if name not in classes or count > 1:
            problem = "more than once" if name in classes else "but the shards have no such class"
            raise NacreError(f"--task-classes {path} names {name!r} {problem}")
    return tasks


def select(shards: ShardSet, split: np.ndarray, classes: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The samples of `classes` in a split, class by class, and their labels as positions in `classes`."""
    position = {name: n for n, name in enumerate(classes)}
    labels = np.array([position.get(name, -1) for name in shards.classes])[split["label"]]
    rows = np.flatnonzero(labels >= 0)
    rows = rows[np.argsort(labels[rows], kind="stable")]
    return split[rows], labels[rows]


@dataclass(frozen=True)
class Task:
    classes: list[str]
    images: Images
    labels: np.ndarray
    budget: Budget  # what the images have left of the task's share
    taught: np.ndarray  # the rows that steps are taken on

    @staticmethod
    def start(shards: ShardSet, classes: Sequence[str], runtime: Runtime) -> "Task":
        """Begins to decode the task's training images in the background."""
        samples, labels = select(shards, shards.train, classes)
        budget = Budget(runtime)
        images = Images(shards, samples, runtime, budget, shared=True)
        return Task(list(classes), images, labels, budget, np.arange(len(labels)))
