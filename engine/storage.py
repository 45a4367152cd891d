"""Saved models: safetensors files that carry their own description, so that one rename commits both."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from engine.backbone.load import Pretrained, load_pretrained
from engine.errors import NacreError
from engine.model import Model
from engine.settings import Settings

FORMAT_VERSION = 1
MODEL_FILE = "model.safetensors"
BACKBONE_FILE = "backbone.safetensors"
PARTIAL = ".nacre-partial"  # ends the name of a folder that holds a file being written


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Whatever happens, `path` is either as it was or complete."""
    try:
        # A folder of its own, because safetensors adds a temporary file that a kill would leave lying about.
        with tempfile.TemporaryDirectory(PARTIAL, dir=path.parent) as scratch:
            partial = Path(scratch, path.name)
            partial.touch()
            mode = partial.stat().st_mode
            write(partial)
            partial.chmod(mode)  # safetensors leaves its files readable by their owner alone
            _sync(partial)
            partial.replace(path)
        _sync(path.parent)
    except (OSError, SafetensorError) as error:
        raise NacreError(f"cannot write {path}: {error}") from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, value: object) -> None:
    text = json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n"
    write_atomically(path, lambda partial: partial.write_text(text, encoding="utf-8"))


def write_tensors(path: Path, tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> None:
    metadata = {"nacre": json.dumps({"format_version": FORMAT_VERSION, **description})}
    on_host = {name: tensor.detach().contiguous().cpu() for name, tensor in tensors.items()}
    write_atomically(path, lambda partial: save_file(on_host, partial, metadata))


def read_description(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})["nacre"])
        version = description["format_version"]
    except (SafetensorError, KeyError, ValueError) as error:
        raise NacreError(f"{path} is damaged, or was not written by Nacre ({error})") from error
    if version > FORMAT_VERSION:
        raise NacreError(
            f"{path} has format version {version}, but this Nacre reads up to {FORMAT_VERSION}; upgrade it"
        )
    return description


def describe(model: Model, own_backbone: bool) -> dict[str, Any]:
    """All that is needed, besides the tensors, to rebuild the model. `own_backbone`: it lies in BACKBONE_FILE."""
    return {
        "settings": dataclasses.asdict(model.settings),
        "backbone": {"sha256": model.vit.pretrained.digest, "file": BACKBONE_FILE if own_backbone else None},
        "preprocess": dataclasses.asdict(model.preprocess),
        "tasks": list(model.tasks),
    }


def write_model(folder: Path, tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> None:
    """Writes the model, then the summaries that are derived from its description."""
    write_tensors(folder / MODEL_FILE, tensors, description)
    write_summary(folder, description)


def write_summary(folder: Path, description: Mapping[str, Any]) -> None:
    """`model.json`, a readable copy of what `describe` said, and the TensorBoard log."""
    from engine.board import write_events  # only writers wait for TensorBoard's import

    summary = {key: description[key] for key in ("settings", "backbone", "preprocess", "tasks")}
    write_json(folder / "model.json", {"format_version": FORMAT_VERSION, **summary})
    write_events(folder, description["history"])


def write_backbone(folder: Path, pretrained: Pretrained) -> None:
    """Weights that came from a local file travel with the model."""
    write_tensors(folder / BACKBONE_FILE, pretrained.loaded, {})


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    description: dict[str, Any]

    @staticmethod
    def open(folder: Path) -> "SavedModel":
        if not (folder / MODEL_FILE).is_file():
            raise NacreError(f"{folder} holds no {MODEL_FILE}; give the folder of a run that has finished a task")
        return SavedModel(folder, read_description(folder / MODEL_FILE))

    @property
    def settings(self) -> Settings:
        return Settings.from_dict(self.description["settings"])

    @property
    def validation(self) -> float | None:
        return self.description["environment"]["config"].get("validation")

    @property
    def own_backbone(self) -> bool:
        return self.description["backbone"]["file"] is not None

    def pretrained(self, weights: Path | None = None) -> Pretrained:
        """The very weights that the model was trained on: from `weights`, its own folder, or the hub."""
        weights = weights or (self.folder / BACKBONE_FILE if self.own_backbone else None)
        pretrained = load_pretrained(self.settings.backbone, self.settings.image_size, weights)
        if not pretrained.answers_to(self.description["backbone"]["sha256"]):
            source = weights or f"the hub's {pretrained.name}"
            raise NacreError(f"the weights in {source} are not those that {self.folder} was trained on")
        return pretrained

    def tensors(self) -> dict[str, Tensor]:
        tensors = load_file(self.folder / MODEL_FILE)
        if read_description(self.folder / MODEL_FILE) != self.description:
            raise NacreError(f"the run in {self.folder} finished another task while it was being read; try again")
        return tensors
