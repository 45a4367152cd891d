"""A training run from start to end: plan the tasks, pick up where the folder stands, then learn and evaluate each."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from data_shards.index import ShardSet
from data_shards.locate import open_shards, without_credentials
from data_shards.verify import verify
from engine.backbone.load import full_name
from engine.checkpoints import Checkpoints
from engine.command import TrainCommand
from engine.data import tasks
from engine.data.tasks import Task
from engine.data.validation import held_out
from engine.errors import NacreError
from engine.features import TestSet, tested_classes
from engine.learner import Learner
from engine.model import Clock, method_type, refuse_known
from engine.results import flags_of, results_of, summary_line, task_line
from engine.runtime.device import Runtime
from engine.runtime.world import World
from engine.settings import Settings
from engine.storage import BACKBONE_FILE, MODEL_FILE, SavedModel, write_backbone

# What may differ from the run named by --from. Anything else would change the meaning of what that run has learnt.
ADJUSTABLE = ("epochs", "first-epochs", "batch-size", "lr", "weight-decay", "retention", "loss", "seed", "fast")


def plan_tasks(command: TrainCommand, classes: tuple[str, ...]) -> list[list[str]]:
    if command.task_classes:
        return tasks.read_task_classes(command.task_classes, classes)
    count = command.tasks or (1 if command.parent else 10 if len(classes) >= 10 else max(1, len(classes) // 2))
    sizes = command.task_sizes or tasks.even_sizes(len(classes), count)
    return tasks.cut(tasks.class_order(classes, command.order_seed), sizes)


class Run:
    def __init__(self, command: TrainCommand, shards: ShardSet, world: World) -> None:
        self.command = command
        self.parent = SavedModel.open(command.parent) if command.parent else None
        self.sources = [shards, *map(open_shards, command.test_shards)]
        if command.validation:
            if self.parent and command.test_shards and self.parent.validation != command.validation:
                raise NacreError(
                    f"--from {self.parent.folder} was not trained with --validation {command.validation}, so it may "
                    "have seen the images that would be held out of --test-shards; leave --test-shards out"
                )
            self.sources = [held_out(source, command.validation) for source in self.sources]
        self.shards = self.sources[0]
        inherited: list[list[str]] = self.parent.description["tasks"] if self.parent else []
        added = plan_tasks(command, shards.classes)
        refuse_known((name for task in added for name in task), inherited)
        self.plan = inherited + added
        for source in self.sources[1:]:
            if tested_classes(source).isdisjoint(name for task in self.plan for name in task):
                raise NacreError(f"--test-shards {source.folder} has no test image of any of the model's classes")
        self.settings = self._resolve(command.settings)
        method = method_type(self.settings.method)
        method.refuse_unused(command.settings, self.parent.settings if self.parent else Settings())
        if (self.settings.pectp.only_task or 0) > len(self.plan):
            raise NacreError(f"--pectp.only-task is beyond the last of the {len(self.plan)} tasks")
        self.runtime = Runtime.choose(command.hardware, method.gpu_precision, world)
        self.speaks = world.rank == 0
        settings = dataclasses.asdict(self.settings)
        options = {"fast": settings.pop("fast"), "validation": command.validation}
        self.identity = {name: value for name, value in options.items() if value} | {  # see `checkpoints.OPTIONS`
            "plan": self.plan,
            "settings": settings,
            "precision": command.hardware.precision,
            "data": [source.digest for source in self.sources],
            "parent": self.parent and _digest(self.parent.description),
        }
        mark = _digest([self.identity, str(command.weights)])[:6]
        name = f"{shards.name}-{self.settings.method}-{mark}"
        self.folder = command.out or Path("runs", name)
        if self.parent and self.folder.resolve().is_relative_to(self.parent.folder.resolve()):
            raise NacreError(f"--out must lie outside --from {self.parent.folder}, which is left untouched")
        self.checkpoints = Checkpoints(self.folder, self.runtime, command.checkpoint_seconds)

    def _resolve(self, settings: Settings) -> Settings:
        settings = dataclasses.replace(settings, backbone=full_name(settings.backbone)).planned_for(len(self.plan))
        if self.parent:
            wanted = flags_of(dataclasses.asdict(settings))
            for flag, value in flags_of(dataclasses.asdict(self.parent.settings)).items():
                if flag.partition(".")[0] not in ADJUSTABLE and wanted[flag] != value:
                    raise NacreError(f"--{flag} must stay {value}, as in --from {self.parent.folder}")
        return settings

    def say(self, line: str) -> None:
        if self.speaks:
            print(line, flush=True)

    def __call__(self) -> dict[str, Any]:
        """Returns the contents of results.json."""
        with self.checkpoints.held():
            self.checkpoints.claim(self.identity)
            saved = SavedModel.open(self.folder) if (self.folder / MODEL_FILE).exists() else None
            if len(set(self.runtime.world.collect(saved and len(saved.description["tasks"])))) > 1:
                raise NacreError(f"the ranks see different checkpoints in {self.folder}; put --out on a shared disk")
            if saved:
                self.checkpoints.mend(saved.description)
            if saved and saved.description["tasks"] == self.plan:
                if self.command.weights:
                    saved.pretrained(self.command.weights)
                self.say(f"{self.folder} is finished already")
                description = saved.description
                self._recount(description["history"])
            else:
                description = self._learn(saved or self.parent)
        results = results_of(description)
        self.say(summary_line(results))
        self.say(f"the model and results.json are in {self.folder}")
        return results

    def _recount(self, history: list[dict[str, Any]], start: int = 0) -> None:
        for n in range(start, len(history)):
            self.say(task_line(n + 1, len(self.plan), sum(map(len, self.plan[: n + 1])), history[n]))

    def _load(self, start: SavedModel | None) -> Learner:
        learner = Learner(self.settings, self.runtime, self.command.weights, start)
        pretrained = learner.model.vit.pretrained
        held = self.checkpoints.claim(self.identity, pretrained)
        kept = held == {pretrained.digest} and (self.folder / BACKBONE_FILE).exists()
        if learner.own_backbone and self.speaks and not kept:
            write_backbone(self.folder, learner.own_backbone)
        learner.origin |= {
            "shards": without_credentials(self.command.shards or str(self.shards.folder)),
            "recipe": self.command.recipe,
            "from": self.parent and str(self.parent.folder),
            "tasks": len(self.plan),
            "order_seed": self.command.order_seed,
            "validation": self.command.validation,
        }
        return learner

    def _learn(self, start: SavedModel | None) -> dict[str, Any]:
        if self.speaks:
            for source in self.sources:
                verify(source)
        done = len(start.description["tasks"]) if start else 0
        upcoming = Task.start(self.shards, self.plan[done], self.runtime)
        try:
            learner = self._load(start)
            self.say(str(self.shards))
            if self.command.validation:
                self.say("--validation: those test images are held-out training images, and no test split is read")
            self.say(
                f"{self.settings.method} on {self.settings.backbone}, {len(self.plan)} task(s), into {self.folder}"
            )
            self.say(f"path: {self.runtime}")
            self._recount(learner.history)
            tests = TestSet(learner.model.method, learner.model.preprocess)
            for n in range(done, len(self.plan)):
                task = upcoming
                clock = Clock(self.runtime)
                task.images.wait()
                clock.lap("decode")
                if n + 1 < len(self.plan):
                    upcoming = Task.start(self.shards, self.plan[n + 1], self.runtime)
                learner.learn_task(task, self.sources, tests, clock, self.checkpoints, self.speaks)
                del task
                description = learner.description | {"run": self.checkpoints.identity}
                self.checkpoints.keep_model(learner.model.method.state_dict(), description)
                self._recount(learner.history, n)
        finally:
            upcoming.images.cancel()
        return description


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
