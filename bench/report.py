"""Keeps each machine's results, and turns them into tables. `python -m bench.report` rewrites the docs' tables."""

import json
import os
import re
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bench import ROOT
from nacre_kernels.dispatch import source_digest

CONTENDERS = ("nacre", "stock", "shared", "eager")
TITLES = {"stock": "Stock", "shared": "Shared trunk", "eager": "Eager"}
RESULTS = Path(os.environ.get("NACRE_BENCH_RESULTS") or ROOT / "bench" / "results")
PAGE = ROOT / "docs" / "performance.md"
START, END = "<!-- tables -->\n", "<!-- end of tables -->"


def save(machine: Mapping[str, Any], rows: Mapping[str, Any]) -> Path:
    """Rows that did not run this time stay as they were. A row is replaced whole, so its ratios come from one run."""
    path = RESULTS / (re.sub(r"\W+", "-", machine["name"].lower()).strip("-") + ".json")
    earlier = json.loads(path.read_bytes())["rows"] if path.exists() else {}
    RESULTS.mkdir(exist_ok=True)
    text = json.dumps({"machine": machine, "rows": earlier | dict(rows)}, indent=1, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")
    return path


def _time(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}" if seconds < 999 else f"{seconds:.0f} s"


def _baseline(other: Mapping[str, Any] | None, seconds: float) -> list[str]:
    if other is None:
        return ["", ""]
    ratio = f"{other['seconds'] / seconds:.2f}"
    return [_time(other["seconds"]), f"{ratio} ‡" if other.get("old_baseline") else f"**{ratio}**"]


def _is_stale(run: Mapping[str, Any]) -> bool:
    return run["kernels"] != source_digest()


def _legend(letter: str, run: Mapping[str, Any]) -> str:
    software = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    commit = f"commit {run['commit']}" if run["commit"] else "commit not recorded"
    return f"- Run {letter}: {commit}; {software}." + " † **Older than today's kernels.**" * _is_stale(run)


def table(machine: Mapping[str, Any], rows: Mapping[str, Any]) -> str:
    """The rows, then what each was measured with."""
    rows = {name: row for name, row in rows.items() if "nacre" in row}
    baselines = [name for name in TITLES if any(name in row for row in rows.values())]
    header = ["Row", "Nacre", *(cell for name in baselines for cell in (TITLES[name], "×")), "Images/s", "Of peak"]
    header += [*["GiB, Nacre / stock"] * machine["gpu"], "Run"]
    lines, runs = [header, ["---"] + ["---:"] * (len(header) - 1)], []
    for name, row in rows.items():
        seconds = row["nacre"]["seconds"]
        cells = [name, _time(seconds), *(cell for other in baselines for cell in _baseline(row.get(other), seconds))]
        cells.append(f"{row['images'] / seconds:,.0f}" if row["images"] else "")
        cells.append(f"{row['flops'] / seconds / machine['product_peak']:.0%}" if row["flops"] else "")
        if machine["gpu"]:
            held = [row[c]["memory"] for c in CONTENDERS[:2] if "memory" in row.get(c, {})]
            cells.append(" / ".join(f"{size / 2**30:.2f}" for size in held))
        runs += [row["run"]] * (row["run"] not in runs)
        lines.append([*cells, string.ascii_uppercase[runs.index(row["run"])] + " †" * _is_stale(row["run"])])
    notes = [_legend(letter, run) for letter, run in zip(string.ascii_uppercase, runs, strict=False)]
    if any("‡" in cell for cells in lines for cell in cells):
        notes.append("- ‡ Against the [old baseline](#method), which was slower.")
    return "\n".join([*(f"| {' | '.join(cells)} |" for cells in lines), "", *notes])


def rewrite(page: Path, results: Path) -> None:
    sections, machines = [], [json.loads(path.read_bytes()) for path in sorted(results.glob("*.json"))]
    for saved in sorted(machines, key=lambda saved: not saved["machine"]["gpu"]):
        machine = saved["machine"]
        host = f"Host: {machine['processor']}. " if machine["gpu"] else ""
        peak = f"Matrix-product peak: {machine['product_peak'] / 1e12:.3g} TFLOP/s."
        sections.append(f"### {machine['name']}\n\n{host}{peak}\n\n{table(machine, saved['rows'])}\n")
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    page.write_text(before + START + "\n".join(sections) + END + rest.partition(END)[2], encoding="utf-8")


if __name__ == "__main__":
    rewrite(PAGE, RESULTS)
