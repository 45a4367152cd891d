"""The benchmarks' tables."""

import shutil

from bench import report
from nacre_kernels.dispatch import source_digest


def test_the_docs_tables_are_those_of_the_saved_rows_and_todays_kernels(tmp_path):
    page = shutil.copy(report.PAGE, tmp_path / "page.md")
    report.rewrite(page, report.RESULTS)
    assert page.read_bytes() == report.PAGE.read_bytes(), "run python -m bench.report"


def test_old_rows_and_old_baselines_are_marked():
    def row(kernels, **stock):
        run = {"commit": f"c{kernels[:3]}", "kernels": kernels, "versions": {"torch": "2.11"}}
        return {"flops": 0, "images": 0, "nacre": {"seconds": 1}, "stock": {"seconds": 2, **stock}, "run": run}

    rows = {"new": row(source_digest()), "old": row("000", old_baseline=True)}
    _, _, new, old, _, first, second, _ = report.table({"gpu": False}, rows).splitlines()
    assert new == "| new | 1 s | 2 s | **2.00** |  |  | A |"
    assert old == "| old | 1 s | 2 s | 2.00 ‡ |  |  | B † |"
    assert "Older" not in first
    assert second.startswith("- Run B: commit c000; torch 2.11. † **Older")
