"""What each step trains on: which images, cropped how, and what is frozen about them."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor

from engine.data.images import padded
from engine.data.preprocess import Preprocess
from engine.data.tasks import Task
from engine.methods.schedule import Schedule


def batches(
    task: Task, schedule: Schedule, preprocess: Preprocess, seed: tuple[int, int], first_step: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """This rank's (rows, table) for each part of each step. All that is random depends on `seed` and the epoch."""
    runtime, samples = task.images.runtime, task.images.samples
    parts, count = runtime.hardware.accumulate, len(task.taught)
    batch = min(schedule.batch_size, count)
    # A compiled step keeps the scheduled size even on a smaller task, and so is not compiled again.
    size = math.ceil((schedule.batch_size if runtime.compiled else batch) / (runtime.world.size * parts))
    first_epoch, skipped = divmod(first_step, math.ceil(count / batch))
    for epoch in range(first_epoch, schedule.epochs):
        random = np.random.default_rng([*seed, epoch])
        order = task.taught[random.permutation(count)]
        sides = samples["height"], samples["width"]
        crops = preprocess.random_crops(*sides, random, schedule.flip, schedule.smallest_crop)
        keys = random.integers(2**32, size=len(samples))
        for start in range(skipped * batch if epoch == first_epoch else 0, count, batch):
            chosen = order[start : start + batch]
            for part in range(parts):
                real = runtime.world.share(chosen, size, part, parts)
                rows = padded(real, size if runtime.graphed or runtime.compiled else 1)
                global_size = len(chosen) * (np.arange(len(rows)) < len(real))
                yield rows, np.column_stack([crops[rows], task.labels[rows], global_size, keys[rows]])


def trunks(
    task: Task, schedule: Schedule, preprocess: Preprocess, seed: tuple[int, int], first_step: int,
    trunk: Callable[[Tensor, Tensor], Sequence[Tensor]],
) -> Iterator[Sequence[Tensor]]:  # fmt: skip
    """`trunk(images, packed targets)` for each part of each step. It is kept for later epochs that show the same view.

    Whole batches come round again, not single images. So each rank needs only what it has computed itself, and a part
    that is computed again, for want of room or after a resume, has the very same values.
    """
    runtime, views = task.images.runtime, min(schedule.views or schedule.epochs, schedule.epochs)
    if views == schedule.epochs:
        for part in task.images.feed(batches(task, schedule, preprocess, seed, first_step), preprocess, True):
            yield trunk(*part)
        return
    once, copies = dataclasses.replace(schedule, epochs=views), 1 if runtime.gpu else runtime.world.local_size
    start = first_step % (views * math.ceil(len(task.taught) / schedule.batch_size))
    kept: dict[int, list[Tensor]] = {}
    while True:
        parts = dict(enumerate(batches(task, once, preprocess, seed, start), start * runtime.hardware.accumulate))
        fresh = task.images.feed([part for n, part in parts.items() if n not in kept], preprocess, True)
        for n in parts:
            tensors = kept[n] if n in kept else trunk(*next(fresh))
            if n not in kept and task.budget.take(copies * sum(tensor.nbytes for tensor in tensors), runtime.device):
                kept[n] = [tensor.clone() for tensor in tensors]  # a graph's outputs are overwritten
            yield tensors
        start = 0
