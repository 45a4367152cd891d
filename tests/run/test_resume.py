"""Whatever ends a run, the same command takes it to exactly the uninterrupted result."""

import dataclasses
import fcntl
import json
import shutil
import signal

import pytest
from safetensors.torch import load_file, save_file

from data_shards.pack import pack
from engine.errors import NacreError
from engine.run.checkpoints import Checkpoints
from engine.runtime.device import Runtime
from engine.store.saved import SavedModel
from nacre_kernels.measure import error
from tests.commands import fitted, read_results, run_module, write_photos
from tests.models import assert_same_tensors
from tests.runtime.launchers import deepspeed, finish, torchrun

MOVED = "adapters.up.0.weight"  # which starts at zero
STEP = "engine.model.step:Stepper.step"
EVERY_STEP = ["--checkpoint-seconds", "0"]
# Three tasks of 6 steps each. Calls are counted within each process, which resumes where the one before stopped.
KILLS = [
    ("SIGKILL", STEP, 4),  # within the first task
    ("killed while writing", "engine.run.checkpoints:write_progress", 2),  # a checkpoint within it
    ("SIGKILL", "engine.model.features:TestSet.confusion", 1),  # trained but not yet saved
    ("SIGKILL", "engine.store.saved:write_summaries", 1),  # between the model and its JSON files
    ("SIGKILL", STEP, 3),  # within the second task
    ("killed while writing", "engine.run.checkpoints:write_model", 1),  # its model, over the first task's
    ("SIGKILL", "engine.store.saved:write_summaries", 2),  # finished but for the JSON files
]
STOPS = [("SIGTERM", STEP, 3), ("SIGINT", STEP, 5), ("full disk", "engine.run.checkpoints:write_model", 1)]


@pytest.fixture(scope="module", params=["pearl", "pectp"])
def attempts(request, shards, small_flags, tmp_path_factory):
    """The folder, and each sequence's outcomes."""
    root = tmp_path_factory.mktemp("mishaps")
    flags = ["--shards", str(shards), *fitted(small_flags, request.param), "--tasks", "3", "--method", request.param]
    sequences = {"calm": ([], []), "killed": (EVERY_STEP, KILLS), "stopped": ([], STOPS)}
    jobs = {
        name: [[[*flags, *extra, "--out", str(root / name)], *mishap] for mishap in [*mishaps, (None, None, 0)]]
        for name, (extra, mishaps) in sequences.items()
    }
    (root / "jobs.json").write_text(json.dumps([job for sequence in jobs.values() for job in sequence]))
    done = run_module("tests.mishaps", root / "jobs.json", OMP_NUM_THREADS="1")
    assert done.returncode == 0, done.stderr
    outcomes = map(json.loads, done.stdout.splitlines())
    return root, {name: [next(outcomes) for _ in sequence] for name, sequence in jobs.items()}


def assert_same_run(one, other):
    assert_same_tensors(one, other)
    results = [read_results(run) for run in (one, other)]
    assert results[0]["matrix"] == results[1]["matrix"]
    assert [task["trace"] for task in results[0]["tasks"]] == [task["trace"] for task in results[1]["tasks"]]


def test_killed_at_many_points(attempts):
    root, outcomes = attempts
    signals = [signal.SIGKILL if mishap == "SIGKILL" else signal.SIGXFSZ for mishap, *_ in KILLS]
    assert [outcome["status"] for outcome in outcomes["killed"]] == [-number for number in signals] + [0]
    assert "resuming after step" in outcomes["killed"][1]["stderr"]
    assert_same_run(root / "killed", root / "calm")

    def kept(name):
        return [file for file in outcomes[name][-1]["files"] if "tfevents" not in file]

    assert kept("killed") == kept("calm")


def test_a_signal_saves_the_very_step_and_a_full_disk_loses_nothing(attempts):
    root, outcomes = attempts
    term, interrupt, full, last = outcomes["stopped"]
    assert [outcome["status"] for outcome in outcomes["stopped"]] == [130, 130, 1, 0]
    assert "run the same command" in term["stderr"]
    assert "task 1: 6 steps, resuming after step 3" in interrupt["stderr"]
    assert "task 2: 6 steps, resuming after step 2" in full["stderr"]
    assert "error: cannot write" in full["stderr"]
    assert "task 1:" not in last["stderr"]
    assert_same_run(root / "stopped", root / "calm")


