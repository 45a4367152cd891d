"""A method on its backbone, with the classes that it has learnt so far."""

import dataclasses
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from data_shards.text import some_of
from engine.backbone.load import Pretrained
from engine.backbone.vit import FrozenViT
from engine.data.fingerprints import fingerprints
from engine.data.images import in_background
from engine.data.preprocess import Preprocess
from engine.data.tasks import Task
from engine.errors import NacreError
from engine.heads.calibration import FEWEST, Calibration
from engine.heads.classifier import Classifier
from engine.methods.registry import method_type
from engine.methods.schedule import Schedule
from engine.model.features import joined, training_features
from engine.model.fitting import Fitting
from engine.model.held_out import deal
from engine.model.training import NoCheckpoints, train_task
from engine.runtime.device import Runtime
from engine.settings import Settings
from engine.store import metrics
from engine.store.record import Lesson
from engine.store.saved import CALIBRATION, SEEN


@contextmanager
def _seeded(*seed: int) -> Iterator[None]:
    """Each task draws from its own seed, so it is learnt the same way whichever process or run it comes in."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        yield


@contextmanager
def advice_if_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise NacreError(f"the GPU ran out of memory; {advice}, or lower --cache-gb") from error
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):  # PyTorch has no type for this on a CPU
            raise
        raise NacreError(f"the host ran out of memory; {advice}, or lower --cache-gb") from error


def refuse_known(classes: Iterable[str], tasks: list[list[str]], why: str) -> None:
    if known := sorted(set(classes) & {name for task in tasks for name in task}):
        raise NacreError(f"the model already knows {some_of(known)}; {why}")


class Model:
    def __init__(self, settings: Settings, pretrained: Pretrained, runtime: Runtime) -> None:
        """`settings` must have been through `registry.resolve`."""
        self.runtime = runtime
        self.vit = vit = FrozenViT(pretrained, runtime)
        self.settings = settings
        self.preprocess = Preprocess.named(settings.preprocess, vit.image_size, vit.mean, vit.std)
        self._forget()

    def _forget(self) -> None:
        with _seeded(self.settings.seed), advice_if_out_of_memory("lower the method's sizes"):
            self.method = method_type(self.settings.method)(self.vit, self.settings).to(self.runtime.device)
        self.tasks: list[list[str]] = []  # the classes that each one brought
        self.counts: dict[str, int] = {}  # each class's images, where they are on record
        self.seen = np.empty((0, 2), np.int64)  # each image's fingerprint and class, if the method `revisits`
        self.calibration = Calibration()

    @property
    def classes(self) -> list[str]:
        """In the order of the scores."""
        return [name for task in self.tasks for name in task]

    @property
    def uncalibrated(self) -> str | None:
        """Why it gives no probabilities, if it gives none."""
        if not self.method.revisits:
            return "its method has no calibration"
        if len(self.classes) < 2:
            return "it has one class"
        if 2 * list(self.counts.values()).count(1) > len(self.classes):
            return "most of its classes have one image"
        return None if self.calibration.ready else f"it needs {FEWEST} new images that it can hold out"

    def new_among(self, classes: list[str]) -> list[str]:
        known = set(self.classes)
        return [name for name in classes if name not in known]

    def begin(self, classes: list[str]) -> None:
        self.tasks.append(self.new_among(classes))
        with _seeded(self.settings.seed, len(self.tasks), 1):
            self.method.begin_task(len(classes))
        self.method.to(self.runtime.device)

    def schedule(self) -> Schedule | None:
        """The method's for the current task, as the flags change it."""
        schedule = self.method.schedule()
        schedule = schedule and schedule.overridden(self.settings, first=self.method.task == 0)
        return self.method.hastened(schedule) if schedule and self.settings.fast else schedule

    def next_schedule(self, classes: int, images: int) -> Schedule | None:
        """That of a task of this size, if it came now."""
        self.method.task_sizes.append(classes)
        try:
            return self._schedule_for(classes, images, speaks=False)
        finally:
            self.method.task_sizes.pop()

    def learn(
        self, task: Task, clock: "Clock", checkpoints: NoCheckpoints, speaks: bool, calibrate: bool = False
    ) -> Lesson:
        """Learns one task, whose images have been waited for. Without `calibrate`, an earlier calibration lapses."""
        method, images = self.method, task.images
        hashing = in_background(fingerprints, images.shards, images.samples) if method.revisits else None
        fitting = Fitting(task, self.classes, self.counts, self.runtime)
        self.begin(task.classes)
        schedule = self._schedule_for(len(task.classes), len(task.labels), speaks)
        trace, before, folds = None, None, None
        parameters = sum(parameter.numel() for parameter in method.trainable()) if schedule else 0
        follows = method.task > 0 and method.drifts and method.classifier.follows
        if schedule and (follows or method.surveys):
            with torch.no_grad(), advice_if_out_of_memory("lower --eval-batch-size"):
                before, labels = joined(training_features(method, task, self.preprocess))
                if calibrate:  # features tell how new images will fare only if no step was taken on them
                    folds = deal(before, task.labels)
                    task = dataclasses.replace(task, taught=np.flatnonzero(folds != 0))
                method.survey(*(each[task.taught] if calibrate else each for each in (before, labels)))
            before = before if follows else None
            clock.lap("fit")
        if schedule:
            with advice_if_out_of_memory(f"lower --batch-size ({schedule.batch_size}), raise --accumulate"):
                trace = train_task(method, schedule, task, self.preprocess, checkpoints, speaks)
        clock.lap("train")

        advice = "lower --eval-batch-size" + " or --ridge-width" * ("ridge_width" in method.reads)
        with torch.no_grad(), _seeded(self.settings.seed, len(self.tasks), 2), advice_if_out_of_memory(advice):
            method.end_task(trained=schedule is not None)
            method.freeze()
            batches = training_features(method, task, self.preprocess, progress=speaks and calibrate)
            held_out = fitting.fit(method, batches, before, calibrate and len(self.classes) > 1, folds)
        self.counts = fitting.counts
        if hashing:
            places = fitting.places[task.labels]
            self.seen = np.concatenate([self.seen, np.column_stack([hashing.result(), places])])
        if not calibrate:
            self.calibration = Calibration()
        elif held_out:
            self.calibration.add(*held_out)
        clock.lap("fit")
        return {
            "train_images": len(task.labels),
            "schedule": dataclasses.asdict(schedule) if schedule else None,
            "trace": trace,
            "parameters": parameters,
            "held_out": held_out and self._summary(*held_out),
        }

    def _schedule_for(self, classes: int, images: int, speaks: bool) -> Schedule | None:
        """None if the task takes no steps."""
        schedule, lack = self.schedule(), None
        if not schedule or not schedule.epochs:
            return None
        if classes == 1:
            lack = "one class, which gives no gradient"
        elif images < self.method.fewest_images:
            lack = f"fewer than {self.method.fewest_images} images"
        if lack and speaks:
            print(f"task {len(self.tasks)} has {lack}: fitting its classifier only")
        return None if lack else schedule.for_classes_of(images / classes)

    def _summary(self, scores: Tensor, labels: Tensor) -> metrics.Estimate:
        confusion = Counter(zip(labels.tolist(), scores.argmax(1).tolist(), strict=True))
        return metrics.estimate(metrics.score(confusion, self.tasks))

    def tensors(self) -> dict[str, Tensor]:
        """All that is stored: the method's, and the model's own where it has them."""
        own = {SEEN: torch.from_numpy(self.seen)} if len(self.seen) else {}
        if self.calibration.histogram.any():
            own |= self.calibration.state_dict(prefix=CALIBRATION)
        return self.method.state_dict() | own

    def restore(self, tasks: list[list[str]], counts: Mapping[str, int], stored: Mapping[str, Tensor]) -> None:
        """Makes a new model into the one that learnt `tasks` and had these `tensors()`."""
        for classes in tasks:
            self.begin(classes)
        self.counts, tensors = dict(counts), dict(stored)
        if SEEN in tensors:
            self.seen = tensors.pop(SEEN).numpy().copy()
        sums = {name.removeprefix(CALIBRATION): tensors.pop(name) for name in stored if name.startswith(CALIBRATION)}
        if sums:
            self.calibration.load_state_dict(sums)
            self.calibration.refresh()
        held = self.method.state_dict(keep_vars=True)
        if held.keys() != tensors.keys():
            raise NacreError(f"the saved model does not fit its settings: {sorted(held.keys() ^ tensors.keys())[0]}")
        for name, tensor in held.items():
            # A tensor mapped from a file is not aligned as a new one is, and BLAS would round it differently.
            tensor.data = tensors[name].to(self.runtime.device, copy=True)
        if tasks:
            with torch.no_grad():
                self.method.freeze()
                for classifier in self.classifiers():
                    classifier.refresh()

    def classifiers(self) -> list[Classifier]:
        return [module for module in self.method.modules() if isinstance(module, Classifier)]

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """Learning changes tensors in place, so a copy of them waits on the host."""
        tasks, counts = list(self.tasks), self.counts
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in self.tensors().items()}
        try:
            yield
        except BaseException:
            self._forget()
            self.restore(tasks, counts, tensors)
            raise


class Clock:
    """Seconds per phase."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.last = runtime, time.perf_counter()
        self.laps: dict[str, float] = {}

    def lap(self, phase: str) -> None:
        self.runtime.synchronize()
        now = time.perf_counter()
        self.laps[phase], self.last = round(self.laps.get(phase, 0) + now - self.last, 3), now
