"""`nacre learn`, and what `predict` and `export` make of its models."""

import csv
import io
import json
import re
import shutil
import subprocess
import sys

import onnxruntime
import pytest
import torch
from PIL import Image

from data_shards.pack import pack
from engine import Learner, export, learn, predict
from engine import train as train_command
from engine.__main__ import COMMANDS
from engine.__main__ import main as nacre
from engine.cli import choosing
from engine.model.step import Stepper
from tests.commands import environment, read_results, write_photos
from tests.models import CPU, contents, predictions, score_table, torchvision_batch, weights_of

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]


@pytest.fixture
def learnt(small_flags, tmp_path):
    """`learnt(source, *flags)` runs the command in this process, and returns the model's folder."""

    def run(source, *flags, out="model"):
        small = ["--backbone", "test_vit", "--weights", weights_of(small_flags), "--image-size", 32]
        small = [] if "--from" in flags else small
        learn.main(list(map(str, [source, "--out", tmp_path / out, "--device", "cpu", *small, *flags])))
        return tmp_path / out

    return run


def table(capsys, model, photos):
    return score_table(predictions(capsys, model, photos / "test", "--top", 99, "--device", "cpu"), NAMES)


def test_every_kind_of_source_gives_the_same_model(learnt, photos, shards, tmp_path, capsys):
    listing = tmp_path / "list.csv"
    listing.write_text("path,label\n" + "".join(f"{p},{p.parent.name}\n" for p in photos.glob("train/*/*")))
    archive = shutil.make_archive(tmp_path / "photos", "zip", photos)
    sources = [photos, photos / "train", shards, listing, archive]
    first, *others = (table(capsys, learnt(source, out=f"model-{n}"), photos) for n, source in enumerate(sources))
    assert first.argmax(1).tolist() == [label for label in range(6) for _ in range(4)]
    for other in others:
        torch.testing.assert_close(other, first, atol=1e-4, rtol=0)
    assert not list(tmp_path.glob(".*"))


def test_it_says_its_plan_first_and_its_accuracy_last(learnt, photos, capsys, monkeypatch):
    before, real = [], Learner.learn
    monkeypatch.setattr(Learner, "learn", lambda *args: before.append(capsys.readouterr().out) or real(*args))
    results = read_results(learnt(photos))
    assert re.search(r"using test_vit\S*, frozen, on \d+ CPU cores?\nlearning 48 images should take about", before[0])
    assert "accuracy 100.0% on 24 test images" in capsys.readouterr().out
    assert (results["config"]["method"], results["tasks"][0]["train_images"]) == ("nacre", 48)


def test_without_a_test_split_it_holds_images_out_and_names_the_confused_classes(learnt, tmp_path, capsys):
    source = write_photos(tmp_path / "photos", NAMES[:3], train=24, test=0) / "train"
    (source / "twin").mkdir()
    for path in sorted((source / "ant").iterdir())[::2]:
        path.rename(source / "twin" / path.name)
    model = learnt(source)
    printed = capsys.readouterr().out
    assert 72 < float(re.search(r"accuracy ([\d.]+)% on 72 held-out images", printed)[1]) < 92  # 83 by chance
    assert re.search(r"most confused:\n  (ant taken for twin|twin taken for ant): \d+ images", printed)
    assert json.loads((model / "model.json").read_text())["counts"] == {"ant": 12, "twin": 12, "bee": 24, "cat": 24}


def test_a_test_image_that_it_learns_is_not_tested(learnt, photos, tmp_path, capsys):
    source = shutil.copytree(photos, tmp_path / "photos")
    shutil.copy(source / "train/ant/000.png", source / "test/ant/copy.png")
    learnt(source)
    assert "on 24 test images" in capsys.readouterr().out


def test_the_same_folder_twice_changes_nothing(learnt, train, photos, capsys):
    for name, first in {"learnt": learnt(photos), "trained": train("--method", "nacre", "--tasks", 2)}.items():
        before = contents(first)
        second = learnt(photos, "--from", first, out=name)
        assert "leaving out 48 images" in capsys.readouterr().out
        assert torch.equal(table(capsys, first, photos), table(capsys, second, photos))
        assert contents(first) == before


