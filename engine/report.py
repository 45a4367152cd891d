"""`python -m engine.report RUN...`. It reads each run's results.json alone, and needs no PyTorch."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from data_shards import cli
from data_shards.files import write_whole
from engine.errors import FlagError, NacreError
from engine.reporting.comparison import Grid, Group, arrange, group_runs
from engine.reporting.figure import CREATOR, as_figure
from engine.reporting.page import OPENING, render
from engine.reporting.table import FIRST, LAST, as_csv, as_latex, as_markdown

log = logging.getLogger(__name__)

TEX_OPENING, MARKDOWN_OPENING = "% Nacre report. It needs \\usepackage{booktabs}.\n", "<!-- Nacre report -->\n"


def _finished(groups: Sequence[Group]) -> Grid:
    kept = []
    for group in groups:
        for folder in (folder for folder, run in group.runs.items() if not run["finished"]):
            log.warning("%s is left out: it is not finished", folder)
        if runs := {folder: run for folder, run in group.runs.items() if run["finished"]}:
            kept.append(Group(group.name, runs))
    if not kept:
        raise NacreError("none of the runs is finished; an .html report shows them as they stand")
    return arrange(kept)


# By extension: what an earlier report, and nothing else, matches; and its contents.
FORMATS: dict[str, tuple[str, Callable[[Sequence[Group]], str | bytes]]] = {
    **dict.fromkeys((".html", ".htm"), (f"^{re.escape(OPENING)}", render)),
    ".csv": (f"^{FIRST},.*,{LAST}\n", lambda groups: as_csv(_finished(groups))),
    ".tex": (
        rf"^{re.escape(TEX_OPENING)}(?s:.*)\\end\{{tabular}}\n\Z",
        lambda groups: TEX_OPENING + as_latex(_finished(groups)),
    ),
    ".md": (
        rf"^{MARKDOWN_OPENING}\n(\|.*\n)+\Z",
        lambda groups: f"{MARKDOWN_OPENING}\n{as_markdown(_finished(groups))}",
    ),
    ".pdf": (rf"/Creator \({CREATOR}\)", lambda groups: as_figure(_finished(groups), "pdf")),
    ".svg": (f"<dc:title>{CREATOR}<", lambda groups: as_figure(_finished(groups), "svg")),
}


@dataclass(frozen=True)
class Command:
    """Compare runs on a page, in a table or in a figure. Runs that differ only in their seeds are averaged."""

    runs: Annotated[Positional[tuple[Path, ...]], arg(metavar="RUN...")]
    """The runs' folders, or folders of runs."""
    out: Path = Path("report.html")
    """An .html, .csv, .tex, .md, .pdf or .svg file. An earlier report is replaced, and any other file is not."""

    def __post_init__(self) -> None:
        if not self.runs:
            raise FlagError("give at least one run's folder")
        if self.out.suffix.lower() not in FORMATS:
            raise FlagError(f"--out must end in one of {', '.join(FORMATS)}")


def report(command: Command) -> None:
    out, (mark, write) = command.out, FORMATS[command.out.suffix.lower()]
    if out.exists() and not (out.is_file() and re.search(mark.encode(), out.read_bytes())):
        raise NacreError(f"{out} already exists and is not a report; give another --out")
    written = write(group_runs(command.runs))
    write_whole(out, written if isinstance(written, bytes) else written.encode(errors="replace"))
    print(f"the report is in {out}")


def main(args: Sequence[str] | None = None, prog: str = "python -m engine.report") -> None:
    cli.run(Command, report, prog=prog, errors=(NacreError,), args=args)


if __name__ == "__main__":
    cli.start(main)
