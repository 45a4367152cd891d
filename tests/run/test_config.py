"""Config files, their sweeps, and the protocols."""

import json

import pytest

from engine.model.model import Model
from engine.train import main
from tests.commands import read_results, write_photos
from tests.models import assert_same_tensors


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "config.toml").write_text(text, encoding)
        return tmp_path / "config.toml"

    return write


def test_keys_are_flags_and_typed_ones_win(train, config):
    file = config("tasks = 2\nflip = true\nlr = 0.5\n[pearl]\ndepth = 1", "utf-8-sig")
    flags = ("--lr", 0.02, "--no-flip")
    assert_same_tensors(train("--config", file, *flags), train("--tasks", 2, "--pearl.depth", 1, *flags, out="typed"))


@pytest.mark.parametrize(
    "flags",
    [
        ("--method", "pectp", "--pectp.no-fusion", "--order-seed", "None", "--base", 4, "--increment", 2, "--shots", 3),
        ("--recipe", "pearl-cifar100", "--tasks", 2, "--validation", 0.25, "--seed", 4),
    ],
)
def test_a_runs_resolved_file_repeats_it(train, tmp_path, flags):
    first = train(*flags)
    main(["--config", str(first / "resolved.toml"), "--device", "cpu", "--out", str(tmp_path / "again")])
    assert_same_tensors(first, tmp_path / "again")
    assert (first / "resolved.toml").read_text() == (tmp_path / "again" / "resolved.toml").read_text()


def test_a_sweep_goes_on_past_a_failure_and_resumes(shards, small_flags, config, tmp_path, monkeypatch, capsys):
    sets = [str(shards), str(write_photos(tmp_path / "Birds", ["owl", "hen"]))]
    file = config(f'tasks = 1\n[sweep]\nshards = {json.dumps(sets)}\nlr = [0.1, 0.2]\nmethod = ["simplecil", "ranpac"]')
    args, learn, learnt = ["--config", str(file), *small_flags, "--out", str(tmp_path / "runs")], Model.learn, []

    def watched(self, *rest):
        learnt.append(self.settings.lr)
        return 1 / 0 if len(learnt) == 2 else learn(self, *rest)

    monkeypatch.setattr(Model, "learn", watched)
    with pytest.raises(SystemExit):
        main(args)
    assert "1 of 6 runs failed" in capsys.readouterr().err
    main(args)
    assert learnt == [None, 0.1, 0.2, None, 0.1, 0.2, 0.1]
    names = ["lr-0.1-ranpac", "lr-0.1-simplecil", "lr-0.2-ranpac"]
    assert sorted(run.parent.name for run in tmp_path.glob("runs/*/results.json")) == [
        f"{data}-{name}" for data in ("animals", "birds") for name in names
    ]


@pytest.mark.parametrize(
    ("text", "message"), [("tasks = ", "not TOML"), ("[sweep]\nlr = 0.1", "list of values"), ("shots = 0", "--shots")]
)
def test_a_faulty_file_is_refused(train, refusal, config, text, message):
    assert message in refusal(train, "--config", config(text))


def test_protocols(train, refusal):
    run = train("--method", "simplecil", "--base", 3, "--increment", 2, "--long-tail", 8)
    assert [len(task["classes"]) for task in read_results(run)["tasks"]] == [3, 2, 1]
    assert list(json.loads((run / "model.json").read_text())["counts"].values()) == [8, 5, 3, 2, 2, 1]
    assert "the shards differ" in refusal(train, "--method", "simplecil", "--base", 3, "--increment", 2)
    results = read_results(train("--method", "simplecil", "--increment", 3, "--shots", 2, out="shots"))
    assert [(task["train_images"], task["test_images"]) for task in results["tasks"]] == [(6, 12), (6, 24)]
