"""`results.json`, derived from a run's checkpoint."""

from collections import Counter
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from engine import metrics

RESULTS_FILE = "results.json"


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("nacre-cil", "torch", "triton", "timm", "webdataset", "pillow")}


def results_of(description: Mapping[str, Any]) -> dict[str, Any]:
    history, run, evaluation = description["history"], description["run"], description["evaluation"]
    curve, matrix = [task["accuracy"] for task in history], [task["by_task"] for task in history]
    seconds: Counter[str] = Counter()
    for task in history:
        seconds.update(task["seconds"])
    trained = sum(task["train_images"] * task["schedule"]["epochs"] for task in history if task["schedule"])
    fitted = sum(task["train_images"] for task in history)
    return {
        "format_version": 1,
        "class_order": [name for task in description["tasks"] for name in task],
        "curve": curve,
        "average_accuracy": metrics.mean(curve),
        "final_accuracy": curve[-1],
        "forgetting": metrics.forgetting(matrix),
        "matrix": matrix,
        "finished": description["tasks"] == run["plan"],
        "by_class": evaluation["by_class"],
        "most_confused": evaluation["most_confused"],
        "config": {**description["settings"], **description["environment"]["config"]},
        "path": description["environment"]["path"],
        "versions": description["environment"]["versions"],
        "hashes": {"weights": description["backbone"]["sha256"], "data": run["data"]},
        "seconds": {phase: round(total, 3) for phase, total in seconds.items()},
        "images_per_second": {
            "train": round(trained / seconds["train"], 1) if trained and seconds["train"] else None,
            "fit": round(fitted / seconds["fit"], 1) if seconds["fit"] else None,
        },
        "tasks": [{"classes": classes, **task} for classes, task in zip(description["tasks"], history, strict=True)],
    }


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}%"


def task_line(number: int, total: int, classes: int, record: Mapping[str, Any]) -> str:
    accuracy = (
        f"accuracy {percent(record['accuracy']):>7}" if record["test_images"] else "nothing evaluated: no test images"
    )
    seconds = sum(record["seconds"].values())
    return f"task {number:>{len(str(total))}}/{total}  {classes:>4} classes  {accuracy}  {seconds:6.1f} s"


def summary_line(results: Mapping[str, Any]) -> str:
    if results["average_accuracy"] is None:
        return "nothing was evaluated, because there are no test images"
    names = {"average": "average_accuracy", "final": "final_accuracy", "forgetting": "forgetting"}
    line = "  ".join(f"{label} {percent(results[key])}" for label, key in names.items())
    covered, classes = len(results["by_class"]), len(results["class_order"])
    return line + (f"  (over the {covered} of {classes} classes that have test images)" if covered < classes else "")
