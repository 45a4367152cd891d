"""Accuracies, in percent. A figure that no test image supports is None."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import TypedDict

MOST_CONFUSED = 20


class ClassScore(TypedDict):
    accuracy: float | None
    images: int


class Confusion(TypedDict):
    true: str
    predicted: str
    images: int


class Scores(TypedDict):
    accuracy: float | None
    by_task: list[float | None]
    test_images: int
    by_class: dict[str, ClassScore]
    untested_classes: list[str]  # those that the model knows, but that had no test image
    most_confused: list[Confusion]


class Estimate(TypedDict):
    """The gist of the scores on a task's held-out images."""

    accuracy: float | None
    class_mean: float | None  # with each class counting the same
    images: int
    classes: int
    most_confused: list[Confusion]


def estimate(scores: Scores) -> Estimate:
    return {
        "accuracy": scores["accuracy"],
        "class_mean": mean([each["accuracy"] for each in scores["by_class"].values()]),
        "images": scores["test_images"],
        "classes": len(scores["by_class"]),
        "most_confused": scores["most_confused"],
    }


def score(confusion: Counter[tuple[int, int]], tasks: Sequence[Sequence[str]]) -> Scores:
    """Summarises counts of (true, predicted) labels, which are positions among all the tasks' classes."""
    names = [name for task in tasks for name in task]
    seen: Counter[str] = Counter()
    for (true, _), count in confusion.items():
        seen[names[true]] += count
    right = {name: confusion[label, label] for label, name in enumerate(names)}

    def accuracy(classes: Sequence[str]) -> float | None:
        total = sum(seen[name] for name in classes)
        return 100 * sum(right[name] for name in classes) / total if total else None

    mistakes = sorted((-count, true, predicted) for (true, predicted), count in confusion.items() if true != predicted)
    return {
        "accuracy": accuracy(names),
        "by_task": [accuracy(task) for task in tasks],
        "test_images": seen.total(),
        "by_class": {name: {"accuracy": accuracy([name]), "images": seen[name]} for name in names if seen[name]},
        "untested_classes": [name for name in names if not seen[name]],
        "most_confused": [
            {"true": names[true], "predicted": names[predicted], "images": -count}
            for count, true, predicted in mistakes[:MOST_CONFUSED]
        ],
    }


def mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def forgetting(matrix: Sequence[Sequence[float | None]]) -> float | None:
    """The mean, over all tasks but the last, of the task's best accuracy minus its last."""
    drops = []
    for task, last in enumerate(matrix[-1][:-1]):
        if last is not None:
            drops.append(max(value for row in matrix[task:] if (value := row[task]) is not None) - last)
    return mean(drops)
