"""Samples' decoded pixels: cached on the device or the host if they fit the budget, and otherwise streamed."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from data_shards.index import ShardSet
from data_shards.threads import cores
from engine.data.budget import Budget
from engine.data.decoded import decode_samples
from engine.data.preprocess import Preprocess
from engine.runtime.device import Runtime
from nacre_kernels.crop import FIELDS

CPU = torch.device("cpu")
JOB_BYTES = 4 << 20  # decoded bytes per job. Tiny images come in few jobs: their decoding is bound by the GIL
LOOKAHEAD = 4  # batches being decoded or gathered while one is in use


@functools.cache
def _pool(background: bool) -> ThreadPoolExecutor:
    """Decoding ahead uses few threads, so that the training loop seldom waits for the GIL."""
    most = min(cores(), 32)
    return ThreadPoolExecutor(max(1, most // 4) if background else most, "decode")


def in_background[**Arguments, Result](
    work: Callable[Arguments, Result], *args: Arguments.args, **options: Arguments.kwargs
) -> Future[Result]:
    return _pool(background=True).submit(work, *args, **options)


def _jobs(sizes: np.ndarray) -> Iterator[slice]:
    bounds = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // JOB_BYTES, prepend=-1, append=-1))
    return itertools.starmap(slice, itertools.pairwise(bounds.tolist()))


class Images:
    """Starts decoding in the background at once. With `shared`, a node's ranks fill and read one copy."""

    def __init__(
        self, shards: ShardSet, samples: np.ndarray, runtime: Runtime, budget: Budget | None, shared: bool = False
    ) -> None:
        self.shards, self.samples, self.runtime = shards, samples, runtime
        self.sizes = 3 * samples["height"].astype(np.int64) * samples["width"]
        self.offsets = np.cumsum(self.sizes) - self.sizes
        self.cache: Tensor | None = None
        self.pending: list[tuple[slice, Future[None]]] = []

        if shards.remote:
            shards.remote.prefetch(samples)
        world, total = runtime.world, int(self.sizes.sum())
        self.shared = shared and world.launched and max(world.collect(world.local_size)) > 1
        if budget is None:
            place = None
        elif self.shared:
            place = CPU if all(world.collect(budget.take(total, CPU))) else None
        else:
            place = budget.take(total, runtime.device) if world.local_size == 1 or runtime.gpu else None
            place = place or budget.take(total * world.local_size, CPU)
        if place is not None:
            jobs = list(_jobs(self.sizes))
            if self.shared:
                self.cache, jobs = world.node_memory(total), jobs[world.local_rank :: world.local_size]
            else:
                self.cache = torch.empty(total, dtype=torch.uint8, device=place)
            runtime.synchronize()  # the memory's last user may still be queued
            self.pending = [(job, _pool(background=True).submit(self._fill, job)) for job in jobs]

    def __len__(self) -> int:
        return len(self.samples)

    def _decode(self, rows: np.ndarray | slice) -> list[np.ndarray]:
        return decode_samples(self.shards, self.samples[rows])

    def _fill(self, job: slice) -> None:
        assert self.cache is not None
        target = self.cache[self.offsets[job.start] :][: self.sizes[job].sum()]
        with self.runtime.copying():
            if target.is_cuda:
                target.copy_(torch.from_numpy(np.concatenate(self._decode(job))))
            else:
                np.concatenate(self._decode(job), out=target.numpy())

    def wait(self) -> None:
        """Finishes the decoding, on all cores."""
        futures = [_pool(False).submit(self._fill, job) if ahead.cancel() else ahead for job, ahead in self.pending]
        self.pending = [(job, future) for (job, _), future in zip(self.pending, futures, strict=True)]
        for future in futures:
            future.result()
        self.pending = []
        if self.shared:
            self.runtime.world.collect(None)

    def cancel(self) -> None:
        for _, future in self.pending:
            future.cancel()

    def _fetch(self, rows: np.ndarray) -> tuple[np.ndarray, Callable[[], Tensor]]:
        """Starts putting these images together. Returns their offsets, and a function that waits for the pixels."""
        cache = self.cache
        if cache is not None and cache.device == self.runtime.device:
            return self.offsets[rows], lambda: cache
        sizes = self.sizes[rows]
        offsets = np.cumsum(sizes) - sizes
        pixels = torch.empty(int(sizes.sum()), dtype=torch.uint8, pin_memory=self.runtime.gpu)
        target, source = pixels.numpy(), None if cache is None else cache.numpy()

        def fill(job: slice) -> None:
            if source is None:
                images = self._decode(rows[job])
            else:
                images = [source[self.offsets[row] :][: self.sizes[row]] for row in rows[job]]
            np.concatenate(images, out=target[offsets[job.start] :][: sizes[job].sum()])

        futures = [_pool(False).submit(fill, job) for job in _jobs(sizes)]

        def wait() -> Tensor:
            for future in futures:
                future.result()
            return self.runtime.upload(pixels)

        return offsets, wait

    def feed(
        self, batches: Iterable[tuple[np.ndarray, np.ndarray]], preprocess: Preprocess, training: bool
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Takes (rows, table) to (images, the table's further columns), on the device. A table starts with the crop."""
        started = ((table, *self._fetch(rows)) for rows, table in batches)
        queue = deque(itertools.islice(started, LOOKAHEAD))
        while queue:
            table, offsets, pixels = queue.popleft()
            queue.extend(itertools.islice(started, 1))
            table[:, FIELDS.index("offset")] = offsets
            crops, rest = np.hsplit(table, [len(FIELDS)])
            images = preprocess(pixels(), crops, training, self.runtime)
            yield images, self.runtime.upload(torch.from_numpy(rest.copy()))

    def centred(self, batches: Iterable[np.ndarray], preprocess: Preprocess) -> Iterator[Tensor]:
        """These batches of rows as evaluation images."""
        sized = ((rows, self.samples[rows]) for rows in batches)
        tables = ((rows, preprocess.centre_crops(samples["height"], samples["width"])) for rows, samples in sized)
        return (images for images, _ in self.feed(tables, preprocess, training=False))


def padded(rows: np.ndarray, size: int) -> np.ndarray:
    """`rows`, filled up to `size` with the first sample."""
    return np.concatenate([rows, np.zeros(max(0, size - len(rows)), rows.dtype)])
