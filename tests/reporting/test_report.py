"""`engine.report`, and the TensorBoard log."""

import errno
import json
import os
from xml.dom import minidom

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from data_shards.pack import pack
from engine import report
from engine.model.model import Model
from engine.reporting.comparison import group_runs
from tests.commands import read_results, run_module, write_photos
from tests.models import contents


def page_of(path):
    """The page's body. Every element in it is closed, so a strict parser reads it."""
    text = path.read_text()
    return minidom.parseString(text[text.index("<body>") : text.index("</html>")])


def text_of(node):
    return node.data if node.nodeType == node.TEXT_NODE else "".join(map(text_of, node.childNodes))


def cards(page, title):
    return [card for card in page.getElementsByTagName("section") if text_of(card.firstChild) == title]


def rows_of(card):
    return [
        [text_of(cell) for cell in row.childNodes if cell.nodeType == cell.ELEMENT_NODE]
        for row in card.getElementsByTagName("tr")[1:]
    ]


def test_the_page_compares_runs_and_averages_seeds(train, tmp_path):
    seeds = [train("--seed", n, "--order-seed", n, "--ridge-width", 4, out=f"seeds/{n}") for n in range(3)]
    others = [train("--method", "simplecil", out="plain"), train("--ridge-width", 50, out="wider")]
    done = run_module("engine.report", tmp_path / "seeds", *others, seeds[0], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    page, results = page_of(tmp_path / "report.html"), [read_results(run) for run in seeds]

    summary = rows_of(cards(page, "Summary")[0])
    assert [row[:2] for row in summary] == [
        ["pearl, ridge-width 4", "3"], ["simplecil", "1"], ["pearl, ridge-width 50", "1"],
    ]  # fmt: skip
    for cell, key in zip(summary[0][-3:], ("average_accuracy", "final_accuracy", "forgetting"), strict=True):
        values = [run[key] for run in results]
        assert cell == f"{np.mean(values):.2f} ± {np.std(values, ddof=1):.2f}"
    (curves,) = cards(page, "Accuracy")
    assert [len(curves.getElementsByTagName(shape)) for shape in ("polyline", "polygon")] == [3, 1]
    plotted = [float(text_of(dot).split(": ")[1].split()[0]) for dot in curves.getElementsByTagName("circle")[:3]]
    assert plotted == pytest.approx(np.mean([run["curve"] for run in results], axis=0), abs=0.01)

    first = results[0]
    matrix = [[float(cell) for cell in row[1:]] for row in rows_of(cards(page, "Accuracy matrix")[0])]
    assert matrix == first["matrix"]
    worst = first["most_confused"][0]
    confused = rows_of(cards(page, "Most confused classes")[0])
    assert confused[0] == [worst["true"], worst["predicted"], f"{worst['images']} of 4"]
    assert rows_of(cards(page, "Time per phase")[0])[2][3] == f"{read_results(others[1])['seconds']['train']:.1f}"
    assert [len(cards(page, title)) for title in ("α over time", "mae over time", "Forgetting")] == [4, 4, 1]
    assert not any(word in (tmp_path / "report.html").read_text() for word in ("src=", "href=", "url(", "<script"))


def test_a_run_is_labelled_by_its_own_settings_and_its_maths(train):
    runs = [train("--method", "ranpac", "--tasks", n, out=f"ranpac-{n}") for n in (2, 3)]
    runs += [train("--method", "ranpac", "--tasks", 2, "--as-published", out="published")]
    assert [group.name for group in group_runs(runs)] == ["ranpac, tasks 2", "ranpac, tasks 3", "ranpac, as published"]


def test_a_report_that_cannot_be_written_leaves_the_last_one(train, refusal, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    report.main(flags := [str(train()), "--out", str(out := tmp_path / "pages" / "page.html")])
    before, other = contents(out.parent), str(train("--seed", 1, out="other"))
    monkeypatch.setattr(os, "fsync", full_disk)
    assert refusal(report.main, [other, *flags]) == f"error: {out}: No space left on device"
    assert contents(out.parent) == before


def test_class_names_stay_text_and_a_run_may_have_no_tests(train, tmp_path):
    names = ["<img src=x>", '"><b>&amp;', "=1+1", "Zèbre"]
    shards = pack(write_photos(tmp_path / "odd", names, train=2, test=0), tmp_path / "packed", progress=False)
    run = train("--shards", shards.folder, "--tasks", 1, out="<i>")
    report.main([str(run), "--out", str(tmp_path / "page.html")])
    page = page_of(tmp_path / "page.html")
    assert {text_of(name) for name in page.getElementsByTagName("bdi")} == {*names, str(run)}
    assert rows_of(cards(page, "Summary")[0]) == [["pearl", "1", "1", "0 of 4", "n/a", "n/a", "n/a"]]


def test_a_report_replaces_only_a_report(train, refusal, tmp_path):
    run, out = train("--method", "simplecil"), ["--out", str(tmp_path / "page.html")]
    for _ in range(2):
        report.main([str(run), *out])
    (run / "mine.html").write_text("<!doctype html>")
    assert "not a report" in refusal(report.main, [str(run), "--out", str(run / "mine.html")])
    (tmp_path / "empty").mkdir()
    assert "holds no results.json" in refusal(report.main, [str(tmp_path / "empty"), *out])
    for text in ("{", "[]", json.dumps({"format_version": 1})):
        (tmp_path / "results.json").write_text(text)
        assert "damaged" in refusal(report.main, [str(tmp_path), *out])


def test_tensorboard_has_every_point_once_after_a_resume(train, tmp_path, monkeypatch):
    def logged(tag):
        return [(event.step, event.value) for event in EventAccumulator(str(run)).Reload().Scalars(tag)]

    def stop_at_the_last_task(model, *args):
        if len(model.tasks) == 2:
            raise KeyboardInterrupt
        return learn(model, *args)

    run, learn = tmp_path / "run", Model.learn
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Model, "learn", stop_at_the_last_task)
        train()
    assert [step for step, _ in logged("test/accuracy")] == [1, 2]
    (events,) = run.glob("*tfevents*")
    events.write_bytes(events.read_bytes()[:-7])  # as a crash would leave it

    results = read_results(train())
    np.testing.assert_allclose(logged("test/accuracy"), list(enumerate(results["curve"], 1)), rtol=1e-6)
    losses = [loss for task in results["tasks"] for loss in task["trace"]["loss"]]
    np.testing.assert_allclose(logged("train/loss"), list(enumerate(losses, 1)), rtol=1e-6)
    assert [step for step, _ in logged("train/alpha")] == list(range(7, 19))