def test_steps_leave_out_the_images_that_calibrate_and_the_classifier_gets_them(learnt, tmp_path, monkeypatch):
    shown, prepare = [], Stepper.prepare
    monkeypatch.setattr(Stepper, "prepare", lambda self, *part: shown.append(len(part[0])) or prepare(self, *part))
    source = write_photos(tmp_path / "photos", NAMES, train=20, test=0) / "train"
    learner = Learner.load(learnt(source, "--epochs", 1), hardware=CPU)
    held = learner.history[0]["held_out"]["images"]
    assert held >= 20
    assert sum(shown) == 120 - held
    assert learner.model.method.classifier.counts.tolist() == [20] * 6
    assert learner.predict(source / "ant" / "000.png")[0].top[0].probability > 0.5


@pytest.mark.gpu
def test_a_gpu_adapts_calibrates_and_takes_known_classes(learnt, photos, tmp_path, capsys):
    first = learnt(write_photos(tmp_path / "many", NAMES, train=24, test=0) / "train", "--device", "cuda")
    model = learnt(
        write_photos(tmp_path / "more", NAMES, train=28, test=0), "--from", first, "--device", "cuda", out="m"
    )
    assert [bool(task["trace"]) for task in read_results(model)["tasks"]] == [True, True]
    lines = predictions(capsys, model, photos / "test", "--device", "cuda")
    assert sum(line["known"] and f"/{line['label']}/" in line["path"] for line in lines) >= 18


def test_another_methods_model_takes_new_classes_and_says_why_not_known_ones(learnt, train, refusal, photos, tmp_path):
    run = train("--method", "pectp", "--tasks", 1)
    assert "--method pectp takes only new classes" in refusal(learnt, photos, "--from", run)
    learner = Learner.load(learnt(write_photos(tmp_path / "more", ["gnu", "hen"]), "--from", run), hardware=CPU)
    (prediction,) = learner.predict(tmp_path / "more/test/gnu/000.png")
    assert (prediction.label, prediction.known, prediction.known_score) == ("gnu", None, None)
    assert prediction.top[0].probability is None


def test_training_on_is_not_tested_on_what_was_learnt(learnt, photos, tmp_path, refusal):
    more, model = write_photos(tmp_path / "more", ["gnu", "hen"]), learnt(photos / "train")
    flags = ["--shards", more, "--from", model, "--test-shards", photos / "train", "--out", tmp_path / "run"]
    assert "only learnt ones" in refusal(train_command.main, list(map(str, flags)))


def test_mistakes_are_refused_before_any_work(learnt, refusal, photos, tmp_path, monkeypatch):
    model = learnt(photos)
    monkeypatch.delattr(Learner, "learn")
    (tmp_path / "file").touch()
    assert "never overwritten" in refusal(learnt, photos)
    assert "file/new: Not a directory" in refusal(learnt, photos, out="file/new")
    assert "outside --from" in refusal(learnt, photos, "--from", model, out="model/new")
    assert "--backbone must stay" in refusal(learnt, photos, "--from", model, "--backbone", choosing.TINY, out="new")
    assert "--image-size must stay 32" in refusal(learnt, photos, "--from", model, "--image-size", 64, out="new")
    assert "holds no model" in refusal(learnt, photos, "--from", photos, out="new")
    assert "does not exist" in refusal(learnt, tmp_path / "nowhere", out="new")
    assert not (tmp_path / "new").exists()


def test_a_bad_file_is_named_and_can_be_skipped(learnt, photos, tmp_path, capsys):
    source = shutil.copytree(photos, tmp_path / "photos")
    (source / "train/ant/cut.png").write_bytes((source / "train/ant/000.png").read_bytes()[:200])
    with pytest.raises(SystemExit):
        learnt(source)
    assert "cut.png" in capsys.readouterr().err
    assert read_results(learnt(source, "--skip-bad"))["tasks"][0]["train_images"] == 48


def test_a_single_class_of_one_image_is_a_start(learnt, photos, tmp_path, capsys):
    first = learnt(write_photos(tmp_path / "one", ["ant"], train=1, test=0) / "train")
    assert "no probabilities" in capsys.readouterr().out
    assert predictions(capsys, first, photos / "test/ant")[0]["known"] is None
    assert predictions(capsys, learnt(photos, "--from", first, out="all"), photos / "test/ant")[0]["known"] is not None


