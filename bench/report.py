"""Keeps each machine's results, and turns them into tables. `python -m bench.report` rewrites the docs' tables."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

CONTENDERS = ("nacre", "stock", "eager")
RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def save(machine: Mapping[str, Any], rows: Mapping[str, Any]) -> Path:
    """Rows that did not run this time stay as they were. A row is replaced whole, so its ratios come from one run."""
    path = RESULTS / (re.sub(r"\W+", "-", machine["name"].lower()).strip("-") + ".json")
    earlier = json.loads(path.read_text())["rows"] if path.exists() else {}
    RESULTS.mkdir(exist_ok=True)
    path.write_text(json.dumps({"machine": machine, "rows": earlier | dict(rows)}, indent=1, ensure_ascii=False) + "\n")
    return path


def _time(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}" if seconds < 999 else f"{seconds:.0f} s"


def table(machine: Mapping[str, Any], rows: Mapping[str, Any]) -> str:
    baselines = CONTENDERS[1:] if machine["gpu"] else CONTENDERS[2:]
    header = ["Row", "Nacre", *(cell for name in baselines for cell in (name.title(), "×")), "Images/s", "Of peak"]
    header += ["GiB, Nacre / stock"] * machine["gpu"]
    lines = [header, ["---"] + ["---:"] * (len(header) - 1)]
    for name, row in rows.items():
        if "nacre" not in row:
            continue
        seconds = row["nacre"]["seconds"]
        cells = [name, _time(seconds)]
        for baseline in baselines:
            other = row.get(baseline, {}).get("seconds")
            cells += [_time(other), f"**{other / seconds:.2f}**"] if other else ["", ""]
        cells.append(f"{row['images'] / seconds:,.0f}" if row["images"] else "")
        cells.append(f"{row['flops'] / seconds / machine['product_peak']:.0%}" if row["flops"] else "")
        if machine["gpu"]:
            held = [row[c]["memory"] for c in CONTENDERS[:2] if "memory" in row.get(c, {})]
            cells.append(" / ".join(f"{size / 2**30:.2f}" for size in held))
        lines.append(cells)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main() -> None:
    sections = []
    for results in sorted(
        (json.loads(p.read_text()) for p in RESULTS.glob("*.json")), key=lambda r: not r["machine"]["gpu"]
    ):
        machine = results["machine"]
        software = ", ".join(f"{name} {machine['versions'][name]}" for name in ("torch", "triton", "timm"))
        host = f"Host: {machine['processor']}. " if machine["gpu"] else ""
        peak = f"Matrix-product peak: {machine['product_peak'] / 1e12:.3g} TFLOP/s."
        sections.append(f"### {machine['name']}\n\n{host}{software}. {peak}\n\n{table(machine, results['rows'])}\n")
    before, start, rest = PAGE.read_text().partition("<!-- tables -->\n")
    _, end, after = rest.partition("<!-- end of tables -->")
    PAGE.write_text(before + start + "\n".join(sections) + end + after)


if __name__ == "__main__":
    main()
