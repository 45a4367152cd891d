"""`engine.predict` and `engine.evaluate`."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import accuracy_score, recall_score

from data_shards.pack import pack
from engine import evaluate, predict
from tests.commands import environment, read_results, run_module, write_photos
from tests.models import predictions, score_table, small_learner, torchvision_batch, weights_of

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]


@pytest.mark.parametrize("preprocess", ["native", "pilot"])
def test_scores_are_those_of_timm_and_torchvision(train, photos, small_flags, capsys, tmp_path, preprocess):
    run = train("--method", "simplecil", "--preprocess", preprocess)
    vit = timm.create_model("test_vit", num_classes=0, img_size=160, checkpoint_path=weights_of(small_flags))
    small = timm.create_model("test_vit", num_classes=0, img_size=32).eval()
    small.load_state_dict(timm.models.vision_transformer.checkpoint_filter_fn(vit.state_dict(), small))
    recipe = {
        "native": {"short_side": 32, "size": 32, "mean": vit.pretrained_cfg["mean"], "std": vit.pretrained_cfg["std"]},
        "pilot": {"short_side": 36, "size": 32, "mean": 0, "std": 1},
    }[preprocess]
    paths = [tmp_path / "wide.png", *sorted(photos.glob("test/*/000.png"))]
    Image.open(paths[1]).resize((96, 48)).save(paths[0])
    with torch.no_grad():
        means = [small(torchvision_batch((photos / "train" / name).iterdir(), recipe)).mean(0) for name in NAMES]
        expected = F.normalize(small(torchvision_batch(paths, recipe))) @ F.normalize(torch.stack(means)).T

    lines = predictions(capsys, run, *paths, "--top", 99, "--device", "cpu")
    assert [line["path"] for line in lines] == list(map(str, paths))
    assert [line["label"] for line in lines] == [NAMES[n] for n in expected.argmax(1)]
    torch.testing.assert_close(score_table(lines, NAMES), expected, rtol=0, atol=1e-3)
    assert all(line["top"] == sorted(line["top"], key=lambda entry: -entry["score"]) for line in lines)


def test_a_result_does_not_depend_on_its_batch(train, photos, capsys):
    run, flags = train(), ("--top", 6, "--device", "cpu")
    together = score_table(predictions(capsys, run, photos / "test", *flags), NAMES)
    for size in (1, 5):
        apart = predictions(capsys, run, photos / "test", *flags, "--eval-batch-size", size)
        torch.testing.assert_close(score_table(apart, NAMES), together, rtol=0, atol=1e-5)


def test_odd_images_are_the_same_picture_as_in_training(small_flags, tmp_path):
    """Each is the one image of its class, so it meets its prototype exactly."""
    random, exif = np.random.default_rng(0), Image.Exif()
    exif[0x0112] = 6

    def noise(*shape):
        return Image.fromarray(random.integers(256, size=shape, dtype=np.uint8))

    kinds = {
        "grey.png": (noise(30, 40), {}),
        "cmyk.jpg": (noise(30, 40, 3).convert("CMYK"), {}),
        "palette.gif": (noise(30, 40, 3).quantize(8), {}),
        "alpha.webp": (noise(30, 40, 4), {}),
        "deep.tif": (Image.fromarray(random.integers(65536, size=(30, 40), dtype=np.uint16)), {}),
        "turned.jpg": (noise(30, 40, 3), {"exif": exif}),
        "png.jpg": (noise(30, 40, 3), {"format": "PNG"}),
        "dot.png": (noise(1, 1, 3), {}),
        "thin.png": (noise(10, 10_000, 3), {}),
        "large.jpg": (noise(9, 12, 3).resize((1600, 1200)), {}),
    }
    for name, (image, options) in kinds.items():
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / name, **options)
    learner = small_learner(small_flags, method="simplecil")
    learner.learn(tmp_path)
    found = {prediction.path.name: prediction.top[0] for prediction in learner.predict(tmp_path)}
    assert found == {name: (name, pytest.approx(1, abs=1e-6), None) for name in kinds}


def test_bad_files_are_named_and_the_rest_classified(train, photos, tmp_path):
    folder = shutil.copytree(photos / "test" / "cat", tmp_path / "mixed")
    (folder / "000.png").write_bytes((folder / "001.png").read_bytes()[:200])
    (folder / "empty.jpg").touch()
    (folder / "notes.txt").write_text("not a picture")
    (folder / "003.png").rename(folder / "raw.nef")
    (tmp_path / "nothing").mkdir()
    done = run_module("engine.predict", train(), folder, tmp_path / "gone.jpg", tmp_path / "nothing", "--top", 2)
    assert done.returncode == 1
    rows = [line.split("\t") for line in done.stdout.splitlines()]
    assert [(row[0], row[1], len(row)) for row in rows] == [(str(folder / f"00{n}.png"), "cat", 5) for n in (1, 2)]
    bad = [folder / "000.png", folder / "empty.jpg", folder / "raw.nef", tmp_path / "gone.jpg", tmp_path / "nothing"]
    assert [line.split(": ")[1] for line in done.stderr.splitlines()] == list(map(str, bad))


def test_a_name_that_is_not_utf8_is_printed_as_it_is(train, photos, tmp_path, capsysbinary):
    path = shutil.copy(photos / "test" / "cat" / "000.png", tmp_path / os.fsdecode(b"caf\xe9.png"))
    predict.main([str(train()), str(path)])
    assert b"caf\xe9.png\t" in capsysbinary.readouterr().out


def test_control_characters_in_names_stay_text(small_flags, tmp_path, capsys):
    name, shown = "a\tb\nc\x1b[2J\u2028é", r"a\tb\nc\x1b[2J\u2028é"
    folder, model = write_photos(tmp_path / "photos", [name], train=1, test=1), tmp_path / "model"
    learner = small_learner(small_flags, method="simplecil")
    learner.learn(folder)
    learner.save(model)

    evaluate.main([str(model), "--shards", str(folder)])
    assert f"100.00%       1  {shown}\n" in capsys.readouterr().out
    (line,) = predictions(capsys, model, folder / "test")
    assert (line["path"], line["label"]) == (str(folder / "test" / name / "000.png"), name)

    (folder / "test" / name / "empty.jpg").touch()
    with pytest.raises(SystemExit):
        predict.main([str(model), str(folder / "test")])
    (line,), (error,) = (text.splitlines() for text in capsys.readouterr())
    assert line.split("\t")[:-1] == [f"{folder}/test/{shown}/000.png", shown]
    assert error.startswith(f"error: {folder}/test/{shown}/empty.jpg: ")

    (folder / "train" / "no images\x1b[2J").mkdir()
    packed = run_module("data_shards.pack", folder, tmp_path / "shards")
    assert r"no images\x1b[2J holds no images" in packed.stderr
    assert f"\n  {folder}/test/{shown}/empty.jpg: " in packed.stderr


def test_a_closed_pipe_ends_quietly(train, photos):
    command = [sys.executable, "-m", "engine.predict", train(), photos]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_bad_commands_end_in_one_line(train, refusal, photos, tmp_path):
    run, images = str(train()), str(photos)
    assert "at least one image" in refusal(predict.main, [run])
    assert "--top" in refusal(predict.main, [run, images, "--top", "0"])
    assert "holds no model.safetensors" in refusal(predict.main, [images, images])
    assert "nowhere" in refusal(evaluate.main, [run, "--shards", "nowhere"])
    assert "'owl'" in refusal(evaluate.main, [run, "--shards", str(write_photos(tmp_path / "other", ["owl"]))])
    model = tmp_path / "run" / "model.safetensors"
    model.write_bytes(model.read_bytes()[:-10])
    assert "damaged" in refusal(predict.main, [run, images])


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["pearl", "pectp"])
def test_a_run_from_a_cpu_predicts_on_a_gpu(train, photos, capsys, method):
    run = train("--method", method)

    def scores(source, *flags):
        return score_table(predictions(capsys, run, source, "--top", 6, *flags), NAMES)

    expected, gpu = scores(photos / "test", "--device", "cpu"), ("--device", "cuda")
    torch.testing.assert_close(scores(photos / "test", *gpu, "--precision", "fp32"), expected, rtol=0, atol=5e-3)
    rounded = scores(photos / "test", *gpu)
    torch.testing.assert_close(rounded, expected, rtol=0, atol=5e-2)
    torch.testing.assert_close(scores(photos / "test" / "fox" / "003.png", *gpu), rounded[-1:], rtol=0, atol=1e-6)


def evaluation(capsys, run, *args):
    capsys.readouterr()
    evaluate.main([str(run), *map(str, args), "--json", "--device", "cpu"])
    return json.loads(capsys.readouterr().out)


def test_evaluation_repeats_the_runs_own(train, shards, capsys):
    run = train()
    scores, results = evaluation(capsys, run, "--shards", shards), read_results(run)
    assert (scores["accuracy"], scores["by_class"]) == (results["final_accuracy"], results["by_class"])
    assert evaluation(capsys, run, "--shards", shards, "--split", "all")["test_images"] == 72


def test_evaluation_matches_classes_by_name(train, tmp_path, capsys):
    run, folder = train(), write_photos(tmp_path / "other", ["aardvark", "cat", "dog", "fox"], train=1, test=5)
    (folder / "test" / "cat" / "000.png").rename(folder / "test" / "fox" / "really-a-cat.png")
    shards = pack(folder, tmp_path / "packed", progress=False).folder
    lines = predictions(capsys, run, *(folder / "test" / name for name in ("cat", "dog", "fox")), "--device", "cpu")
    true, predicted = [line["path"].split("/")[-2] for line in lines], [line["label"] for line in lines]

    scores = evaluation(capsys, run, "--shards", shards)
    assert scores["accuracy"] == pytest.approx(100 * accuracy_score(true, predicted))
    assert scores["accuracy"] < 100
    recalls = 100 * recall_score(true, predicted, labels=["cat", "dog", "fox"], average=None)
    assert [scores["by_class"][name]["accuracy"] for name in ("cat", "dog", "fox")] == pytest.approx(recalls)
    assert evaluation(capsys, run, "--shards", folder / "test") == scores | {"split": "all"}

    done = run_module("engine.evaluate", run, "--shards", shards, "--device", "cpu")
    assert done.returncode == 0, done.stderr
    assert f"{recalls[2]:.2f}%       6  fox" in done.stdout
    assert "for want of images: 'ant', 'bee', 'eel'" in done.stdout
    assert "does not know them: 'aardvark'" in done.stdout
    assert f"accuracy {scores['accuracy']:.2f}% on 15 test images of 3 of the model's 6 classes" in done.stdout
