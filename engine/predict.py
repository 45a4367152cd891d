"""`python -m engine.predict RUN IMAGE_OR_FOLDER...`"""

import json
import math
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tyro.conf import FlagCreatePairsOff, Positional, arg

from data_shards import cli
from data_shards.text import visible
from engine.cli.use import InferenceFlags, collect_seldom, say
from engine.errors import FlagError, NacreError
from engine.settings import require_range

if TYPE_CHECKING:
    from engine.model.inference import Prediction


@dataclass(frozen=True, kw_only=True)
class Command(InferenceFlags):
    """Classify images with a run's model: one line per image, with its path and its best classes and scores."""

    images: Annotated[Positional[tuple[Path, ...]], arg(metavar="IMAGE_OR_FOLDER...")]
    """Image files, and folders to search at any depth."""
    top: int = 1
    """How many classes to list for each image."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object a line, with path, label and top."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "", 1, math.inf, "top")
        if not self.images:
            raise FlagError("give at least one image or folder after RUN")


def _line(prediction: "Prediction", as_json: bool) -> str:
    if as_json:
        top = [score._asdict() for score in prediction.top]
        return json.dumps({"path": str(prediction.path), "label": prediction.label, "top": top})
    return "\t".join([visible(prediction.path), *(f"{visible(name)}\t{score:.4f}" for name, score in prediction.top)])


def predict(command: Command) -> None:
    learner = command.load()
    from engine.model.inference import Unreadable

    failed = False
    with closing(learner.stream(command.images, top=command.top)) as results:
        for result in results:
            if isinstance(result, Unreadable):
                failed = True
                print(f"error: {visible(result)}", file=sys.stderr)
            else:
                say(_line(result, command.json))
    if failed:
        raise SystemExit(1)


def main(args: Sequence[str] | None = None) -> None:
    cli.run(Command, predict, prog="python -m engine.predict", errors=(NacreError,), args=args)


if __name__ == "__main__":
    collect_seldom()
    main()
