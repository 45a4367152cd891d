"""The one training loop."""

import math
import time
from contextlib import closing

import torch
from torch import Tensor
from tqdm import tqdm

from engine.batches import trunks
from engine.data.preprocess import Preprocess
from engine.data.tasks import Task
from engine.errors import NacreError
from engine.methods.base import Method
from engine.methods.schedule import Schedule
from engine.runtime.log import StepLog
from engine.runtime.step import Stepper

TRACE_POINTS = 100


class Supervisor:
    """Lets a run pause and resume a task. This base class does neither."""

    def resume(self, task: int) -> dict[str, Tensor] | None:
        """The progress last given to `keep` for this task."""
        return None

    def stepping(self, active: bool) -> None:
        """Called around the steps, during which a request to stop has to wait for `keep`."""

    def due(self) -> bool:
        """Whether `keep` should be called now. Every rank gets the same answer."""
        return False

    def keep(self, task: int, progress: dict[str, Tensor]) -> None:
        """Saves the progress; may raise to end the run."""


def train_task(
    method: Method, schedule: Schedule, task: Task, preprocess: Preprocess, supervisor: Supervisor, progress: bool
) -> dict[str, list[float | None]]:
    """Takes all of a task's steps, and returns a thinned trace of the loss and the method's gauges."""
    runtime, number = method.vit.runtime, method.task
    per_epoch = math.ceil(len(task.labels) / schedule.batch_size)
    total = per_epoch * schedule.epochs
    learnt = {k: v for k, v in method.state_dict(keep_vars=True).items() if not k.startswith("classifier.")}

    saved = supervisor.resume(number)
    if saved:  # before the optimiser is built, as ZeRO keeps its own copy of the parameters
        for name, tensor in learnt.items():
            tensor.detach().copy_(saved[f"method.{name}"])

    with closing(Stepper(method, schedule)) as stepper:
        log = StepLog(stepper.columns)
        if saved:
            log.extend(saved["log"])
            if len(log) < total:
                stepper.optimizer.restore({k.removeprefix("optimizer."): v for k, v in saved.items()})
            runtime.synchronize()

        def keep(done: int) -> None:
            runtime.synchronize()
            _check(log.flush(), log, number)
            state = {f"optimizer.{k}": v for k, v in stepper.optimizer.state().items()} if done < total else {}
            supervisor.keep(number, {"log": log.table(), **state, **{f"method.{k}": v for k, v in learnt.items()}})

        first = len(log)
        feed = trunks(task, schedule, preprocess, (method.settings.seed, number), first, stepper.prepare)
        interval = 32 if runtime.gpu else 1
        bar = tqdm(
            total=total, initial=first, desc=f"task {number + 1}", unit="step", leave=False, disable=not progress
        )
        supervisor.stepping(True)
        with bar:
            for step in range(first, total):
                began = time.perf_counter()
                log.append(stepper.step(feed, schedule.lr_at(step // per_epoch)))
                if step == first and progress and runtime.compiled and (took := time.perf_counter() - began) > 1:
                    bar.write(f"compiled in {took:.0f} s")
                if (step + 1) % interval == 0 and step + 1 < total:
                    with stepper.reading():
                        _check(log.poll(), log, number)
                    bar.set_postfix(log.latest("loss", "alpha"), refresh=False)
                    bar.update(step + 1 - bar.n)
                    if supervisor.due():
                        keep(step + 1)
        keep(total)
        supervisor.stepping(False)
    return log.thinned(TRACE_POINTS)


def _check(rows: Tensor, log: StepLog, task: int) -> None:
    """`rows` are the log's newest. With a loss scale, a gradient that overflows only skips its step."""
    loss, norm, scale = rows[:, :3].T
    broken = ~loss.isfinite() | (~norm.isfinite() & (scale <= 1))
    if broken.any():
        row = int(torch.nonzero(broken)[0])
        what = "gradient" if loss[row].isfinite() else "loss"
        raise NacreError(
            f"the {what} is not finite at step {len(log) - len(rows) + row + 1} of task {task + 1}; "
            "lower --lr, or try another --precision"
        )