@pytest.mark.parametrize(("gpu", "cores", "width"), [(False, 2, "tiny"), (False, 8, "small"), (True, 2, "base")])
def test_the_backbone_follows_the_hardware(monkeypatch, gpu, cores, width):
    monkeypatch.setattr(choosing, "cores", lambda: cores)
    assert choosing.backbone_for(gpu).startswith(f"vit_{width}_")


def test_json_csv_python_and_onnx_agree(learnt, photos, tmp_path, capsys):
    model = learnt(photos)
    Image.new("RGB", (24, 24), "grey").save(stranger := tmp_path / "stranger.png")
    paths = [*sorted(photos.glob("test/*/000.png")), stranger]
    lines = predictions(capsys, model, *paths, "--top", 6, "--device", "cpu")
    probabilities = torch.tensor([[entry["probability"] for entry in line["top"]] for line in lines])
    known, known_scores = ([line[key] for line in lines] for key in ("known", "known_score"))
    torch.testing.assert_close(probabilities.sum(1), torch.ones(7))
    assert sum(known[:6]) >= 5
    assert not known[6]

    found = Learner.load(model, hardware=CPU).predict(paths, top=1)
    assert [(each.known, each.known_score) for each in found] == list(zip(known, known_scores, strict=True))
    assert [each.top[0].probability for each in found] == probabilities[:, 0].tolist()

    predict.main([str(model), *map(str, paths), "--csv", "--top", "2", "--device", "cpu"])
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [json.loads(row["known"]) for row in rows] == known
    assert [row["label_2"] for row in rows] == [line["top"][1]["label"] for line in lines]
    assert [float(row["probability"]) for row in rows] == pytest.approx(probabilities[:, 0].tolist(), abs=1e-6)

    export.main([str(model), str(tmp_path / "model.onnx")])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    images = torchvision_batch(paths, json.loads(session.get_modelmeta().custom_metadata_map["preprocess"]))
    exported = session.run(["probabilities", "known_score", "known"], {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(exported[0]).sort(descending=True)[0], probabilities, atol=1e-2, rtol=0)
    assert exported[1].tolist() == pytest.approx(known_scores, abs=1e-3)
    assert exported[2].tolist() == known


def test_names_stay_text_in_csv(learnt, tmp_path, capsys, monkeypatch):
    shown = {"=2+2": "'=2+2", "\t@SUM(1)": "'\t@SUM(1)", "-1": "'-1", "＋1": "'＋1", 'a,"b"\tc\nd': 'a,"b"\tc\nd'}
    shown |= {"\x1b[2J": "\\x1b[2J"}
    source = write_photos(tmp_path / "photos", shown, train=3, test=0) / "train"
    model = learnt(source)
    assert "\x1b" not in capsys.readouterr().out
    monkeypatch.chdir(source)
    predict.main([str(model), ".", "--csv", "--device", "cpu"])
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    expected = {(f"{name}/00{n}.png", name) for name in shown.values() for n in range(3)}
    assert {(row["path"], row["label"]) for row in rows} == expected
    assert {row["probability"] + row["known"] for row in rows} == {""}  # 18 images are too few to calibrate on


def test_training_on_a_folder_equals_training_on_its_shards(train, photos, tmp_path):
    packed = pack(photos / "train", tmp_path / "shards", progress=False).folder
    one, other = (
        train("--shards", source, "--tasks", 2, out=source.name + "-run") for source in (photos / "train", packed)
    )
    assert read_results(one)["by_class"] == read_results(other)["by_class"]
    assert read_results(one)["tasks"][1]["trace"] == read_results(other)["tasks"][1]["trace"]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_reached_by_its_name(name, monkeypatch, capsys):
    monkeypatch.setattr("data_shards.cli.start", lambda main: main())
    monkeypatch.setattr(sys, "argv", ["nacre", name, "--help"])
    with pytest.raises(SystemExit) as stop:
        nacre()
    assert not stop.value.code
    assert f"nacre {name}" in capsys.readouterr().out


def test_help_and_the_list_of_classes_wait_for_no_large_import(learnt, photos):
    for args, absent in ((["--help"], "numpy"), (["classes", learnt(photos)], "torch")):
        command = [sys.executable, "-X", "importtime", "-m", "engine", *args]
        done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
        assert "class" in done.stdout
        assert f" {absent}\n" not in done.stderr
