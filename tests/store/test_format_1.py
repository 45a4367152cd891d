"""Shards, models and unfinished runs as commit 0a2717b wrote them. write_format_1.py says how they were made."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from data_shards.locate import open_shards
from data_shards.verify import verify
from engine import Learner, classes, report
from engine.reporting.comparison import group_runs
from engine.run.checkpoints import Checkpoints
from engine.train import main
from tests.commands import read_results
from tests.models import CPU, contents

ARCHIVE = Path(__file__).with_name("format_1.tar.xz")
with tarfile.open(ARCHIVE) as archive:
    CASES = json.load(archive.extractfile("expected.json"))
TWELVE = list(CASES)[:12]  # one for each method of the time
WITH_A_MODEL = [name for name, case in CASES.items() if case["stored"]]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    shutil.unpack_archive(ARCHIVE, folder := tmp_path_factory.mktemp("format-1"), filter="data")
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(unpacked, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "copy"))


def assert_scores(folder, expected):
    """Up to the rounding of another processor."""
    predictions = Learner.load(folder, hardware=CPU).predict("images", top=99)
    found = [{entry.label: entry.score for entry in prediction.top} for prediction in predictions]
    assert found == [pytest.approx(scores, abs=1e-4) for scores in expected]


def test_classes_can_be_renamed_and_removed_but_have_no_counts(capsys, refusal):
    one, other, *rest = Learner.load("simplecil", hardware=CPU).classes
    classes.main(["simplecil", "--remove", one, "--out", "fewer"])
    assert f"?  {other}" in capsys.readouterr().out
    assert Learner.load("fewer", hardware=CPU).classes == [other, *rest]
    assert "without its classes' image counts" in refusal(
        classes.main, ["simplecil", "--merge", one, other, "--out", "x"]
    )


def test_the_shards_are_whole():
    verify(shards := open_shards("first"))
    assert (len(shards.classes), len(shards.train), len(shards.test)) == (10, 40, 10)


@pytest.mark.parametrize("name", WITH_A_MODEL)
def test_a_model_gives_its_scores_also_when_saved_again(name):
    assert_scores(name, CASES[name]["stored"])
    Learner.load(name, hardware=CPU).save("again")
    assert_scores("again", CASES[name]["stored"])


@pytest.mark.parametrize("name", CASES)
def test_the_command_that_began_a_run_finishes_it_as_that_commit_would(name):
    for _ in range(2):  # the second time, it finds format 2
        main([*CASES[name]["flags"], "--out", name])
    assert_scores(name, CASES[name]["finished"])


@pytest.mark.parametrize("name", TWELVE)
def test_as_published_is_that_commits_method(name):
    flags = [*CASES[name]["flags"], "--as-published", "--out", "fresh"]
    ignored = ["--ridge-width"] * (name not in ("pearl", "ranpac")) + ["--epochs", "--batch-size"] * (
        name == "simplecil"
    )
    for flag in ignored:
        del flags[flags.index(flag) : flags.index(flag) + 2]
    main(flags)
    assert_scores("fresh", CASES[name]["finished"])


def test_a_run_that_is_stopped_again_keeps_its_old_defaults(monkeypatch, refusal):
    flags, keep = [*CASES["first-task"]["flags"], "--out", "first-task"], Checkpoints.keep
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "keep", lambda self, state: (setattr(self, "stopping", True), keep(self, state)))
        assert "interrupted" in refusal(main, flags)
    assert "--lr was None, and is now 0.5" in refusal(main, [*flags, "--lr", "0.5"])
    assert "--flip was True, and is now False" in refusal(main, [*flags, "--no-flip"])
    main(flags)
    assert_scores("first-task", CASES["first-task"]["finished"])


@pytest.mark.parametrize("name", TWELVE)
def test_a_model_is_extended_with_its_own_settings(name):
    before = contents(Path(name))
    main(["--from", name, "--shards", "second", "--test-shards", "first", "--out", "more", "--device", "cpu"])
    results = read_results(Path("more"))
    assert results["config"]["as_published"]
    assert results["curve"][0] == read_results(Path(name))["curve"][0]
    assert (len(results["by_class"]), contents(Path(name))) == (4, before)
    if name in ("pectp", "simplecil"):
        assert_scores("more", CASES["added" if name == "pectp" else "finished"]["finished"])


def test_old_results_are_reported_without_their_faults():
    """That commit claimed 100% over classes that it had not tested, and recorded PEARL's settings for any method."""
    assert read_results(Path("finished"))["final_accuracy"] == 100
    blind, ranpac = (group.first for group in group_runs([Path("finished"), Path("ranpac")]))
    assert (blind["curve"], blind["average_accuracy"], blind["tested_accuracy"]) == ([100, None], None, 100)
    assert "pearl" not in ranpac["config"]
    assert (ranpac["config"]["ridge_width"], blind["config"]["ridge_width"]) == (32, None)
    report.main(WITH_A_MODEL)
    assert "ranpac, as published" in Path("report.html").read_text()
