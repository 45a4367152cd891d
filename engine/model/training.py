"""The one training loop."""

import math
import sys
import time
from contextlib import AbstractContextManager, closing, nullcontext

import torch
from torch import Tensor
from tqdm import tqdm

from engine.data.preprocess import Preprocess
from engine.data.tasks import Task
from engine.errors import NacreError
from engine.methods.base import Method
from engine.methods.schedule import Schedule
from engine.model.batches import trunks
from engine.model.step import Stepper
from engine.runtime.log import StepLog
from engine.store.record import Trace
from engine.store.saved import Progress

TRACE_POINTS = 100
GPU_POLL = 32  # steps between two looks at the log


class NoCheckpoints:
    """What the loop asks of a run's `Checkpoints`, for a task that is learnt outside any run."""

    def resumed(self, task: int) -> Progress | None:
        """What an earlier process last gave to `keep` for this task."""
        return None

    def stepping(self) -> AbstractContextManager[None]:
        """The context of the steps, in which a request to stop has to wait for `keep`."""
        return nullcontext()

    def due(self) -> bool:
        """Whether `keep` should be called now. Every rank gets the same answer."""
        return False

    def keep(self, progress: Progress) -> None:
        """Saves the progress; may raise to end the run."""


def train_task(
    method: Method, schedule: Schedule, task: Task, preprocess: Preprocess, checkpoints: NoCheckpoints, speaks: bool
) -> Trace:
    """Takes all of a task's steps, and returns a thinned trace of the loss and the method's gauges.

    A step's batch and rate follow from its number. So resuming takes only the method's tensors, the optimiser's, and
    the log, whose length is the number of steps done.
    """
    runtime, per_epoch = method.vit.runtime, math.ceil(len(task.taught) / schedule.batch_size)
    total, resumed = per_epoch * schedule.epochs, checkpoints.resumed(method.task)
    if resumed:  # before the optimiser is built, as ZeRO keeps its own copy of the parameters
        for name, tensor in _changing(method).items():
            tensor.detach().copy_(resumed.method[name])

    with closing(Stepper(method, schedule)) as stepper, checkpoints.stepping():
        log = StepLog(stepper.columns)
        if resumed:
            log.extend(resumed.log)
            if resumed.optimizer:
                stepper.optimizer.restore(resumed.optimizer)
            runtime.synchronize()
        first = len(log)
        feed = trunks(task, schedule, preprocess, (method.settings.seed, method.task), first, stepper.prepare)
        with _bar(method.task, first, total, speaks) as bar:
            for step in range(first, total):
                began, done = time.perf_counter(), step + 1
                log.append(stepper.step(feed, schedule.lr_at(step // per_epoch, (step % per_epoch + 0.5) / per_epoch)))
                if step == first and speaks and runtime.compiled and (took := time.perf_counter() - began) > 1:
                    bar.write(f"compiled in {took:.0f} s")
                if done < total and (done % GPU_POLL == 0 or not runtime.gpu):
                    with stepper.reading():
                        _check(log.poll(), log, method.task)
                    bar.set_postfix(log.latest("loss", "alpha"), refresh=False)
                    bar.update(done - bar.n)
                    if checkpoints.due():
                        checkpoints.keep(_progress(stepper, log, total))
        checkpoints.keep(_progress(stepper, log, total))
    return log.thinned(TRACE_POINTS)


def _changing(method: Method) -> dict[str, Tensor]:
    """The tensors that steps may change: the classifier is only fitted after them."""
    return {k: v for k, v in method.state_dict(keep_vars=True).items() if not k.startswith("classifier.")}


def _progress(stepper: Stepper, log: StepLog, total: int) -> Progress:
    """Waits for all the steps so far, and refuses them if any has gone wrong."""
    method = stepper.method
    stepper.runtime.synchronize()
    _check(log.flush(), log, method.task)
    return Progress(method.task, log.table(), _changing(method), stepper.optimizer.state() if len(log) < total else {})


def _bar(task: int, first: int, total: int, speaks: bool) -> tqdm:
    """On a terminal. A log gets one line instead."""
    name = f"task {task + 1}"
    bar = tqdm(total=total, initial=first, desc=name, unit="step", leave=False, disable=None if speaks else True)
    if speaks and bar.disable:
        print(
            f"{name}: {total:,} steps" + f", resuming after step {first:,}" * bool(first), file=sys.stderr, flush=True
        )
    return bar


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