@pytest.mark.parametrize("launcher", [torchrun, deepspeed])
def test_sigterm_to_a_launcher_saves_a_checkpoint(shards, small_flags, tmp_path, launcher):
    process = launcher(2, "engine.train", "--shards", shards, *small_flags, "--epochs", 10**6, "--out", tmp_path)
    seen = ""
    while " steps" not in seen:
        seen += process.stdout.readline()
        assert process.poll() is None, seen
    process.terminate()
    finish(process, status=None, timeout=60)  # which also waits for the ranks, as they hold its output
    assert len(load_file(tmp_path / "progress.safetensors")["log"]) > 0


def test_checkpoints_come_by_the_clock(train, monkeypatch):
    clock, kept, keep = iter(range(0, 10**6, 100)), [], Checkpoints.keep
    monkeypatch.setattr("engine.run.checkpoints.time", type("Time", (), {"monotonic": lambda: next(clock)}))
    monkeypatch.setattr(Checkpoints, "keep", lambda self, state: (kept.append(len(state.log)), keep(self, state)))
    train("--tasks", 1)  # 16 steps of 100 seconds
    assert kept == [3, 6, 9, 12, 15, 16]


def test_a_folder_in_use_is_refused(train, refusal, tmp_path):
    (tmp_path / "run").mkdir()
    with (tmp_path / "run" / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another run is using" in refusal(train)


@pytest.mark.parametrize("stop_at", ["engine.model.features.TestSet.confusion", None], ids=["unfinished", "finished"])
def test_other_data_or_weights_are_refused(train, refusal, photos, small_flags, tmp_path, monkeypatch, stop_at):
    if stop_at:
        with monkeypatch.context() as patch:
            patch.setattr(stop_at, lambda _: signal.raise_signal(signal.SIGINT))
            refusal(train)
    else:
        train()
    more = write_photos(shutil.copytree(photos, tmp_path / "more"), ["ant"], train=9)
    assert "shards differ" in refusal(train, "--shards", pack(more, tmp_path / "other", progress=False).folder)
    state = load_file(small_flags[small_flags.index("--weights") + 1])
    save_file(state | {"norm.bias": state["norm.bias"] + 1}, tmp_path / "other.safetensors")
    assert "weights" in refusal(train, "--weights", tmp_path / "other.safetensors")
    assert "--image-size was 32, and is now 48" in refusal(train, "--image-size", 48)


@pytest.mark.parametrize("precisions", [("fp16", "fp32"), ("fp32", "fp16")])
def test_a_task_resumes_on_hardware_with_another_default_precision(train, refusal, monkeypatch, precisions):
    expected, choose, keep = (
        load_file(train("--tasks", 1, out="calm") / "model.safetensors"),
        Runtime.choose,
        Checkpoints.keep,
    )

    def stop_at_step_3(self, state):
        self.stopping = len(state.log) == 3
        keep(self, state)

    monkeypatch.setattr(Checkpoints, "keep", stop_at_step_3)
    legs = iter(precisions)
    monkeypatch.setattr(Runtime, "choose", lambda *args: dataclasses.replace(choose(*args), precision=next(legs)))
    refusal(train, "--tasks", 1, *EVERY_STEP)
    run = train("--tasks", 1, *EVERY_STEP)
    assert error(load_file(run / "model.safetensors")[MOVED], expected[MOVED]) < 0.05
    assert read_results(run)["tasks"][0]["trace"]["loss_scale"][-1] == (65536 if precisions[1] == "fp16" else 1)


def test_a_signal_during_a_runs_last_save_stops_the_next_run(train, refusal, monkeypatch, tmp_path):
    finish_writing = Checkpoints.finish_writing

    def interrupted(self):
        finish_writing(self)
        if (self.folder / "results.json").exists():
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Checkpoints, "finish_writing", interrupted)
    assert "interrupted" in refusal(train, "--tasks", 1, "--seeds", 0, 1)
    assert [run.name for run in (tmp_path / "run").iterdir()] == ["order-1993-seed-0"]


def test_a_model_that_changes_while_it_is_read_is_never_mixed(train):
    saved = SavedModel.open(train("--tasks", 2))
    shutil.copy(train("--tasks", 3, out="later") / "model.safetensors", saved.folder)
    with pytest.raises(NacreError, match="try again"):
        saved.tensors()
