"""A run's folder: whose it is, and how far that run has come. Nothing in it that is not Nacre's is ever replaced."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from data_shards.files import locked
from engine.backbone.load import Pretrained
from engine.errors import NacreError
from engine.settings import Settings, flag, flatten
from engine.store import files
from engine.store.record import Identity
from engine.store.results import RESULTS_FILE
from engine.store.saved import (
    BACKBONE_FILE,
    EVENTS_FILE,
    MODEL_FILE,
    PROGRESS_FILE,
    SUMMARY_FILE,
    Progress,
    SavedModel,
    read_progress,
    write_backbone,
    write_summaries,
)

OPENING = b'{"format_version"'  # of both JSON files, apart from white space


def identity_in(folder: Path) -> Identity | None:
    """Of the run that the folder holds, if it holds any."""
    if (folder / MODEL_FILE).exists():
        return SavedModel.open(folder).record.run
    return read_progress(folder)[0] if (folder / PROGRESS_FILE).exists() else None


@contextlib.contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(folder, wait=False))
        except BlockingIOError:
            raise NacreError(f"another run is using {folder}; wait for it, or give another --out") from None
        yield


@dataclass(frozen=True)
class RunFolder:
    """As it was found."""

    path: Path
    model: SavedModel | None  # the finished tasks
    progress: Progress | None  # the steps taken on the next one
    hashes: set[str]  # of the backbone, in those two

    @staticmethod
    def open(path: Path, identity: Identity, with_progress: bool = True) -> "RunFolder":
        """Refuses the folder of any other run."""
        model = SavedModel.open(path) if (path / MODEL_FILE).exists() else None
        held, progress = [model.record.run] if model else [], None
        if with_progress and (path / PROGRESS_FILE).exists():
            owner, progress = read_progress(path)
            held.append(owner)
        for other in held:
            if difference := _difference(other, identity) if other else "it is a saved model":
                raise NacreError(f"{path} holds another run ({difference}); give another --out")
        return RunFolder(path, model, progress, {other.weights for other in held if other and other.weights})

    def mend(self) -> None:
        """Refuses to go on beside a stranger's files, and does what a crash after the model was written left undone."""
        for path in filter(Path.exists, (self.path / name for name in (RESULTS_FILE, SUMMARY_FILE, EVENTS_FILE))):
            if not self.model:
                raise NacreError(f"{self.path} has a {path.name} but no {MODEL_FILE}; give another --out")
            if path.suffix == ".json" and not OPENING.startswith(
                b"".join(path.read_bytes()[:200].split())[: len(OPENING)]
            ):
                raise NacreError(f"{path} was not written by Nacre; move it away, or give another --out")
        if self.model:
            if self.progress and self.progress.task < len(self.model.record.tasks):
                (self.path / PROGRESS_FILE).unlink()
            if not all(self._sums_up(self.path / name) for name in (RESULTS_FILE, SUMMARY_FILE)):
                write_summaries(self.path, self.model.record)

    def _sums_up(self, path: Path) -> bool:
        """Whether a JSON file is whole, and as far on as the model."""
        try:
            return self.model is not None and len(json.loads(path.read_bytes())["tasks"]) == len(
                self.model.record.tasks
            )
        except (FileNotFoundError, ValueError, KeyError):
            return False

    def check_backbone(self, pretrained: Pretrained) -> None:
        if not all(map(pretrained.answers_to, self.hashes)):
            raise NacreError(f"{self.path} holds another run (the backbone's weights differ); give another --out")

    def keep_backbone(self, pretrained: Pretrained, source: Path | None) -> None:
        """Puts weights that came from the file `source` beside the model, unless they are there."""
        path = self.path / BACKBONE_FILE
        if path.exists():
            if (source and path.samefile(source)) or self.hashes == {pretrained.digest}:
                return
            try:
                files.read(path, tensors=False)
            except NacreError:
                raise NacreError(f"{path} was not written by Nacre; move it away, or give another --out") from None
        write_backbone(self.path, pretrained)


def _difference(held: Identity, wanted: Identity) -> str | None:
    """Names the first thing that differs. A setting that is newer than the run counts as its default there."""
    old, new = Settings(**held.settings).flat(), flatten(wanted.settings)
    old |= {"precision": held.precision, "validation": held.validation}
    for name, value in (new | {"precision": wanted.precision, "validation": wanted.validation}).items():
        if name in old and old[name] != json.loads(json.dumps(value)):
            return f"{flag(name)} was {old[name]}, and is now {value}"
    wholes = {"data": "the shards differ", "parent": "--from differs", "plan": "the tasks or the class order differ"}
    return next((words for key, words in wholes.items() if getattr(held, key) != getattr(wanted, key)), None)
