"""`engine.train` from its flags to its files."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from data_shards.pack import pack
from engine.data.tasks import default_count, even_sizes
from engine.methods.schedule import ADAPTATION
from engine.model.step import Stepper
from engine.runtime.device import DTYPES
from nacre_kernels.measure import error
from tests.commands import LEARNING, assert_learnt, read_results, run_module, write_photos


def tensors_of(run):
    return load_file(run / "model.safetensors")


def assert_same_model(one, other):
    torch.testing.assert_close(tensors_of(one), tensors_of(other), rtol=0, atol=0)
    assert read_results(one)["matrix"] == read_results(other)["matrix"]


def test_a_run_in_its_own_process(shards, small_flags, tmp_path):
    done = run_module("engine.train", "--shards", shards, *small_flags, *LEARNING, "--tasks", 3, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (run,) = (tmp_path / "runs").iterdir()
    results = read_results(run)
    assert "path: CPU, fp32, PyTorch reference ops, not compiled" in done.stdout
    assert done.stderr.splitlines() == [f"task {n}: 20 steps" for n in (1, 2, 3)]  # no progress bar in a log
    assert_learnt(results)
    for accuracy in results["curve"]:
        assert f"{accuracy:.2f}%" in done.stdout

    names = ["ant", "bee", "cat", "dog", "eel", "fox"]
    assert results["class_order"] == [names[i] for i in np.random.RandomState(1993).permutation(6)]
    assert [len(row) for row in results["matrix"]] == [1, 2, 3]
    assert results["curve"] == pytest.approx([np.mean(row) for row in results["matrix"]])
    assert results["average_accuracy"] == pytest.approx(np.mean(results["curve"]))
    assert results["final_accuracy"] == results["curve"][-1]
    assert results["config"]["backbone"] == "test_vit.r160_in1k"
    assert results["config"]["pearl"]["slice_rows"] == 33
    assert {"torch", "timm"} <= results["versions"].keys()
    assert results["hashes"].keys() == {"weights", "data"}
    assert results["seconds"].keys() == {"decode", "train", "fit", "evaluate"}
    assert results["images_per_second"]["train"] > 0
    assert json.loads((run / "model.json").read_text())["format_version"] == 2
    with safe_open(run / "model.safetensors", "pt") as file:
        assert file.get_tensor("classifier.rows").shape == (6, 200)


@pytest.mark.parametrize("method", ["pearl", "pectp"])
def test_the_seed_decides_the_result_and_the_caches_do_not(train, method):
    first = train("--method", method, out="first")
    assert_same_model(first, train("--method", method, "--cache-gb", 0, out="streamed"))
    other = train("--method", method, "--seed", 1, out="other")
    assert not torch.equal(tensors_of(first)["head.rows"], tensors_of(other)["head.rows"])


@pytest.mark.parametrize("method", ["pearl", "pectp"])
def test_accumulation_keeps_the_result(train, method):
    whole, split = train("--method", method, out="whole"), train("--method", method, "--accumulate", 4, out="split")
    torch.testing.assert_close(tensors_of(whole)["head.rows"], tensors_of(split)["head.rows"], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_16_bits_on_a_cpu(train, precision):
    exact, rounded = train(out="exact"), train("--precision", precision)
    assert read_results(rounded)["config"]["precision"] == precision
    moved = "adapters.up.0.weight"  # which starts at zero
    assert error(tensors_of(rounded)[moved], tensors_of(exact)[moved]) < 32 * torch.finfo(DTYPES[precision]).eps


def test_schedules_follow_the_flags(train):
    def schedules(run):
        return [(task["schedule"]["epochs"], task["schedule"]["batch_size"]) for task in read_results(run)["tasks"]]

    assert schedules(train("--tasks", 2, "--epochs", 3, out="a")) == [(3, 6), (3, 6)]
    assert schedules(train("--tasks", 2, "--first-epochs", 1, "--batch-size", 5, out="b")) == [(1, 5), (2, 5)]


def test_earlier_tasks_get_the_odd_classes_and_one_class_skips_training(train, capsys):
    tasks = read_results(train("--tasks", 4))["tasks"]
    assert [len(task["classes"]) for task in tasks] == [2, 2, 1, 1]
    assert [task["schedule"] is not None for task in tasks] == [True, True, False, False]
    assert "task 3 has one class" in capsys.readouterr().out
    assert tasks[3]["by_task"][3] > 0


@pytest.mark.parametrize("method", ["pearl", "pectp"])
@pytest.mark.parametrize("sizes", [(6,), (1, 4, 1), (4, 2)])
def test_task_sizes(train, method, sizes):
    results = read_results(train("--method", method, "--task-sizes", *sizes, *LEARNING))
    assert tuple(len(task["classes"]) for task in results["tasks"]) == sizes
    assert_learnt(results)


def test_explicit_classes(train, refusal, tmp_path):
    plan = tmp_path / "plan.json"
    plan.write_text('[["fox", "ant", "dog"], ["bee", "eel"]]', encoding="utf-8-sig")
    assert read_results(train("--task-classes", plan))["class_order"] == ["fox", "ant", "dog", "bee", "eel"]
    plan.write_text('[["fox", "owl"]]')
    assert "'owl'" in refusal(train, "--task-classes", plan, out="other")


def test_one_image_classes_and_no_test_split(train, tmp_path, capsys):
    shards = pack(write_photos(tmp_path / "few", "abcd", train=1, test=0), tmp_path / "packed", progress=False)
    run = train("--shards", shards.folder)
    assert read_results(run)["curve"] == [None, None]
    assert "nothing was evaluated" in capsys.readouterr().out
    assert tensors_of(run)["classifier.rows"].isfinite().all()


def test_a_finished_run_is_never_overwritten(train, refusal, capsys):
    run = train()
    files = {path.name: path.read_bytes() for path in run.iterdir()}
    capsys.readouterr()
    train()
    assert f"{read_results(run)['final_accuracy']:.2f}%" in capsys.readouterr().out
    assert "--lr was None, and is now 0.5" in refusal(train, "--lr", 0.5)
    assert "--pearl.tokens was 4, and is now 2" in refusal(train, "--pearl.tokens", 2)
    assert "class order" in refusal(train, "--order-seed", 1)
    assert files == {path.name: path.read_bytes() for path in run.iterdir()}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--method", "magic"], "magic"),
        (["--tasks", "7"], "--tasks 7 is more than the 6 classes"),
        (["--tasks", "0"], "--tasks"),
        (["--task-sizes", "2", "2"], "add up to 4"),
        (["--task-sizes", "3", "3", "--tasks", "3"], "give only one"),
        (["--method", "pectp", "--pectp.only-task", "9"], "beyond the last"),
        (["--lr", "1e39"], "--lr"),
        (["--method", "ranpac", "--adapter", "none", "--ridge-width", "1000000"], "--ridge-width"),
        (["--ridge-width", "10000000000"], "--ridge-width 10000000000 needs"),
        (["--task-classes", "nowhere.json"], "nowhere.json: No such file"),
        (["--batch-size", "0"], "--batch-size"),
        (["--lr", "nan"], "--lr"),
        (["--retention", "ipg,opg"], "'opg'"),
        (["--method", "simplecil", "--retention", "ipg"], "does not apply"),
        (["--pearl.depth", "7"], "6 blocks"),
        (["--backbone", "vit_bose_patch16_224"], "did you mean vit_base_patch16_224"),
        (["--backbone", "vit_base_patch16_224.nothing"], "augreg_in21k"),
        (["--backbone", "resnet18"], "ResNet"),
        (["--backbone", "vit_tiny_patch16_224"], "does not fit"),
        (["--image-size", "40"], "16-pixel patches"),
        (["--weights", "nowhere.safetensors"], "nowhere.safetensors"),
        (["--weights", __file__], "not a safetensors"),
        (["--device", "tpu"], "tpu"),
        (["--device", "cuda:99"], "cuda:99"),
        (["--shards", "nowhere"], "python -m data_shards.pack"),
    ],
    ids=lambda value: " ".join(value)[:40] if isinstance(value, list) else "",
)
def test_bad_input_ends_in_one_line_before_training(train, refusal, tmp_path, flags, cause):
    assert cause in refusal(train, *flags)
    assert not (tmp_path / "run" / "model.safetensors").exists()


def test_a_flag_that_cannot_be_parsed_is_named(train, capsys):
    for flags in (["--bogus"], ["--epochs", "many"], ["--pearl.depth", "deep"]):
        with pytest.raises(SystemExit, match="2"):
            train(*flags)
        assert flags[0] in capsys.readouterr().err


def test_by_default_every_task_has_two_classes(train, tmp_path):
    assert all(min(even_sizes(classes, default_count(classes))) >= 2 for classes in range(2, 300))
    assert default_count(20) == default_count(1000) == 10
    ten = pack(write_photos(tmp_path / "ten", "abcdefghij", train=2, test=1), tmp_path / "packed", progress=False)
    tasks = read_results(train("--shards", ten.folder))["tasks"]
    assert [(len(task["classes"]), bool(task["trace"])) for task in tasks] == [(2, True)] * 5


@pytest.mark.parametrize(
    ("flags", "mirrored"),
    [((), False), (("--flip",), True), (("--as-published",), True), (("--as-published", "--no-flip"), False)],
)
def test_left_and_right_stay_apart_unless_mirroring_is_asked_for(train, tmp_path, monkeypatch, flags, mirrored):
    ramp, seen, prepare = np.tile(np.linspace(0, 255, 32).astype(np.uint8), (32, 1)), set(), Stepper.prepare
    for name, pixels in {"left": ramp[:, ::-1], "right": ramp}.items():
        (tmp_path / "arrows" / name).mkdir(parents=True)
        for n in range(8):
            Image.fromarray(pixels).save(tmp_path / "arrows" / name / f"{n}.png")

    def watched(self, images, targets):
        seen.update(zip(targets[:, 0].tolist(), (images[:, 0, 0, -1] > images[:, 0, 0, 0]).tolist(), strict=True))
        return prepare(self, images, targets)

    monkeypatch.setattr(Stepper, "prepare", watched)
    arrows = pack(tmp_path / "arrows", tmp_path / "packed", holdout=0, progress=False).folder
    assert read_results(train("--shards", arrows, "--order-seed", None, *flags))["config"]["flip"] == mirrored
    assert seen == {(0, False), (1, True)} | ({(0, True), (1, False)} if mirrored else set())


def test_no_network_for_the_weights(shards, tmp_path):
    flags = ["--shards", shards, "--out", tmp_path / "run"]
    done = run_module("engine.train", *flags, HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert "cannot download timm/vit_base_patch16_224.augreg_in21k" in line
    assert "--weights" in line


def test_a_damaged_shard_is_named_before_training(train, refusal, shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "copy")
    tar = sorted(copy.glob("*.tar"))[0]
    data = bytearray(tar.read_bytes())
    data[len(data) // 2] ^= 1
    tar.write_bytes(data)
    assert tar.name in refusal(train, "--shards", copy)
    assert not (tmp_path / "run" / "model.safetensors").exists()


def test_a_loss_that_is_not_finite_stops_the_run(train, refusal, tmp_path):
    assert "not finite at step" in refusal(train, "--method", "pectp", "--lr", 1e30)
    assert not (tmp_path / "run" / "model.safetensors").exists()


def test_a_step_skipped_by_the_fp16_scaler_does_not(train, monkeypatch):
    monkeypatch.setattr("engine.methods.pearl.ADAPTATION", dataclasses.replace(ADAPTATION, loss_scale=2.0**24))
    run = train("--precision", "fp16", "--tasks", 1, "--epochs", 4)
    trace = read_results(run)["tasks"][0]["trace"]
    assert trace["gradient_norm"][0] is None
    assert trace["gradient_norm"][-1] > 0
    assert trace["loss_scale"][-1] < 2**24
    assert all(tensor.isfinite().all() for tensor in tensors_of(run).values())


def test_features_that_are_not_finite_stop_the_run(train, refusal, small_flags, tmp_path):
    state = load_file(small_flags[small_flags.index("--weights") + 1])
    state["blocks.0.mlp.fc1.weight"] *= 1e6
    save_file(state, tmp_path / "huge.safetensors")
    flags = ["--weights", tmp_path / "huge.safetensors", "--method", "simplecil", "--precision", "fp16"]
    assert "not finite" in refusal(train, *flags)


def test_a_batch_that_does_not_fit_names_the_flag(train, refusal, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("engine.model.step.Stepper.step", out_of_memory)
    assert "lower --batch-size (6)" in refusal(train)
    monkeypatch.undo()
    assert read_results(train("--batch-size", 3))["finished"]  # the failed attempt has not claimed the folder


def test_a_first_task_without_test_images_leaves_the_run_its_figures(train, tmp_path):
    write_photos(tmp_path / "photos", "ab", test=0)
    shards = pack(write_photos(tmp_path / "photos", "cd"), tmp_path / "shards", progress=False).folder
    results = read_results(train("--method", "simplecil", "--shards", shards, "--tasks", 2, "--order-seed", None))
    assert results["curve"][0] is None
    assert results["final_accuracy"] == results["average_accuracy"] == results["tested_accuracy"] > 50
