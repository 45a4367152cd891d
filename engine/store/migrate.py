"""Turns what format 1 stored into today's. Its tensors and shards need no change. Nothing else knows of format 1."""

from typing import Any

from engine.settings import flatten, nest

# Where a run of format 1 is resumed, the flags that its command leaves out mean what they meant then.
DEFAULTS = {"as_published": True}
DEMO_DEFAULTS: dict[str, Any] = {
    "backbone": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "epochs": 4,
    "ridge_width": 4000,
}

# Format 1 recorded every method's settings. These are the ones that each method read.
_ALWAYS = "method backbone image_size preprocess seed as_published"
_TRAINING = "epochs first_epochs batch_size lr weight_decay flip fast"
_OWN = {
    "pearl": "adapter retention ridge_width pearl loss",
    "pectp": "retention pectp loss",
    "ranpac": "adapter ridge_width",
    "coda": "pool coda",
    **dict.fromkeys(("l2p", "dualprompt"), "pool"),
    **dict.fromkeys(("aper-vpt-deep", "aper-vpt-shallow"), "pectp.tokens pectp.prompt_range"),
    **dict.fromkeys(("simplecil", "aper-adapter", "aper-ssf", "ease"), ""),
}


def default_count(classes: int) -> int:
    """Of tasks."""
    return 10 if classes >= 10 else max(1, classes // 2)


def header(old: dict[str, Any]) -> dict[str, Any]:
    """Of a model or of a task's progress."""
    new = dict(old)
    if "run" in old:
        new["run"] = old["run"] | {"settings": _settings(old["run"]["settings"]), "begun_in_format": 1}
    if "settings" in old:
        new["settings"], new["environment"] = _settings(old["settings"]), {"kernels": None} | old["environment"]
        extended = bool(old["environment"]["config"].get("from")) or "run" not in old
        new["counts"], new["former"] = {}, {}
        new["history"] = _history(old["history"], old["tasks"], extended)
    return new


def results(old: dict[str, Any]) -> dict[str, Any]:
    """A results.json, for reports."""
    config = old["config"]
    groups = [name for name, value in config.items() if isinstance(value, dict)]
    stored = [*f"{_ALWAYS} {_TRAINING} adapter retention ridge_width".split(), *groups]
    read = _settings({name: config[name] for name in stored if name in config})
    others = {name: None if name in stored else value for name, value in config.items() if name not in groups}
    tasks = _history(old["tasks"], [task["classes"] for task in old["tasks"]], bool(config.get("from")))
    curve = [task["accuracy"] for task in tasks]
    new = old | {"config": others | read, "tasks": tasks, "curve": curve, "final_accuracy": curve[-1]}
    if any(task["inherited_untested"] for task in tasks):
        new |= {"average_accuracy": None, "forgetting": None}
    return new | {"tested_accuracy": old["final_accuracy"]}


def _settings(old: dict[str, Any]) -> dict[str, Any]:
    flat, method = flatten(old) | {"as_published": True, "flip": True, "fast": False}, old["method"]
    if method not in _OWN:  # somebody's own, in a copy of Nacre
        return nest(flat)
    trains = method != "simplecil" and (method, old["adapter"]) != ("ranpac", "none")
    read = f"{_ALWAYS} {_TRAINING * trains} {_OWN[method]}".split()
    return nest({name: value for name, value in flat.items() if name in read or name.partition(".")[0] in read})


def _history(old: list[dict[str, Any]], tasks: list[list[str]], extended: bool) -> list[dict[str, Any]]:
    """It did not say where classes were inherited, so a fall in the earlier classes that were tested has to tell."""
    new: list[dict[str, Any]] = []
    tested = 0
    for task, classes in zip(old, tasks, strict=True):
        earlier = task["test_classes"] - len(classes) * (task["by_task"][-1] is not None)
        lost = extended and bool(new) and (earlier < tested or None in task["by_task"][:-1])
        accuracy = None if lost else task["accuracy"]
        new.append(
            task
            | {
                "accuracy": accuracy,
                "tested_accuracy": task["accuracy"],
                "inherited_untested": lost,
                "held_out": None,
                "parameters": None,
            }
        )
        tested = max(tested, task["test_classes"])
    return new
