"""Reports as tables and figures."""

import csv
import json
import shutil
from xml.dom import minidom

import numpy as np
import pytest

from engine import report
from engine.train import main
from tests.commands import read_results, write_photos

ODD = "=a_b|$c$&<d>"


@pytest.fixture(scope="module")
def runs(shards, small_flags, tmp_path_factory):
    """Two methods with two seeds on the animals, and one run on a set with an awkward name and uneven classes."""
    root = tmp_path_factory.mktemp("table")
    odd = write_photos(root / ODD, ["owl", "hen"], test=2)
    for path in sorted((odd / "train" / "hen").iterdir())[:3]:
        path.rename(odd / "test" / "owl" / f"hen-{path.name}")
    common = [*small_flags, "--ridge-width", "4", "--out", str(root / "runs"), "--methods", "ranpac"]
    main(["--shards", str(shards), *common, "simplecil", "--seeds", "0", "1"])
    main(["--shards", str(odd), *common])
    return root / "runs"


def written(runs, path):
    for _ in range(2):  # the second replaces the first
        report.main([str(runs), "--out", str(path)])
    return path


def test_csv_has_the_runs_means(runs, tmp_path):
    ranpac, simplecil = csv.DictReader(written(runs, tmp_path / "t.csv").read_text().splitlines())
    finals = [read_results(run)["final_accuracy"] for run in runs.glob("ranpac-order-*")]
    assert (ranpac["Method"], simplecil["Method"]) == ("ranpac", "simplecil")
    assert (ranpac["animals final"], ranpac["animals final deviation"]) == (
        f"{np.mean(finals):.2f}",
        f"{np.std(finals, ddof=1):.2f}",
    )
    by_class = read_results(runs / "ranpac")["by_class"].values()
    assert float(ranpac[f"'{ODD} balanced"]) == pytest.approx(
        np.mean([each["accuracy"] for each in by_class]), abs=0.01
    )
    assert simplecil[f"'{ODD} final"] == ""
    assert "animals balanced" not in ranpac
    adapters = 6 * (2 * 64 * 64 + 2 * 64)
    assert (ranpac["Trained parameters"], simplecil["Trained parameters"]) == (str(adapters + 2 * 64 + 1), "0")


@pytest.mark.parametrize(
    ("name", "bold", "odd"),
    [
        ("t.tex", "\\textbf{%.2f} $\\pm$ 0.00", r"=a\_b\textbar{}\$c\$\&\textless{}d"),
        ("t.md", "**%.2f** ± 0.00", r"=a\_b\|\$c\$\&\<d"),
    ],
)
def test_the_best_is_bold_and_names_are_escaped(runs, tmp_path, name, bold, odd):
    text = written(runs, tmp_path / name).read_text()
    assert bold % read_results(runs / "simplecil-order-1993-seed-0")["final_accuracy"] in text
    assert odd in text


def test_figures(runs, tmp_path):
    svg = minidom.parse(str(written(runs, tmp_path / "f.svg")))
    assert {ODD, "animals", "ranpac", "simplecil"} <= {
        node.firstChild.data for node in svg.getElementsByTagName("text")
    }
    assert written(runs, tmp_path / "f.pdf").read_bytes().startswith(b"%PDF")


def test_an_unfinished_run_is_left_out(runs, tmp_path, caplog):
    copy = shutil.copytree(runs, tmp_path / "runs")
    (copy / "ranpac" / "results.json").write_text(json.dumps(read_results(copy / "ranpac") | {"finished": False}))
    assert "balanced" not in written(copy, tmp_path / "t.md").read_text()
    assert "not finished" in caplog.text


@pytest.mark.parametrize("name", ["t.csv", "t.tex", "t.md", "t.pdf", "t.svg", "t.docx"])
def test_no_other_file_is_replaced(runs, tmp_path, refusal, name):
    (tmp_path / name).write_text("Method,mine\n")
    assert ("must end in" if "docx" in name else "not a report") in refusal(written, runs, tmp_path / name)
