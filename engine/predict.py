"""`python -m engine.predict RUN IMAGE_OR_FOLDER...`"""

import math
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import FlagCreatePairsOff, Positional, arg

from data_shards import cli
from data_shards.text import visible
from engine.cli import lines
from engine.cli.use import InferenceFlags, say
from engine.errors import FlagError, NacreError
from engine.settings import require_range


@dataclass(frozen=True, kw_only=True)
class Command(InferenceFlags):
    """Classify images with a run's model: one line per image, with its path and its best classes and scores."""

    images: Annotated[Positional[tuple[Path, ...]], arg(metavar="IMAGE_OR_FOLDER...")]
    """Image files, and folders to search at any depth."""
    top: int = 1
    """How many classes to list for each image."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object a line, with path, label, known, known_score and top."""
    csv: FlagCreatePairsOff[bool] = False
    """Print a table with the same, for a spreadsheet."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "", 1, math.inf, "top")
        if self.json and self.csv:
            raise FlagError("give --json or --csv, not both")
        if not self.images:
            raise FlagError("give at least one image or folder after RUN")


def predict(command: Command) -> None:
    learner = command.load()
    from engine.model.inference import Unreadable

    failed, line = False, lines.as_json if command.json else lines.as_csv if command.csv else lines.as_text
    if command.csv:
        say(lines.csv_header(min(command.top, len(learner.classes))))
    with closing(learner.stream(command.images, top=command.top)) as results:
        for result in results:
            if isinstance(result, Unreadable):
                failed = True
                print(f"error: {visible(result)}", file=sys.stderr)
            else:
                say(line(result))
    if failed:
        raise SystemExit(1)


def main(args: Sequence[str] | None = None, prog: str = "python -m engine.predict") -> None:
    cli.run(Command, predict, prog=prog, errors=(NacreError,), args=args)


if __name__ == "__main__":
    cli.start(main)
