"""`results.json`, derived from a model's description, and the lines that report it."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.metadata import distributions
from typing import Any

from engine import metrics

RESULTS_FILE = "results.json"
SUMMARY = {"average": "average_accuracy", "final": "final_accuracy", "forgetting": "forgetting"}
RESULTS_VERSION = 1


def versions() -> dict[str, str]:
    """Of those that are installed: a checkout also runs uninstalled, and without Triton."""
    names = ("nacre-cil", "torch", "triton", "timm", "webdataset", "pillow")
    return {name: found.version for name in names for found in itertools.islice(distributions(name=name), 1)}


def results_of(description: Mapping[str, Any]) -> dict[str, Any]:
    history, evaluation = description["history"], description["evaluation"]
    curve, matrix = [task["accuracy"] for task in history], [task["by_task"] for task in history]
    seconds: Counter[str] = Counter()
    for task in history:
        seconds.update(task["seconds"])
    trained = sum(task["train_images"] * task["schedule"]["epochs"] for task in history if task["schedule"])
    fitted = sum(task["train_images"] for task in history)
    return {
        "format_version": RESULTS_VERSION,
        "class_order": [name for task in description["tasks"] for name in task],
        "curve": curve,
        "average_accuracy": metrics.mean(curve),
        "final_accuracy": curve[-1],
        "forgetting": metrics.forgetting(matrix),
        "matrix": matrix,
        "finished": "run" not in description or description["tasks"] == description["run"]["plan"],
        "by_class": evaluation["by_class"],
        "untested_classes": evaluation["untested_classes"],
        "most_confused": evaluation["most_confused"],
        "config": {**description["settings"], **description["environment"]["config"]},
        "path": description["environment"]["path"],
        "kernels": description["environment"].get("kernels"),
        "versions": description["environment"]["versions"],
        "hashes": {"weights": description["backbone"]["sha256"], "data": description["data"]},
        "seconds": {phase: round(total, 3) for phase, total in seconds.items()},
        "images_per_second": {
            "train": round(trained / seconds["train"], 1) if trained and seconds["train"] else None,
            "fit": round(fitted / seconds["fit"], 1) if seconds["fit"] else None,
        },
        "tasks": [{"classes": classes, **task} for classes, task in zip(description["tasks"], history, strict=True)],
    }


def flags_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """A nested config by the names of its flags, such as `pearl.slice-rows`."""
    flags: dict[str, Any] = {}
    for name, value in config.items():
        inner = {f".{k}": v for k, v in flags_of(value).items()} if isinstance(value, dict) else {"": value}
        flags |= {name.replace("_", "-") + k: v for k, v in inner.items()}
    return flags


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}%"


def some_of(names: Sequence[str], shown: int = 5) -> str:
    return ", ".join(map(repr, names[:shown])) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def task_line(number: int, total: int, classes: int, record: Mapping[str, Any]) -> str:
    accuracy = (
        f"accuracy {percent(record['accuracy']):>7}" if record["test_images"] else "nothing evaluated: no test images"
    )
    seconds, tested = sum(record["seconds"].values()), record["test_classes"]
    line = f"task {number:>{len(str(total))}}/{total}  {classes:>4} classes  {accuracy}  {seconds:6.1f} s"
    return line + (f"  ({tested} tested)" if 0 < tested < classes else "")


def summary_line(results: Mapping[str, Any]) -> str:
    if results["average_accuracy"] is None:
        return "nothing was evaluated, because there are no test images"
    line = "  ".join(f"{label} {percent(results[key])}" for label, key in SUMMARY.items())
    line += "  (on held-out training images)" * bool(results["config"].get("validation"))
    untested = results["untested_classes"]
    return line + (f"  (without {some_of(untested)}: no test images)" if untested else "")
