"""The Python API, which the commands are built on."""

import dataclasses
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Literal

import numpy as np

from data_shards.files import replacing, why_not_new
from data_shards.index import ShardSet
from data_shards.locate import without_credentials
from data_shards.text import some_of
from engine.backbone.load import load_pretrained
from engine.data.fingerprints import unseen
from engine.data.tasks import Task, class_order, select
from engine.errors import NacreError
from engine.methods.registry import method_type, refuse_unread, resolve, trusted, used
from engine.model.features import TestSet, tested_classes
from engine.model.inference import Input, Prediction, Unreadable, classify
from engine.model.model import Clock, Model, advice_if_out_of_memory, refuse_known
from engine.model.sources import PathLike, Source, as_shards
from engine.model.training import NoCheckpoints
from engine.runtime.device import Runtime
from engine.settings import ORDER_SEED, Hardware, Settings, nest
from engine.store import metrics
from engine.store.record import Backbone, Record, TaskRecord
from engine.store.results import versions
from engine.store.saved import BACKBONE_FILE, SavedModel, write_backbone, write_model


class Evaluation(metrics.Scores):
    split: str  # which of the source's images were scored: "test" or "all"
    unknown_classes: list[str]  # those that had images, but that the model does not know; they are left out


class Learner:
    """A classifier that keeps learning. Start with `Learner.create` or `Learner.load`."""

    def __init__(
        self, settings: Settings, runtime: Runtime, weights: PathLike | None, saved: SavedModel | None = None
    ) -> None:
        file = None if weights is None else Path(weights)
        pretrained = saved.pretrained(file) if saved else load_pretrained(settings.backbone, settings.image_size, file)
        with runtime.selected():
            self.model = Model(settings, pretrained, runtime)
            if saved:
                self.model.restore(saved.record.tasks, saved.record.counts, saved.tensors())
        # Weights that did not come from the hub are saved with the model.
        self.own_backbone = pretrained if file or (saved and saved.record.backbone["file"]) else None
        # What results.json says about where the model came from.
        self.origin: dict[str, Any] = {
            "from": saved and str(saved.folder),
            "weights": file and str(file),
            "order_seed": None,
            "validation": None,
        }
        self.record = dataclasses.replace(saved.record, run=None) if saved else None  # as of the last finished task

    @classmethod
    def create(
        cls,
        settings: Settings = Settings(),
        *,
        hardware: Hardware = Hardware(),
        weights: PathLike | None = None,
        planned_tasks: int = 10,
    ) -> "Learner":
        """A learner that knows no class. `planned_tasks` sizes each task's share of a prompt pool; it is no limit."""
        if planned_tasks < 1:
            raise NacreError(f"planned_tasks must be at least 1, not {planned_tasks}")
        refuse_unread([settings], settings.given())
        return cls(resolve(settings, planned_tasks), runtime_for(settings, hardware), weights)

    @classmethod
    def load(
        cls,
        folder: PathLike,
        *,
        hardware: Hardware = Hardware(),
        weights: PathLike | None = None,
        method: str | None = None,
    ) -> "Learner":
        """The model of a run or of `save`. `weights` is a local copy of its backbone, instead of the download.

        `method`, as "my_package.module:MyMethod", is needed if that is neither Nacre's own nor an entry point.
        """
        saved = SavedModel.open(Path(folder))
        settings = saved.record.as_settings()
        settings = settings.changed({"method": trusted(settings.method, method, folder)})
        return cls(resolve(settings, len(saved.record.tasks)), runtime_for(settings, hardware), weights, saved)

    @property
    def classes(self) -> list[str]:
        """In the order in which they were learnt."""
        return self.model.classes

    @property
    def history(self) -> list[TaskRecord]:
        """A record of each task, as under `tasks` in results.json."""
        return self.record.history if self.record else []

    def learn(
        self,
        source: Source,
        *,
        classes: Sequence[str] | None = None,
        tests: Sequence[Source] = (),
        progress: bool = True,
        calibrate: bool = True,
    ) -> metrics.Scores:
        """Learns the source's classes, or those of them in `classes`, as one task. A failure changes nothing.

        If the method `revisits`, classes may be known, images that it has learnt are left out, and it can `calibrate`.
        Returns the scores on the test images in `source` and, for the other classes, in `tests`.
        """
        if isinstance(tests, str) or not isinstance(tests, Sequence) or isinstance(classes, str):
            raise NacreError("classes and tests each take a list")
        model = self.model
        with model.runtime.selected(), ExitStack() as stack:
            sources = [stack.enter_context(as_shards(each, progress)) for each in (source, *tests)]
            offered = sources[0].classes
            names = class_order(offered, ORDER_SEED) if classes is None else list(dict.fromkeys(classes))
            if missing := [name for name in names if name not in offered]:
                raise NacreError(f"the source has no class {some_of(missing)}")
            if not names:
                raise NacreError("classes is empty")
            fresh = self.unlearnt(sources[0], names)
            present = {offered[label] for label in np.unique(fresh.train["label"])}
            if not (names := [name for name in names if name in present]):
                return self._score_on(sources)
            clock, task = Clock(model.runtime), Task.start(fresh, names, model.runtime)
            stack.callback(task.images.cancel)
            task.images.wait()
            clock.lap("decode")
            self.origin |= {
                "shards": without_credentials(str(source.folder if isinstance(source, ShardSet) else source))
            }
            with model.undone_on_failure():
                test_set = TestSet(model.method, model.preprocess, once=True)
                inherited, calibrate = len(model.tasks), calibrate and model.method.revisits
                record = self.learn_task(
                    task, sources, test_set, clock, NoCheckpoints(), progress, inherited, calibrate
                )
                return record.evaluation

    def unlearnt(self, shards: ShardSet, classes: Sequence[str]) -> ShardSet:
        """With only those training images of `classes` that the model would learn from."""
        model, samples = self.model, select(shards, shards.train, classes)[0]
        if not model.method.revisits:
            refuse_known(classes, model.tasks, f"--method {model.settings.method} takes only new classes")
            return dataclasses.replace(shards, train=samples)
        uncounted = [name for name in classes if name not in model.counts]
        refuse_known(uncounted, model.tasks, "it was stored without their image counts, and so takes only new classes")
        former = self.record.former if self.record else {}
        return dataclasses.replace(shards, train=unseen(shards, samples, model.seen, model.classes, former))

    def learn_task(
        self,
        task: Task,
        sources: Sequence[ShardSet],
        tests: TestSet,
        clock: Clock,
        checkpoints: NoCheckpoints,
        speaks: bool,
        inherited: int,
        calibrate: bool = False,
    ) -> Record:
        """The step that `learn` shares with a run: learn a decoded task, score all classes so far, record both.

        The first `inherited` tasks were learnt with other sources of test images.
        """
        model, runtime = self.model, self.model.runtime
        tests.cover(sources, [*model.tasks, model.new_among(task.classes)])
        lesson = model.learn(task, clock, checkpoints, speaks, calibrate)
        scores = self._score(tests)
        clock.lap("evaluate")
        partial = self._lacks_inherited(scores, inherited)
        entry: TaskRecord = {
            **lesson,
            "accuracy": None if partial else scores["accuracy"],
            "tested_accuracy": scores["accuracy"],
            "inherited_untested": partial,
            "by_task": scores["by_task"],
            "test_images": scores["test_images"],
            "test_classes": len(scores["by_class"]),
            "seconds": clock.laps,
        }
        config = {
            "tasks": len(model.tasks),
            **self.origin,
            "image_size": model.vit.image_size,
            "precision": runtime.precision,
            "device": str(runtime.device),
            "ranks": runtime.world.size,
        }
        self.record = Record(
            settings=nest(used(model.settings)),
            backbone=self._backbone(),
            preprocess=dataclasses.asdict(model.preprocess),
            tasks=list(model.tasks),
            history=[*self.history, entry],
            data=list(dict.fromkeys([*(self.record.data if self.record else ()), *(each.digest for each in sources)])),
            evaluation=scores,
            counts=model.counts,
            former=self.record.former if self.record else {},
            environment={
                "config": config,
                "path": str(runtime),
                "kernels": runtime.choice.record(),
                "versions": versions(),
            },
        )
        return self.record

    def _lacks_inherited(self, scores: metrics.Scores, inherited: int) -> bool:
        """Whether an inherited class has no test image now. One that never had any, beside others, is excused."""
        if self.record is None:
            return False
        excused = self.record.evaluation["untested_classes"] if self.history[-1]["accuracy"] is not None else ()
        earlier = {name for task in self.record.tasks[:inherited] for name in task}.difference(excused)
        return not earlier.isdisjoint(scores["untested_classes"])

    def _backbone(self) -> Backbone:
        return {"sha256": self.model.vit.pretrained.digest, "file": BACKBONE_FILE if self.own_backbone else None}

    def predict(self, images: Input | Iterable[Input], *, top: int = 5) -> list[Prediction]:
        """Classifies files, folders, PIL images and tensors of pixels. A file that cannot be read is an error."""
        predictions = []
        with closing(self.stream(images, top=top)) as results:
            for result in results:
                if isinstance(result, Unreadable):
                    raise NacreError(str(result))
                predictions.append(result)
        return predictions

    def stream(
        self, images: Input | Iterable[Input], *, top: int = 5
    ) -> Generator[Prediction | Unreadable, None, None]:
        """As `predict`, but result by result, and going on past a file that cannot be read."""
        self._require_classes()
        if top < 1:
            raise NacreError(f"top must be at least 1, not {top}")
        return classify(self.model, images, top)

    def evaluate(self, source: Source, *, split: Literal["test", "all"] = "test", progress: bool = True) -> Evaluation:
        """Scores the source's test images, or all its images if it has no test split. Classes match by name."""
        self._require_classes()
        if split not in ("test", "all"):
            raise NacreError(f'split must be "test" or "all", not {split!r}')
        with self.model.runtime.selected(), as_shards(source, progress) as shards:
            if split == "all" or not len(shards.test):
                split, shards = "all", dataclasses.replace(shards, test=np.concatenate([shards.train, shards.test]))
            present = tested_classes(shards)
            if present.isdisjoint(self.classes):
                raise NacreError(
                    f"the model knows none of the classes to be scored ({some_of(sorted(present))}); "
                    f"it knows {some_of(self.classes)}"
                )
            return {**self._score_on([shards]), "split": split, "unknown_classes": sorted(present - set(self.classes))}

    def save(self, folder: PathLike) -> None:
        """Writes the files of a run into a new or empty folder, which appears whole or not at all."""
        self._require_classes()
        assert self.record
        if reason := why_not_new(Path(folder)):
            raise NacreError(reason)
        record = dataclasses.replace(self.record, backbone=self._backbone())
        with replacing(Path(folder).resolve()) as staged, self.model.runtime.selected():
            if self.own_backbone:
                write_backbone(staged, self.own_backbone)
            write_model(staged, self.model.tensors(), record)

    def _score_on(self, sources: Sequence[ShardSet]) -> metrics.Scores:
        tests = TestSet(self.model.method, self.model.preprocess, once=True)
        tests.cover(sources, self.model.tasks)
        return self._score(tests)

    def _score(self, tests: TestSet) -> metrics.Scores:
        with advice_if_out_of_memory("lower --eval-batch-size"):
            return metrics.score(tests.confusion(), self.model.tasks)

    def _require_classes(self) -> None:
        if not self.model.tasks:
            raise NacreError("this learner knows no class yet; call learn first")


def runtime_for(settings: Settings, hardware: Hardware) -> Runtime:
    return Runtime.choose(hardware, method_type(settings.method).gpu_precision)
