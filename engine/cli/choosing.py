"""What `nacre learn` picks for a machine, and how long it expects that to take."""

import time
from collections.abc import Callable

import torch

from data_shards.index import ShardSet
from data_shards.threads import cores
from engine.data.decoded import decode_samples
from engine.methods.schedule import Schedule
from engine.model.model import Model

TINY = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
SMALL = "vit_small_patch16_224.augreg_in21k_ft_in1k"
BASE = "vit_base_patch16_224.augreg_in21k"
STEP_PASSES = 3  # what a training step costs, in forward passes
PROBES = 8  # images that are timed on a CPU


def backbone_for(gpu: bool) -> str:
    """The largest that learns 2,000 photos from a camera in about five minutes."""
    return BASE if gpu else SMALL if cores() >= 4 else TINY


def expected_seconds(model: Model, shards: ShardSet, schedule: Schedule | None) -> float:
    """To learn and test the set, from the time that a few of its images take here."""
    runtime, side, train, test = model.runtime, model.preprocess.size, len(shards.train), len(shards.test)
    batch = runtime.eval_batch_size if runtime.gpu else PROBES
    images = torch.rand(batch, 3, side, side, dtype=runtime.dtype, device=runtime.device)
    samples = shards.train[:: train // PROBES + 1]

    def forward() -> None:
        model.method.features(images)
        runtime.synchronize()

    with torch.no_grad(), runtime.selected():
        passing = _seconds(forward) / batch
    decoding = _seconds(lambda: decode_samples(shards, samples)) / len(samples) / cores()
    passes = 1 + STEP_PASSES * schedule.patches * schedule.epochs if schedule else 0
    return (train + test) * (decoding + passing) + train * passes * passing


def _seconds(work: Callable[[], object]) -> float:
    work()  # the first time also prepares
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(5, 5 * round(seconds / 5))} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"
