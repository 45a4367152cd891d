"""What a stored file says about itself, besides its tensors."""

from dataclasses import dataclass
from typing import Any, TypedDict

from engine.settings import Settings
from engine.store.metrics import Estimate, Scores

FORMAT_VERSION = 2

type Tasks = list[list[str]]  # each task's class names
type Trace = dict[str, list[Any]]  # `step`, and the means of the loss and the gauges up to each of those steps


class Lesson(TypedDict):
    """How a task was learnt."""

    train_images: int
    schedule: dict[str, Any] | None
    trace: Trace | None
    parameters: int | None  # that its steps trained, if that is on record
    held_out: Estimate | None  # on some of those images, before they were added


class TaskRecord(Lesson):
    """That, and how the model did afterwards."""

    accuracy: float | None  # over all classes so far
    tested_accuracy: float | None  # over those that had test images
    inherited_untested: bool  # classes from an earlier run had none, so there is no `accuracy`
    by_task: list[float | None]
    test_images: int
    test_classes: int
    seconds: dict[str, float]


class Backbone(TypedDict):
    sha256: str
    file: str | None  # its name in the model's folder, if it did not come from the hub


class Environment(TypedDict):
    config: dict[str, Any]  # the flags that are not settings, for results.json
    path: str
    kernels: dict[str, str] | None
    versions: dict[str, str]


@dataclass(frozen=True)
class Identity:
    """Says which run a checkpoint belongs to."""

    settings: dict[str, Any]  # those that the method reads, groups nested
    plan: Tasks
    precision: str  # as asked for, so that "auto" resumes on other hardware
    data: list[str]  # the digests of --shards and --test-shards
    parent: str | None  # the digest of --from
    validation: float | None = None
    weights: str | None = None  # the backbone's hash, once it has been loaded
    begun_in_format: int = FORMAT_VERSION  # which says what the defaults were


@dataclass(frozen=True)
class Record:
    """A model as of its last finished task."""

    settings: dict[str, Any]  # as in `Identity`
    backbone: Backbone
    preprocess: dict[str, Any]
    tasks: Tasks
    history: list[TaskRecord]
    data: list[str]  # the digests of all shards that it has met
    evaluation: Scores
    environment: Environment
    counts: dict[str, int]  # each class's images, where they are on record
    former: dict[str, str]  # what each class that was renamed or merged has become
    run: Identity | None = None  # None for a model saved from Python

    @property
    def classes(self) -> list[str]:
        return [name for task in self.tasks for name in task]

    @property
    def finished(self) -> bool:
        return self.run is None or self.tasks == self.run.plan

    def as_settings(self) -> Settings:
        return Settings(**self.settings)
