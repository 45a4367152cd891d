"""Class order, task splits, augmentation, dropout and metrics."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from engine.backbone.adapter import survivors
from engine.data.preprocess import Preprocess
from engine.data.tasks import class_order, cut, even_sizes
from engine.methods.schedule import Schedule
from engine.store import metrics
from nacre_kernels.crop import FIELDS

PREPROCESS = Preprocess.named("pilot", 224, [], [])


def crops(height, width, count, seed=0):
    table = PREPROCESS.random_crops(
        np.full(count, height), np.full(count, width), np.random.default_rng(seed), flip=True
    )
    return dict(zip(FIELDS, table.T, strict=True))


def test_the_papers_class_order():
    assert class_order([f"{n:02}" for n in reversed(range(100))], 1993)[:5] == ["68", "56", "78", "08", "23"]
    assert class_order(["9", "10", "1"], None) == ["1", "10", "9"]


@given(st.integers(1, 300), st.integers(1, 300))
def test_tasks_cover_each_class_once(tasks, extra):
    names = [str(n) for n in range(tasks + extra - 1)]
    sizes = even_sizes(len(names), tasks)
    assert [name for task in cut(names, sizes) for name in task] == names
    assert len(sizes) == tasks
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] - sizes[-1] <= 1


@given(st.integers(1, 10_000), st.integers(1, 10_000), st.integers(0, 99))
def test_a_random_crop_lies_inside_its_image(height, width, seed):
    box = crops(height, width, 20, seed)
    for start, size, limit in (("top", "height", height), ("left", "width", width)):
        assert (box[start] >= 0).all()
        assert (box[size] >= 1).all()
        assert (box[start] + box[size] <= limit).all()


@pytest.mark.parametrize("shape", [(32, 32), (375, 500), (20, 300)])
def test_random_crops_are_distributed_as_torchvisions(shape):
    torch.manual_seed(0)
    image = torch.empty(3, *shape)
    theirs = np.array([RandomResizedCrop.get_params(image, [0.05, 1], [3 / 4, 4 / 3]) for _ in range(3000)])
    ours = crops(*shape, 3000)
    for name, values in zip(("top", "left", "height", "width"), theirs.T, strict=True):
        assert ks_2samp(ours[name], values, method="asymp").pvalue > 0.001, name
    assert ours["flip"].mean() == pytest.approx(0.5, abs=0.03)


def test_dropout_drops_a_tenth_and_follows_the_image():
    keys = torch.arange(64)
    mask = survivors(keys, 197).float()
    assert mask.mean() == pytest.approx(0.9, abs=0.002)
    assert torch.equal(survivors(keys[5:6], 197)[0], mask[5].bool())
    for axis in range(3):  # neighbours are independent
        assert (mask * mask.roll(1, axis)).mean() == pytest.approx(0.81, abs=0.003)


def test_the_rate_follows_pytorchs_cosine_schedule():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 7)
    for epoch in range(7):
        assert Schedule(7, 1, 0.01).lr_at(epoch) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_accuracy_counts_images_and_skips_classes_without_any():
    score = metrics.score(Counter({(0, 0): 3, (0, 1): 1, (1, 1): 1, (1, 2): 5}), [["a"], ["b"], ["c"]])
    assert score["accuracy"] == 40
    assert score["by_task"] == [75, pytest.approx(100 / 6), None]
    assert score["most_confused"][0] == {"true": "b", "predicted": "c", "images": 5}


def test_forgetting():
    assert metrics.forgetting([[90], [95, 80], [70, 85, 10]]) == 12.5
    assert metrics.forgetting([[90]]) is None
