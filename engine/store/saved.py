"""A model's folder, and a task's progress in it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from data_shards.files import write_whole
from engine.errors import NacreError
from engine.store import files
from engine.store.record import FORMAT_VERSION, Identity, Record
from engine.store.results import RESULTS_FILE, results_of

if TYPE_CHECKING:  # a record is read without PyTorch, and its tensors without timm
    from torch import Tensor

    from engine.backbone.load import Pretrained

MODEL_FILE = "model.safetensors"
BACKBONE_FILE = "backbone.safetensors"
PROGRESS_FILE = "progress.safetensors"
SUMMARY_FILE = "model.json"
EVENTS_FILE = "events.out.tfevents.nacre"
SEEN, CALIBRATION, CLASSIFIER = "seen", "calibration.", "classifier."  # among the names of the tensors


def write_model(folder: Path, tensors: Mapping[str, Tensor], record: Record) -> None:
    files.write_tensors(folder / MODEL_FILE, tensors, dataclasses.asdict(record))
    write_summaries(folder, record)


def write_summaries(folder: Path, record: Record) -> None:
    """The files that are derived from the record: the TensorBoard log, a readable copy of its gist, and the results."""
    from engine.store.board import write_events  # only writers wait for TensorBoard's import

    write_events(folder / EVENTS_FILE, record.history)
    gist = {key: getattr(record, key) for key in ("settings", "backbone", "preprocess", "tasks", "counts")}
    for name, value in {
        SUMMARY_FILE: {"format_version": FORMAT_VERSION, **gist},
        RESULTS_FILE: results_of(record),
    }.items():
        write_whole(
            folder / name,
            f"{json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False)}\n".encode(errors="backslashreplace"),
        )


def write_backbone(folder: Path, pretrained: Pretrained) -> None:
    """Weights that came from a local file travel with the model."""
    files.write_tensors(folder / BACKBONE_FILE, pretrained.loaded, {})


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    record: Record
    digest: str  # identifies the record

    @staticmethod
    def open(folder: Path) -> SavedModel:
        if not (folder / MODEL_FILE).is_file():
            raise NacreError(f"{folder} holds no {MODEL_FILE}; give the folder of a run that has finished a task")
        header, digest, _ = files.read(folder / MODEL_FILE, tensors=False)
        try:
            run = header.pop("run", None)
            record = Record(**header, run=run and Identity(**run))
        except TypeError as error:
            raise NacreError(f"{folder / MODEL_FILE} is no model ({error})") from error
        return SavedModel(folder, record, digest)

    def pretrained(self, weights: Path | None = None) -> Pretrained:
        """The very weights that the model was trained on: from `weights`, its own folder, or the hub."""
        from engine.backbone.load import load_pretrained

        settings, backbone = self.record.as_settings(), self.record.backbone
        weights = weights or (self.folder / BACKBONE_FILE if backbone["file"] else None)
        pretrained = load_pretrained(settings.backbone, settings.image_size, weights)
        if not pretrained.answers_to(backbone["sha256"]):
            source = weights or f"the hub's {pretrained.name}"
            raise NacreError(f"the weights in {source} are not those that {self.folder} was trained on")
        return pretrained

    def tensors(self) -> dict[str, Tensor]:
        _, digest, tensors = files.read(self.folder / MODEL_FILE)
        if digest != self.digest:
            raise NacreError(f"the run in {self.folder} finished another task while it was being read; try again")
        return tensors


class Progress(NamedTuple):
    """The steps taken on an unfinished task."""

    task: int  # counted from 0
    log: Tensor  # a row for each step
    method: dict[str, Tensor]  # all that the steps can change
    optimizer: dict[str, Tensor]  # empty after the last step

    def tensors(self) -> dict[str, Tensor]:
        parts = {"method": self.method, "optimizer": self.optimizer}
        return {"log": self.log} | {f"{part}.{name}": t for part, held in parts.items() for name, t in held.items()}


def write_progress(folder: Path, tensors: Mapping[str, Tensor], task: int, run: Identity) -> None:
    files.write_tensors(folder / PROGRESS_FILE, tensors, {"run": dataclasses.asdict(run), "task": task})


def read_progress(folder: Path) -> tuple[Identity, Progress]:
    header, _, tensors = files.read(folder / PROGRESS_FILE)

    def part(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    try:
        return Identity(**header["run"]), Progress(header["task"], tensors["log"], part("method."), part("optimizer."))
    except (KeyError, TypeError) as error:
        raise NacreError(f"{folder / PROGRESS_FILE} is no checkpoint ({error!r})") from error
