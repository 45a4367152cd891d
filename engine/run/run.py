"""Carries out a plan: picks up where its folder stands, then has the learner take each remaining task."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from data_shards.files import write_whole
from data_shards.verify import verify
from engine.data.tasks import Task
from engine.errors import NacreError
from engine.methods.registry import method_type
from engine.model.features import TestSet
from engine.model.learner import Learner
from engine.model.model import Clock
from engine.run.checkpoints import Checkpoints
from engine.run.folder import RunFolder, alone_in
from engine.run.plan import Plan
from engine.runtime.device import Runtime
from engine.runtime.world import World
from engine.store.record import Record, TaskRecord
from engine.store.results import results_of, summary_line, task_line

RESOLVED_FILE = "resolved.toml"

type Say = Callable[[str], None]


def run(plan: Plan, world: World) -> dict[str, Any]:
    """Returns the contents of results.json."""
    say: Say = functools.partial(print, flush=True) if world.rank == 0 else lambda _: None
    saved = RunFolder.open(plan.folder, plan.identity, with_progress=False).model
    if len(set(world.collect(saved and saved.digest))) > 1:
        raise NacreError(f"the ranks see different checkpoints in {plan.folder}; put --out on a shared disk")
    if saved and saved.record.finished:
        if plan.weights:
            saved.pretrained(plan.weights)
        if world.rank == 0:
            saved.tensors()
            with suppress(OSError, NacreError), alone_in(plan.folder):  # it may be read-only, or in use
                RunFolder.open(plan.folder, plan.identity).mend()
        say(f"{plan.folder} is finished already")
        record = saved.record
        _recount(plan, record.history, 0, say)
    else:
        runtime = Runtime.choose(plan.hardware, method_type(plan.settings.method).gpu_precision, world)
        with alone_in(plan.folder) if world.rank == 0 else nullcontext():
            record = _learn(plan, runtime, say)
    results = results_of(record)
    say(summary_line(results))
    say(f"the model and results.json are in {plan.folder}")
    return results


def _learn(plan: Plan, runtime: Runtime, say: Say) -> Record:
    leads, shards = runtime.world.rank == 0, plan.sources[0]
    folder = RunFolder.open(plan.folder, plan.identity, with_progress=leads)
    if folder.model and folder.model.record.finished:  # by another process, a moment ago
        return folder.model.record
    if leads:
        folder.mend()
        for source in plan.sources:
            if not source.remote:  # whose samples are checked as they arrive
                verify(source)
    start = folder.model or plan.parent
    done = len(start.record.tasks) if start else 0
    checkpoints = Checkpoints(folder, plan.identity, runtime, plan.checkpoint_seconds)
    upcoming = Task.start(shards, plan.tasks[done], runtime)
    try:
        with checkpoints.watching():
            learner = Learner(plan.settings, runtime, plan.weights, start)
            learner.origin |= plan.origin
            folder.check_backbone(learner.model.vit.pretrained)
            checkpoints.identity = dataclasses.replace(plan.identity, weights=learner.model.vit.pretrained.digest)
            if learner.own_backbone and leads:
                folder.keep_backbone(learner.own_backbone, plan.weights)
            if leads and not (plan.folder / RESOLVED_FILE).exists():
                write_whole(plan.folder / RESOLVED_FILE, plan.resolved.encode(errors="replace"))
            _announce(plan, runtime, say)
            _recount(plan, learner.history, 0, say)
            tests = TestSet(learner.model.method, learner.model.preprocess)
            for n in range(done, len(plan.tasks)):
                task, clock = upcoming, Clock(runtime)
                task.images.wait()
                clock.lap("decode")
                if n + 1 < len(plan.tasks):
                    upcoming = Task.start(shards, plan.tasks[n + 1], runtime)
                inherited = len(plan.parent.record.tasks) if plan.parent else 0
                record = learner.learn_task(task, plan.sources, tests, clock, checkpoints, leads, inherited)
                del task
                checkpoints.keep_model(learner.model.tensors(), record)
                _recount(plan, record.history, n, say)
    finally:
        upcoming.images.cancel()
    return record


def _announce(plan: Plan, runtime: Runtime, say: Say) -> None:
    say(str(plan.sources[0]))
    if plan.validation:
        say("--validation: those test images are held-out training images, and no test split is read")
    method = plan.settings.method + " as published" * plan.settings.as_published
    say(f"{method} on {plan.settings.backbone}, {len(plan.tasks)} task(s), into {plan.folder}")
    say(f"path: {runtime}")


def _recount(plan: Plan, history: list[TaskRecord], start: int, say: Say) -> None:
    for n in range(start, len(history)):
        say(task_line(n + 1, len(plan.tasks), sum(map(len, plan.tasks[: n + 1])), history[n]))
