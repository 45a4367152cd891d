"""Accuracy with real weights on a part of CIFAR-100."""

import pytest

from bench.datasets import write_cifar100
from data_shards.pack import pack
from engine.train import main
from tests.commands import read_results

TINY = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
BASE = "vit_base_patch16_224.augreg_in21k"


@pytest.fixture(scope="module")
def twenty_classes(real_data, tmp_path_factory):
    root = tmp_path_factory.mktemp("cifar")
    return pack(write_cifar100(real_data, root / "folder", 20, 30, 20), root / "shards", progress=False).folder


def run(shards, out, *flags):
    fixed = ["--shards", shards, "--out", out, "--tasks", 4, "--preprocess", "pilot", "--device", "cpu"]
    main([str(flag) for flag in (*fixed, *flags)])
    return read_results(out)


# Computed with timm and torchvision alone.
@pytest.mark.parametrize(
    ("backbone", "curve"),
    [(TINY, [83.0, 82.5, 78.33, 76.75]), (BASE, [100.0, 93.0, 91.33, 92.0])],
    ids=["tiny", "base"],
)
def test_simplecil_gives_the_reference_curve(twenty_classes, tmp_path, backbone, curve):
    results = run(twenty_classes, tmp_path, "--method", "simplecil", "--backbone", backbone)
    assert results["class_order"][:5] == ["butterfly", "bee", "bed", "bicycle", "bridge"]
    for task, (actual, expected) in enumerate(zip(results["curve"], curve, strict=True), 1):
        assert actual == pytest.approx(expected, abs=1.01 / task)  # one image


@pytest.mark.parametrize("method", ["l2p", "dualprompt", "coda"])
def test_a_first_task_of_one_class_and_the_next_are_both_known(twenty_classes, tmp_path, method):
    (plan := tmp_path / "plan.json").write_text('[["apple"], ["bear", "bed", "bus", "bottle"]]')
    flags = ["--shards", twenty_classes, "--out", tmp_path / "run", "--task-classes", plan, "--method", method]
    main([*map(str, flags), "--backbone", TINY, "--image-size", "64", "--device", "cpu"])
    assert min(read_results(tmp_path / "run")["matrix"][1]) > 40  # twice chance
