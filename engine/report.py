"""`python -m engine.report RUN...`. It reads each run's results.json alone, and needs no PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from data_shards import cli
from data_shards.files import write_whole
from engine.errors import FlagError, NacreError
from engine.reporting.comparison import group_runs
from engine.reporting.page import OPENING, render


@dataclass(frozen=True)
class Command:
    """Compare runs on one self-contained HTML page. Runs that differ only in their seeds are averaged."""

    runs: Annotated[Positional[tuple[Path, ...]], arg(metavar="RUN...")]
    """The runs' folders, or folders of runs."""
    out: Path = Path("report.html")
    """The page. An earlier report is replaced, and any other file is not."""

    def __post_init__(self) -> None:
        if not self.runs:
            raise FlagError("give at least one run's folder")


def report(command: Command) -> None:
    out = command.out
    if out.exists() and not (out.is_file() and out.read_bytes().startswith(OPENING.encode())):
        raise NacreError(f"{out} already exists and is not a report; give another --out")
    write_whole(out, render(group_runs(command.runs)).encode(errors="replace"))
    print(f"the report is in {out}")


def main(args: Sequence[str] | None = None, prog: str = "python -m engine.report") -> None:
    cli.run(Command, report, prog=prog, errors=(NacreError,), args=args)


if __name__ == "__main__":
    cli.start(main)
