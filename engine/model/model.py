"""A method on its backbone, with the classes that it has learnt so far."""

import dataclasses
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from engine.backbone.load import Pretrained
from engine.backbone.vit import FrozenViT
from engine.data.preprocess import Preprocess
from engine.data.tasks import Task
from engine.errors import NacreError
from engine.heads.classifier import Classifier
from engine.methods.registry import method_type
from engine.methods.schedule import Schedule
from engine.model.features import training_features
from engine.model.training import NoCheckpoints, train_task
from engine.runtime.device import Runtime
from engine.settings import Settings
from engine.store.record import Lesson
from engine.store.results import some_of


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


def refuse_known(classes: Iterable[str], tasks: list[list[str]]) -> None:
    if known := sorted(set(classes) & {name for task in tasks for name in task}):
        raise NacreError(f"the model already knows {some_of(known)}; add only new classes")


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
        self.tasks: list[list[str]] = []

    @property
    def classes(self) -> list[str]:
        """In the order of the scores."""
        return [name for task in self.tasks for name in task]

    def begin(self, classes: list[str]) -> None:
        self.tasks.append(classes)
        with _seeded(self.settings.seed, len(self.tasks), 1):
            self.method.begin_task(len(classes))
        self.method.to(self.runtime.device)

    def schedule(self) -> Schedule | None:
        """The method's for the current task, as the flags change it."""
        schedule = self.method.schedule()
        schedule = schedule and schedule.overridden(self.settings, first=self.method.task == 0)
        return self.method.hastened(schedule) if schedule and self.settings.fast else schedule

    def learn(self, task: Task, clock: "Clock", checkpoints: NoCheckpoints, speaks: bool) -> Lesson:
        """Learns one task, whose images have been waited for."""
        method = self.method
        self.begin(task.classes)
        schedule, lack = self.schedule(), None
        schedule = schedule and schedule.for_classes_of(len(task.labels) / len(task.classes))
        if len(task.classes) == 1:
            lack = "one class, which gives no gradient"
        elif len(task.labels) < method.fewest_images:
            lack = f"fewer than {method.fewest_images} images"
        if schedule and schedule.epochs and lack and speaks:
            print(f"task {len(self.tasks)} has {lack}: fitting its classifier only")
        if schedule and (lack or schedule.epochs == 0):
            schedule = None
        trace, before = None, None
        follows = method.task > 0 and method.drifts and method.classifier.follows
        if schedule and (follows or method.surveys):
            with torch.no_grad(), advice_if_out_of_memory("lower --eval-batch-size"):
                before, labels = map(torch.cat, zip(*training_features(method, task, self.preprocess), strict=True))
                method.survey(before, labels)
            before = before if follows else None
            clock.lap("fit")
        if schedule:
            with advice_if_out_of_memory(f"lower --batch-size ({schedule.batch_size}), raise --accumulate"):
                trace = train_task(method, schedule, task, self.preprocess, checkpoints, speaks)
        clock.lap("train")

        with torch.no_grad(), _seeded(self.settings.seed, len(self.tasks), 2):
            method.end_task(trained=schedule is not None)
            method.freeze()
            with advice_if_out_of_memory(
                "lower --eval-batch-size" + " or --ridge-width" * ("ridge_width" in method.reads)
            ):
                self._fit(task, before)
        clock.lap("fit")
        return {
            "train_images": len(task.labels),
            "schedule": dataclasses.asdict(schedule) if schedule else None,
            "trace": trace,
        }

    def _fit(self, task: Task, before: Tensor | None) -> None:
        """`before` are the task's features as they were before its steps, if the classifier is to follow them."""
        batches: Iterable[tuple[Tensor, Tensor]] = training_features(self.method, task, self.preprocess)
        if before is not None:
            after, labels = map(torch.cat, zip(*batches, strict=True))
            self.method.classifier.follow(before, after)
            batches = zip(*(each.split(self.runtime.eval_batch_size) for each in (after, labels)), strict=True)
        self.method.fit(batches, self.runtime.upload(torch.from_numpy(np.bincount(task.labels))))

    def restore(self, tasks: list[list[str]], tensors: Mapping[str, Tensor]) -> None:
        """Makes a new model into the one that learnt `tasks` and had this `method.state_dict()`."""
        for classes in tasks:
            self.begin(classes)
        held = self.method.state_dict(keep_vars=True)
        if held.keys() != tensors.keys():
            raise NacreError(f"the saved model does not fit its settings: {sorted(held.keys() ^ tensors.keys())[0]}")
        for name, tensor in held.items():
            # A tensor mapped from a file is not aligned as a new one is, and BLAS would round it differently.
            tensor.data = tensors[name].to(self.runtime.device, copy=True)
        if tasks:
            with torch.no_grad():
                self.method.freeze()
                for classifier in self.method.modules():
                    if isinstance(classifier, Classifier):
                        classifier.refresh()

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """Learning changes tensors in place, so a copy of them waits on the host."""
        tasks = list(self.tasks)
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in self.method.state_dict().items()}
        try:
            yield
        except BaseException:
            self._forget()
            self.restore(tasks, tensors)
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
