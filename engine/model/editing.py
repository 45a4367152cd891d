"""Renames, merges and removes a stored model's classes, with no images and no backbone."""

import copy
import dataclasses
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch

from data_shards.files import replacing
from engine.errors import NacreError
from engine.heads.regroup import regrouped
from engine.store.metrics import Confusion, Scores
from engine.store.record import Record
from engine.store.saved import BACKBONE_FILE, CLASSIFIER, SEEN, SavedModel, write_model


def write_edited(saved: SavedModel, fates: Mapping[str, str | None], out: Path) -> None:
    """`fates` gives some classes another name, which merges them if it is a known one, or None to remove them."""
    record, tensors, old = saved.record, saved.tensors(), saved.record.classes
    becomes = {name: fates.get(name, name) for name in old}
    gone = {name for name, fate in fates.items() if fate is None or fate in old}
    tasks = [[str(becomes[name]) for name in task if name not in gone] for task in record.tasks]
    groups: dict[str, list[int]] = {name: [] for task in tasks for name in task}
    if not groups:
        raise NacreError("that would leave the model with no class")
    for label, fate in enumerate(becomes.values()):
        if fate is not None:
            groups[fate].append(label)
    if gone:
        state = {name.removeprefix(CLASSIFIER): t for name, t in tensors.items() if name.startswith(CLASSIFIER)}
        state = regrouped(state, list(groups.values()), [record.counts.get(name) for name in old])
        tensors |= {CLASSIFIER + name: tensor for name, tensor in state.items()}
    if SEEN in tensors:
        places = {name: place for place, name in enumerate(groups)}
        prints, labels = tensors[SEEN].T
        labels = torch.tensor([-1 if fate is None else places[fate] for fate in becomes.values()])[labels]
        tensors[SEEN] = torch.stack([prints, labels], 1)[labels >= 0]
    counts = {
        name: sum(record.counts[old[label]] for label in group)
        for name, group in groups.items()
        if all(old[label] in record.counts for label in group)
    }
    whole = {old[group[0]]: name for name, group in groups.items() if len(group) == 1}
    former = {name: becomes.get(later) for name, later in record.former.items()} | dict(fates)
    record = dataclasses.replace(record, former={k: name for k, name in former.items() if name and k not in groups})
    with replacing(out.resolve()) as staged:
        write_model(staged, tensors, _described(record, tasks, counts, whole))
        if record.backbone["file"]:
            shutil.copyfile(saved.folder / BACKBONE_FILE, staged / BACKBONE_FILE)


def _described(record: Record, tasks: list[list[str]], counts: dict[str, int], whole: Mapping[str, str]) -> Record:
    """What was measured of a class is kept, under its new name, only if it is in `whole`."""

    def renamed(mistakes: list[Confusion]) -> list[Confusion]:
        return [
            {**each, "true": whole[each["true"]], "predicted": whole[each["predicted"]]}
            for each in mistakes
            if each["true"] in whole and each["predicted"] in whole
        ]

    by_class = {whole[name]: score for name, score in record.evaluation["by_class"].items() if name in whole}
    evaluation: Scores = {
        **record.evaluation,
        "by_class": by_class,
        "untested_classes": [name for task in tasks for name in task if name not in by_class],
        "most_confused": renamed(record.evaluation["most_confused"]),
    }
    history = copy.deepcopy(record.history)
    for task in history:
        if estimate := task["held_out"]:
            estimate["most_confused"] = renamed(estimate["most_confused"])
    return dataclasses.replace(record, tasks=tasks, counts=counts, evaluation=evaluation, history=history, run=None)
