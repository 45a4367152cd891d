"""`results.json`, derived from a model's record, and the lines that report it."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.metadata import distributions
from typing import Any

from data_shards.text import some_of
from engine.settings import COMMON
from engine.store import metrics
from engine.store.record import Record, TaskRecord

RESULTS_FILE = "results.json"
SUMMARY = {"average": "average_accuracy", "final": "final_accuracy", "forgetting": "forgetting"}
RESULTS_VERSION = 2


def versions() -> dict[str, str]:
    """Of those that are installed: a checkout also runs uninstalled, and without Triton."""
    names = ("nacre-cil", "torch", "triton", "timm", "webdataset", "pillow")
    return {name: found.version for name in names for found in itertools.islice(distributions(name=name), 1)}


def forgetting(history: Sequence[TaskRecord]) -> float | None:
    covered = not any(task["inherited_untested"] for task in history)
    return metrics.forgetting([task["by_task"] for task in history]) if covered else None


def results_of(record: Record) -> dict[str, Any]:
    history, evaluation, environment = record.history, record.evaluation, record.environment
    curve, covered = [task["accuracy"] for task in history], not any(task["inherited_untested"] for task in history)
    seconds: Counter[str] = Counter()
    for task in history:
        seconds.update(task["seconds"])
    trained = sum(task["train_images"] * task["schedule"]["epochs"] for task in history if task["schedule"])
    sizes = [task["parameters"] for task in history]
    fitted = sum(task["train_images"] for task in history)
    return {
        "format_version": RESULTS_VERSION,
        "class_order": record.classes,
        "curve": curve,
        "average_accuracy": metrics.mean(curve) if covered else None,
        "final_accuracy": curve[-1],
        "balanced_accuracy": None if curve[-1] is None else metrics.estimate(evaluation)["class_mean"],
        "tested_accuracy": history[-1]["tested_accuracy"],
        "forgetting": forgetting(history),
        "matrix": [task["by_task"] for task in history],
        "finished": record.finished,
        "by_class": evaluation["by_class"],
        "untested_classes": evaluation["untested_classes"],
        "most_confused": evaluation["most_confused"],
        "config": dict.fromkeys(COMMON) | record.settings | environment["config"],
        "path": environment["path"],
        "kernels": environment["kernels"],
        "versions": environment["versions"],
        "hashes": {"weights": record.backbone["sha256"], "data": record.data},
        "seconds": {phase: round(total, 3) for phase, total in seconds.items()},
        "trained_parameters": None if None in sizes else max(filter(None, sizes), default=0),
        "images_per_second": {
            "train": round(trained / seconds["train"], 1) if trained and seconds["train"] else None,
            "fit": round(fitted / seconds["fit"], 1) if seconds["fit"] else None,
        },
        "tasks": [{"classes": classes, **task} for classes, task in zip(record.tasks, history, strict=True)],
    }


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}%"


def task_line(number: int, total: int, classes: int, task: TaskRecord) -> str:
    name = "tested accuracy" if task["inherited_untested"] else "accuracy"
    figure = (
        f"{name} {percent(task['tested_accuracy']):>7}" if task["test_images"] else "nothing evaluated: no test images"
    )
    seconds, tested = sum(task["seconds"].values()), task["test_classes"]
    line = f"task {number:>{len(str(total))}}/{total}  {classes:>4} classes  {figure}  {seconds:6.1f} s"
    return line + (f"  ({tested} tested)" if 0 < tested < classes else "")


def summary_line(results: Mapping[str, Any]) -> str:
    if not any(task["test_images"] for task in results["tasks"]):
        return "nothing was evaluated, because there are no test images"
    line = "  ".join(f"{label} {percent(results[key])}" for label, key in SUMMARY.items())
    if percent(results.get("balanced_accuracy")) not in (percent(None), percent(results["final_accuracy"])):
        line += f"  balanced {percent(results['balanced_accuracy'])}"
    if results["tasks"][-1]["inherited_untested"]:
        line += f"  tested classes alone {percent(results['tested_accuracy'])}"
    line += "  (as published)" * results["config"]["as_published"]
    line += "  (on held-out training images)" * bool(results["config"].get("validation"))
    untested = results["untested_classes"]
    return line + (f"  (without {some_of(untested)}: no test images)" if untested else "")
