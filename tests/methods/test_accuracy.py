"""Accuracy with real weights on a part of CIFAR-100."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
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
    ("backbone", "images", "curve"),
    [(TINY, (30, 20), [83.0, 82.5, 78.33, 76.75]), (BASE, (2, 4), [95.0, 87.5, 85.0, 82.5])],
    ids=["tiny", "base"],
)
def test_simplecil_gives_the_reference_curve(real_data, tmp_path, backbone, images, curve):
    shards = pack(write_cifar100(real_data, tmp_path / "folder", 20, *images), tmp_path / "shards", progress=False)
    results = run(shards.folder, tmp_path / "run", "--method", "simplecil", "--backbone", backbone)
    assert results["class_order"][:5] == ["butterfly", "bee", "bed", "bicycle", "bridge"]
    for task, (actual, expected) in enumerate(zip(results["curve"], curve, strict=True), 1):
        assert actual == pytest.approx(expected, abs=1.01 / task)  # one of ViT-Tiny's images, and none of ViT-B's


@pytest.mark.parametrize("method", ["l2p", "dualprompt", "coda"])
def test_a_first_task_of_one_class_and_the_next_are_both_known(twenty_classes, tmp_path, method):
    (plan := tmp_path / "plan.json").write_text('[["apple"], ["bear", "bed", "bus", "bottle"]]')
    flags = ["--shards", twenty_classes, "--out", tmp_path / "run", "--task-classes", plan, "--method", method]
    main([*map(str, flags), "--backbone", TINY, "--image-size", "64", "--device", "cpu"])
    assert min(read_results(tmp_path / "run")["matrix"][1]) > 40  # twice chance


SMALL_VIT = ("--backbone", TINY, "--image-size", "64", "--device", "cpu")


def test_a_ridge_serves_small_classes_as_well_as_prototypes_do(real_data, tmp_path):
    """Six classes of 150 images, and then, with --from, six of 3."""
    folder = write_cifar100(real_data, tmp_path / "large", 12, 150, 40)
    small = sorted(path.name for path in (folder / "train").iterdir())[::2]
    for split, name in itertools.product(("train", "test"), small):
        (tmp_path / "small" / split).mkdir(parents=True, exist_ok=True)
        moved = (folder / split / name).rename(tmp_path / "small" / split / name)
        for path in sorted(moved.iterdir())[3:] if split == "train" else ():
            path.unlink()
    sets = [
        str(pack(tmp_path / size, tmp_path / f"{size}-shards", progress=False).folder) for size in ("large", "small")
    ]

    def accuracies(*flags):
        first, second = (str(tmp_path / "-".join([name, *flags])) for name in ("first", "second"))
        main(["--shards", sets[0], "--tasks", "1", "--out", first, *SMALL_VIT, *flags])
        main(["--from", first, "--shards", sets[1], "--test-shards", sets[0], "--out", second, "--device", "cpu"])
        return np.array(read_results(Path(second))["matrix"][-1])

    ridge = ("--method", "ranpac", "--adapter", "none", "--ridge-width", "2000")
    prototypes = accuracies("--method", "simplecil")
    assert (accuracies(*ridge) >= prototypes).all()
    assert accuracies(*ridge, "--as-published")[1] < prototypes[1]


@pytest.fixture
def signs(real_data, tmp_path):
    """Flags for twelve traffic signs in three tasks."""
    shutil.unpack_archive(real_data / "gtsrb.tar.gz", tmp_path, filter="data")
    shards = pack(tmp_path / "gtsrb", tmp_path / "shards", progress=False)
    (plan := tmp_path / "plan.json").write_text(json.dumps([shards.classes[n:12:3] for n in range(3)]))
    return ["--shards", str(shards.folder), "--task-classes", str(plan), *SMALL_VIT]


def test_nacre_ends_clearly_above_its_frozen_mode(signs, tmp_path):
    for out, flags in {"trained": [], "frozen": ["--epochs", "0"]}.items():
        main([*signs, "--method", "nacre", "--out", str(tmp_path / out), *flags])
    assert (
        read_results(tmp_path / "trained")["final_accuracy"] > read_results(tmp_path / "frozen")["final_accuracy"] + 5
    )


def test_prompts_end_clearly_above_simplecil_on_traffic_signs(signs, tmp_path):
    main(
        [
            *signs,
            "--out",
            str(tmp_path),
            "--epochs",
            "3",
            "--methods",
            "simplecil",
            "pectp",
            "aper-vpt-deep",
            "aper-vpt-shallow",
        ]
    )
    plain, *prompted = (
        read_results(tmp_path / method)["final_accuracy"]
        for method in ("simplecil", "pectp", "aper-vpt-deep", "aper-vpt-shallow")
    )
    assert min(prompted) > plain + 5
