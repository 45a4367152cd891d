"""`--validation`."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_shards.index import SAMPLE, ShardSet
from data_shards.pack import pack
from data_shards.read import read_images
from engine.data.validation import held_out
from engine.methods.registry import METHODS
from tests.commands import read_results, write_photos
from tests.models import assert_same_tensors


@given(st.lists(st.integers(0, 30), max_size=5), st.floats(0.01, 0.99))
def test_each_class_is_split_by_its_share_whatever_the_others(sizes, share):
    sizes = [9, *sizes]
    train = np.zeros(sum(sizes), SAMPLE)
    train["label"] = np.random.default_rng(0).permutation(np.repeat(range(len(sizes)), sizes))
    train["offset"] = range(len(train))
    shards = ShardSet(Path(), tuple("abcdef"[: len(sizes)]), (), train, train[:1], "", None)
    split = held_out(shards, share)
    assert sorted([*split.train["offset"], *split.test["offset"]]) == list(range(len(train)))
    for label, size in enumerate(sizes):
        held = (split.test["label"] == label).sum()
        assert (0 < held < size and abs(held - share * size) < 1) if size > 1 else held == 0
    alone = held_out(dataclasses.replace(shards, train=train[train["label"] == 0]), share)
    assert alone.test.tolist() == split.test[split.test["label"] == 0].tolist()


def test_it_equals_a_run_on_folders_that_are_split_so(train, photos, shards, tmp_path, capsys):
    split = held_out(ShardSet.open(shards), 0.25)
    held, folder = set(read_images(split, split.test)), tmp_path / "folder"
    for path in (photos / "train").rglob("*.png"):
        target = folder / ("test" if path.read_bytes() in held else "train") / path.parent.name
        target.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    expected = train("--shards", pack(folder, tmp_path / "split", progress=False).folder, "--seed", 3, out="expected")
    assert "held-out" not in capsys.readouterr().out
    actual = train("--validation", 0.25, "--seed", 3)
    assert "on held-out training images" in capsys.readouterr().out
    assert_same_tensors(actual, expected)
    assert read_results(actual)["matrix"] == read_results(expected)["matrix"]
    assert read_results(actual)["config"]["validation"] == 0.25


@pytest.mark.parametrize("method", METHODS)
def test_no_method_reads_a_test_image(train, monkeypatch, method):
    splits = set()
    monkeypatch.setattr(
        "engine.data.decoded.read_images",
        lambda shards, rows: splits.update(rows["split"]) or read_images(shards, rows),
    )
    (task,) = read_results(train("--method", method, "--validation", 0.25, "--tasks", 1))["tasks"]
    assert (task["train_images"], task["test_images"], splits) == (36, 12, {0})


def test_a_parents_training_images_are_never_scored(train, refusal, shards, tmp_path):
    more = pack(write_photos(tmp_path / "photos", ["owl", "yak"]), tmp_path / "more", progress=False).folder
    flags = ["--shards", more, "--test-shards", shards, "--validation", 0.25]
    assert "may have seen" in refusal(train, "--from", train(out="all"), *flags)
    child = train("--from", train("--validation", 0.25, out="part"), *flags)
    assert read_results(child)["tasks"][-1]["test_images"] == 8 * 2


def test_refusals(train, refusal, tmp_path):
    assert "such as 0.2" in refusal(train, "--validation", 20)
    few = pack(write_photos(tmp_path / "few", "ab", train=1), tmp_path / "packed", progress=False).folder
    assert "nothing to hold out" in refusal(train, "--shards", few, "--validation", 0.5)
    train("--tasks", 1)
    assert "--validation was None, and is now 0.5" in refusal(train, "--tasks", 1, "--validation", 0.5)
