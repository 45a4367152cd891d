"""From files and pictures to ranked classes, by the decoder and the crops of training's own evaluation."""

import itertools
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_shards._sources.check import image_file
from data_shards._sources.walk import find_images
from data_shards.decode import decode, to_picture
from data_shards.errors import ShardError
from data_shards.threads import thread_pool
from engine.data.images import padded
from engine.errors import NacreError
from engine.model.features import require_finite
from engine.model.model import Model, advice_if_out_of_memory
from engine.model.sources import PathLike
from nacre_kernels.crop import FIELDS

Input = PathLike | Image.Image | Tensor

LOOKAHEAD = 2  # batches being decoded while one is classified
# Small batches start the overlap early, and on a CPU their activations stay in the cache.
GPU_BATCH, CPU_BATCH = 64, 8


class Score(NamedTuple):
    label: str
    score: float
    probability: float | None = None  # None here and below if the model has no calibration


@dataclass(frozen=True)
class Prediction:
    path: Path | None  # None for a PIL image or a tensor
    top: list[Score]  # best first
    known_score: float | None = None
    known: bool | None = None  # whether the image seems to be of one of the model's classes

    @property
    def label(self) -> str:
        return self.top[0].label


@dataclass(frozen=True)
class Unreadable:
    path: Path
    reason: str

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


_Item = Path | np.ndarray | Unreadable


class _Batch(NamedTuple):
    outcomes: list[Path | Unreadable | None]  # for each item: what its prediction is named, or why it has none
    pixels: np.ndarray  # the good pictures, end to end
    shapes: np.ndarray  # their heights and widths


def classify(model: Model, inputs: Input | Iterable[Input], top: int) -> Generator[Prediction | Unreadable, None, None]:
    """One result per image, in order. Only a few batches of pixels are held at a time."""
    runtime = model.runtime
    size = runtime.hardware.eval_batch_size or (GPU_BATCH if runtime.gpu else CPU_BATCH)
    items = _items(inputs)
    with thread_pool() as pool:
        chunks = itertools.batched(items, size)
        # The pool takes jobs in order, so a batch's pictures are all under way before the job that waits for them.
        started = (pool.submit(_join, chunk, [pool.submit(_read, item) for item in chunk]) for chunk in chunks)
        queue = deque(itertools.islice(started, LOOKAHEAD))
        while queue:
            queue.extend(itertools.islice(started, 1))
            batch = queue.popleft().result()
            ranked = iter(_rank(model, batch, size, top) if len(batch.shapes) else ())
            for outcome in batch.outcomes:
                if isinstance(outcome, Unreadable):
                    yield outcome
                else:
                    yield Prediction(outcome, *next(ranked))


@torch.no_grad()
def _rank(model: Model, batch: _Batch, size: int, top: int) -> list[tuple[list[Score], float | None, bool | None]]:
    runtime, count = model.runtime, len(batch.shapes)
    table = model.preprocess.centre_crops(*batch.shapes.T)
    sizes = 3 * batch.shapes.prod(1)
    table[:, FIELDS.index("offset")] = np.cumsum(sizes) - sizes
    # A GPU picks its kernels, and with them its rounding, by the batch's size: there, every batch is full.
    table = table[padded(np.arange(count), size * runtime.gpu)]
    with (
        runtime.selected(),
        advice_if_out_of_memory("lower --eval-batch-size"),
        torch.compiler.set_stance("force_eager"),
    ):
        pixels = runtime.upload(torch.from_numpy(batch.pixels))
        scores = model.method(model.preprocess(pixels, table, False, runtime))[:count].cpu()
    scores, labels = scores.sort(descending=True, stable=True)  # a tie goes to the first class, as in evaluation
    require_finite(scores[:, 0].sum())
    classes, top = model.classes, min(top, scores.shape[1])
    probabilities, known_scores, known = [[None] * top] * count, [None] * count, [None] * count
    if not model.uncalibrated:
        verdict = model.calibration(scores)
        probabilities = verdict.probabilities[:, :top].tolist()
        known_scores, known = verdict.known_score.tolist(), verdict.known.tolist()
    names = [[classes[label] for label in row] for row in labels[:, :top].tolist()]
    tops = [list(map(Score, *row)) for row in zip(names, scores[:, :top].tolist(), probabilities, strict=True)]
    return list(zip(tops, known_scores, known, strict=True))


def _items(inputs: Input | Iterable[Input]) -> Iterator[_Item]:
    """Pictures in memory are converted at once, because the caller may close or reuse them."""
    for given in [inputs] if isinstance(inputs, str | os.PathLike | Image.Image | Tensor | np.ndarray) else inputs:
        if isinstance(given, Image.Image):
            yield np.asarray(to_picture(given))
        elif isinstance(given, Tensor):
            yield from map(_tensor_pixels, given if given.ndim == 4 else [given])
        elif not isinstance(given, str | os.PathLike):
            raise NacreError(f"cannot classify a {type(given).__name__}; give paths, PIL images or tensors")
        else:
            path = Path(given)
            try:
                found: Sequence[_Item] = find_images(path) if path.is_dir() else [path]
                yield from found or [Unreadable(path, "holds no images")]
            except OSError as error:
                yield Unreadable(path, str(error))


def _tensor_pixels(image: Tensor) -> np.ndarray:
    if image.ndim != 3 or len(image) not in (1, 3) or not image.numel():
        raise NacreError(f"an image tensor must be [3, height, width] or [1, height, width], not {list(image.shape)}")
    if image.dtype != torch.uint8:
        if not image.is_floating_point() or not 0 <= image.min() <= image.max() <= 1:
            raise NacreError("an image tensor must be uint8, or floats from 0 to 1: the learner normalises it itself")
        image = image.detach().float().mul(255).round().byte()
    return np.asarray(to_picture(Image.fromarray(image.expand(3, -1, -1).permute(1, 2, 0).cpu().numpy())))


def _read(item: _Item) -> np.ndarray | Unreadable:
    if not isinstance(item, Path):
        return item
    try:
        with image_file(str(item)) as data:
            return decode(data)
    except ShardError as error:
        return Unreadable(item, str(error))


def _join(items: Sequence[_Item], jobs: Sequence[Future[np.ndarray | Unreadable]]) -> _Batch:
    results = [job.result() for job in jobs]
    pictures = [result for result in results if isinstance(result, np.ndarray)]
    outcomes = [
        result if isinstance(result, Unreadable) else item if isinstance(item, Path) else None
        for item, result in zip(items, results, strict=True)
    ]
    pixels = np.concatenate(pictures, axis=None) if pictures else np.empty(0, np.uint8)
    return _Batch(outcomes, pixels, np.array([picture.shape[:2] for picture in pictures]))
