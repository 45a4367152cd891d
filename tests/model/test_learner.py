"""Adding classes to a model, with `engine.train --from` and from Python."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import engine.train
from data_shards.errors import ShardError
from data_shards.pack import pack
from engine import Learner, NacreError, evaluate, report
from engine.methods.registry import METHODS
from engine.model.model import Model
from tests.commands import environment, read_results, write_photos
from tests.models import CPU, assert_same_tensors, contents, predictions, small_learner

PAIRS = [["ant", "bee"], ["cat", "dog"], ["eel", "fox"]]


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """The images of `shards`, as three sets of two classes."""
    root = tmp_path_factory.mktemp("parts")
    return [pack(write_photos(root / a, [a, b]), root / f"{a}-{b}", progress=False).folder for a, b in PAIRS]


def add(parent, shards, out, *flags):
    engine.train.main(list(map(str, ["--from", parent, "--shards", shards, "--out", out, "--device", "cpu", *flags])))
    return out


@pytest.mark.parametrize("method", METHODS)
def test_added_classes_equal_an_uninterrupted_run(train, parts, tmp_path, method):
    """The first run plans one task, so both additions go beyond its plan."""
    share = {"coda": ("--coda.share", 7), "pearl": ("--pearl.slice-rows", 5)}.get(method, ())
    flags, in_order = ("--method", method, *share), ("--order-seed", None)
    first = train(*flags, *in_order, "--shards", parts[0], "--tasks", 1, out="first")
    before = contents(first)
    second = add(first, parts[1], tmp_path / "second", *in_order, "--test-shards", parts[0])
    third = add(second, parts[2], tmp_path / "third", *in_order, "--test-shards", *parts[:2])
    whole = train(*flags, *in_order, "--tasks", 3, out="whole")
    assert_same_tensors(third, whole)
    for key in ("class_order", "curve", "matrix", "forgetting", "by_class"):
        assert read_results(third)[key] == read_results(whole)[key]
    assert contents(first) == before


def test_an_addition_resumes(train, parts, tmp_path, monkeypatch):
    def stop_at_the_last_task(model, *args):
        if len(model.tasks) == 2:
            raise KeyboardInterrupt
        return learn(model, *args)

    first, learn, flags = train("--shards", parts[0]), Model.learn, ("--tasks", 2, "--test-shards", parts[0])
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Model, "learn", stop_at_the_last_task)
        add(first, parts[1], tmp_path / "resumed", *flags)
    assert not read_results(tmp_path / "resumed")["finished"]
    resumed, straight = (add(first, parts[1], tmp_path / name, *flags) for name in ("resumed", "straight"))
    assert_same_tensors(resumed, straight)
    assert read_results(resumed)["matrix"] == read_results(straight)["matrix"]


def test_results_say_which_classes_were_tested(train, parts, shards, tmp_path, capsys):
    first = train("--shards", parts[0])
    results = read_results(add(first, parts[1], tmp_path / "blind", "--tasks", 2))
    assert sorted(results["untested_classes"]) == PAIRS[0]
    assert [(task["test_classes"], task["test_images"]) for task in results["tasks"]] == [(2, 8), (1, 4), (2, 8)]
    assert results["matrix"][-1][0] is None
    printed = capsys.readouterr().out
    assert "without 'ant', 'bee'" in printed.replace("'bee', 'ant'", "'ant', 'bee'")
    assert results["curve"] == [read_results(first)["final_accuracy"], None, None]
    assert [results[key] for key in ("average_accuracy", "final_accuracy", "forgetting")] == [None] * 3
    assert results["tested_accuracy"] == np.mean(results["matrix"][-1][1:])
    assert f"final n/a  forgetting n/a  tested classes alone {results['tested_accuracy']:.2f}%" in printed

    one = pack(write_photos(tmp_path / "one", ["ant"]), tmp_path / "ant", progress=False).folder
    assert read_results(add(first, parts[1], tmp_path / "half", "--test-shards", one))["final_accuracy"] is None
    later = read_results(add(tmp_path / "blind", parts[2], tmp_path / "later", "--test-shards", shards))
    assert (later["final_accuracy"], later["average_accuracy"]) == (later["tested_accuracy"], None)

    overlapping = read_results(add(first, parts[1], tmp_path / "twice", "--test-shards", parts[0], shards))
    assert overlapping["final_accuracy"] == overlapping["tested_accuracy"] > 0
    assert (overlapping["untested_classes"], overlapping["tasks"][-1]["test_images"]) == ([], 16)


def test_a_class_that_never_had_a_test_image_does_not_void_the_figures(train, parts, tmp_path):
    folder = write_photos(write_photos(tmp_path / "photos", ["owl", "yak"]), ["emu"], test=0)
    mine = pack(folder, tmp_path / "mine", progress=False).folder
    results = read_results(add(train("--shards", mine), parts[0], tmp_path / "more", "--test-shards", mine))
    assert results["untested_classes"] == ["emu"]
    assert results["average_accuracy"] == np.mean(results["curve"])


def test_what_from_refuses_before_any_work(train, parts, shards, refusal, tmp_path):
    first, out = train("--shards", parts[0]), tmp_path / "second"
    before = contents(first)
    assert "already knows 'ant', 'bee'" in refusal(add, first, shards, out)
    assert "--method must stay pearl" in refusal(add, first, parts[1], out, "--method", "pectp")
    assert "--pearl.tokens must stay 4" in refusal(add, first, parts[1], out, "--pearl.tokens", 2)
    assert "eel-fox has no test image" in refusal(add, first, parts[1], out, "--test-shards", parts[2])
    assert "holds no model.safetensors" in refusal(add, parts[0], parts[1], out)
    for inside in (first, first / "next"):
        assert "left untouched" in refusal(add, first, parts[1], inside)
    assert not out.exists()
    assert contents(first) == before


def test_python_and_the_commands_share_their_models(train, parts, photos, shards, small_flags, tmp_path, capsys):
    learner = small_learner(small_flags, planned_tasks=3)
    learner.learn(photos, classes=PAIRS[0])
    learner.save(tmp_path / "python")
    second = add(tmp_path / "python", parts[1], tmp_path / "second", "--order-seed", None, "--test-shards", shards)
    learner = Learner.load(str(second), hardware=CPU)
    scores = learner.learn(str(parts[2]), classes=PAIRS[2], tests=[shards])
    learner.save(saved := tmp_path / "deep" / "third")
    shutil.rmtree(second)

    whole = train("--order-seed", None, "--tasks", 3)
    assert_same_tensors(saved, whole)
    assert read_results(saved)["matrix"] == read_results(whole)["matrix"]
    assert scores["accuracy"] == learner.evaluate(shards)["accuracy"] == read_results(whole)["final_accuracy"]
    assert learner.classes == [name for pair in PAIRS for name in pair]
    assert predictions(capsys, saved, photos / "test") == predictions(capsys, whole, photos / "test")
    evaluate.main([str(saved), "--shards", str(shards), "--json", "--device", "cpu"])
    assert json.loads(capsys.readouterr().out)["accuracy"] == scores["accuracy"]
    report.main([str(saved), "--out", str(tmp_path / "report.html")])


@pytest.mark.parametrize("method", ["pearl", "pectp"])
def test_a_failed_learn_changes_nothing(parts, photos, small_flags, tmp_path, monkeypatch, method):
    def interrupt(*_):
        raise KeyboardInterrupt

    troubled, calm = (small_learner(small_flags, method=method) for _ in range(2))
    for shards in parts[:2]:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("engine.model.features.TestSet.confusion", interrupt)  # by now, everything has been updated
            troubled.learn(shards)
        assert (troubled.classes, len(troubled.history)) == (calm.classes, len(calm.history))
        if calm.classes:
            assert troubled.predict(photos / "test") == calm.predict(photos / "test")
        troubled.learn(shards)
        calm.learn(shards)
    troubled.save(tmp_path / "troubled")
    calm.save(tmp_path / "calm")
    assert_same_tensors(tmp_path / "troubled", tmp_path / "calm")


@pytest.fixture
def learner(parts, small_flags):
    learner = small_learner(small_flags, method="simplecil")
    learner.learn(parts[0])
    return learner


def test_paths_pictures_and_tensors_agree(learner, photos):
    path = photos / "test" / "bee" / "000.png"
    picture = Image.open(path)
    pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)
    (expected,) = learner.predict(path)
    assert (expected.path, expected.label, len(expected.top)) == (path, "bee", 2)
    for given in (str(path), picture, [picture.convert("RGBA")], pixels, pixels / 255, pixels[None]):
        assert [prediction.top for prediction in learner.predict(given)] == [expected.top]
    mixed = learner.predict([picture, path.parent, torch.stack([pixels, pixels])], top=1)
    assert [p.path and p.path.name for p in mixed] == [None, "000.png", "001.png", "002.png", "003.png", None, None]


def test_a_stream_reads_only_a_little_ahead(learner, photos):
    paths = iter([photos / "test" / "bee" / "000.png"] * 10_000)
    assert next(learner.stream(paths)).label == "bee"
    assert len(list(paths)) > 9_900


def test_mistakes_are_named(learner, parts, small_flags, tmp_path):
    damaged = shutil.copytree(parts[1], tmp_path / "damaged")
    for tar in damaged.glob("*.tar"):
        tar.write_bytes(tar.read_bytes().replace(b"IDAT", b"IDAX"))
    with pytest.raises(ShardError, match=r"damaged/.*\.tar"):
        learner.learn(damaged)
    for cause, call in {
        "no class 'owl'": lambda: learner.learn(parts[1], classes=["cat", "owl"]),
        "take a list": lambda: learner.learn(parts[1], tests=parts[0]),
        "gone.jpg: no such file": lambda: learner.predict("gone.jpg"),
        "floats from 0 to 1": lambda: learner.predict(torch.full((3, 8, 8), -1.0)),
        r"not \[8, 8, 3\]": lambda: learner.predict(torch.zeros(8, 8, 3)),
        "ndarray": lambda: learner.predict(np.zeros((8, 8, 3))),
        "no class yet": lambda: small_learner(small_flags).save(tmp_path / "empty"),
    }.items():
        with pytest.raises(NacreError, match=cause):
            call()
    assert sorted(learner.classes) == PAIRS[0]


def test_nothing_is_saved_over_and_a_failed_save_leaves_nothing(learner, train, refusal, tmp_path, monkeypatch):
    run = train()
    before = contents(run)
    for taken in (run, run / "results.json"):
        with pytest.raises(NacreError, match="never overwritten"):
            learner.save(taken)
    assert contents(run) == before
    learner.save(tmp_path / "saved")
    assert len({path.stat().st_mode for path in (tmp_path / "saved").iterdir()}) == 1
    assert "it is a saved model" in refusal(train, out="saved")

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("safetensors.torch.save_file", full_disk)
    with pytest.raises(NacreError, match="No space left"):
        learner.save(tmp_path / "failed")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "saved"]


def test_the_commands_parse_their_flags_without_pytorch():
    modules = ", ".join(f"engine.{name}" for name in ("train", "predict", "evaluate", "export", "report"))
    code = f"import sys, {modules}; from engine import Settings; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], env=environment(), check=True)
