"""A training run from start to end: plan the tasks, pick up where the folder stands, then learn and evaluate each."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from data_shards.index import ShardSet
from data_shards.verify import verify
from engine import metrics
from engine.backbone.load import Pretrained, full_name, load_pretrained
from engine.checkpoints import Checkpoints
from engine.command import TrainCommand
from engine.data import tasks
from engine.data.tasks import Task
from engine.errors import NacreError
from engine.features import TestSet
from engine.model import Clock, Model, advice_if_out_of_memory, method_type
from engine.results import results_of, summary_line, task_line, versions
from engine.runtime.device import Runtime
from engine.runtime.world import World
from engine.settings import Settings
from engine.storage import BACKBONE_FILE, MODEL_FILE, SavedModel, describe, write_backbone

# What may differ from the run named by --from. Anything else would change the meaning of what that run has learnt.
ADJUSTABLE = ("epochs", "first_epochs", "batch_size", "lr", "weight_decay", "retention", "loss", "seed")


def plan_tasks(command: TrainCommand, classes: tuple[str, ...]) -> list[list[str]]:
    if command.task_classes:
        return tasks.read_task_classes(command.task_classes, classes)
    count = command.tasks or (1 if command.parent else 10 if len(classes) >= 10 else max(1, len(classes) // 2))
    sizes = command.task_sizes or tasks.even_sizes(len(classes), count)
    return tasks.cut(tasks.class_order(classes, command.order_seed), sizes)


class Run:
    def __init__(self, command: TrainCommand, shards: ShardSet, world: World) -> None:
        self.command, self.shards = command, shards
        self.test_shards = [ShardSet.open(folder) for folder in command.test_shards]
        self.parent = SavedModel.open(command.parent) if command.parent else None
        self.inherited: list[list[str]] = self.parent.description["tasks"] if self.parent else []
        self.plan = self.inherited + plan_tasks(command, shards.classes)
        self.settings = self._resolve(command.settings)
        self.runtime = Runtime.choose(command.hardware, method_type(self.settings.method).gpu_precision, world)
        self.speaks = world.rank == 0
        self.own_backbone = bool(command.weights or (self.parent and self.parent.own_backbone))
        self.identity = {
            "plan": self.plan,
            "settings": dataclasses.asdict(self.settings),
            "precision": command.hardware.precision,
            "data": [source.digest for source in (shards, *self.test_shards)],
            "parent": self.parent and _digest(self.parent.description),
        }
        mark = _digest([self.identity, str(command.weights)])[:6]
        name = f"{shards.folder.resolve().name}-{self.settings.method}-{mark}"
        self.folder = command.out or Path("runs", name)
        if self.parent and self.folder.resolve() == self.parent.folder.resolve():
            raise NacreError("--out must differ from --from, which is left untouched")
        self.checkpoints = Checkpoints(self.folder, self.runtime, command.checkpoint_seconds)

    def _resolve(self, settings: Settings) -> Settings:
        settings = dataclasses.replace(settings, backbone=full_name(settings.backbone)).planned_for(len(self.plan))
        if self.parent:
            for name, value in vars(self.parent.settings).items():
                if name not in ADJUSTABLE and getattr(settings, name) != value:
                    raise NacreError(
                        f"--{name.replace('_', '-')} cannot differ from that of --from {self.parent.folder}"
                    )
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

    def _load(self, start: SavedModel | None) -> Model:
        settings, weights = self.settings, self.command.weights
        pretrained: Pretrained = (
            start.pretrained(weights) if start else load_pretrained(settings.backbone, settings.image_size, weights)
        )
        self.checkpoints.claim(self.identity | {"weights": pretrained.digest})
        model = start.load(pretrained, self.runtime, settings) if start else Model(settings, pretrained, self.runtime)
        model.refuse_known([name for task in self.plan[len(model.tasks) :] for name in task])
        kept = (self.folder / MODEL_FILE).exists() and (self.folder / BACKBONE_FILE).exists()
        if self.own_backbone and self.speaks and not kept:
            write_backbone(self.folder, pretrained)
        return model

    def _learn(self, start: SavedModel | None) -> dict[str, Any]:
        if self.speaks:
            for source in (self.shards, *self.test_shards):
                verify(source)
        history: list[dict[str, Any]] = list(start.description["history"]) if start else []
        upcoming = Task.start(self.shards, self.plan[len(history)], self.runtime)
        try:
            model = self._load(start)
            self.say(str(self.shards))
            self.say(
                f"{self.settings.method} on {self.settings.backbone}, {len(self.plan)} task(s), into {self.folder}"
            )
            self.say(f"path: {self.runtime}")
            self._recount(history)
            tests = TestSet(model.method, model.preprocess)
            for n in range(len(history)):
                self._add_tests(tests, n)
            for n in range(len(history), len(self.plan)):
                task = upcoming
                clock = Clock(self.runtime)
                task.images.wait()
                clock.lap("decode")
                if n + 1 < len(self.plan):
                    upcoming = Task.start(self.shards, self.plan[n + 1], self.runtime)
                self._add_tests(tests, n)
                record = model.learn(task, clock, self.checkpoints, self.speaks)
                del task
                with advice_if_out_of_memory("lower --eval-batch-size"):
                    evaluation = metrics.score(tests.confusion(), model.tasks)
                clock.lap("evaluate")
                record |= {key: evaluation[key] for key in ("accuracy", "by_task", "test_images")}
                history = [*history, record | {"seconds": clock.laps}]
                description = self._describe(model, history, evaluation)
                self.checkpoints.keep_model(model.method.state_dict(), description)
                self._recount(history, n)
        finally:
            upcoming.images.cancel()
        return description

    def _add_tests(self, tests: TestSet, task: int) -> None:
        for source in self.test_shards if task < len(self.inherited) else [self.shards]:
            tests.add(source, self.plan[task], sum(map(len, self.plan[:task])))

    def _describe(self, model: Model, history: list[dict[str, Any]], evaluation: dict[str, Any]) -> dict[str, Any]:
        config = {
            "shards": str(self.command.shards or self.shards.folder),
            "from": self.parent and str(self.parent.folder),
            "weights": self.command.weights and str(self.command.weights),
            "tasks": len(self.plan),
            "order_seed": self.command.order_seed,
            "image_size": model.vit.image_size,
            "precision": self.runtime.precision,
            "device": str(self.runtime.device),
            "ranks": self.runtime.world.size,
        }
        return describe(model, self.own_backbone) | {
            "run": self.checkpoints.identity,
            "history": history,
            "evaluation": evaluation,
            "environment": {"config": config, "path": str(self.runtime), "versions": versions()},
        }


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
