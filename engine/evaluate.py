"""`python -m engine.evaluate RUN --shards DIR`"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from tyro.conf import FlagCreatePairsOff

from data_shards import cli
from data_shards.locate import DISK_CACHE_GB
from data_shards.text import some_of, visible
from engine.cli.use import InferenceFlags, say
from engine.errors import NacreError
from engine.model.sources import as_shards
from engine.settings import require_range
from engine.store.results import percent

if TYPE_CHECKING:
    from engine.model.learner import Evaluation

NAMES_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class Command(InferenceFlags):
    """Score a run's model on labelled images, overall and per class. Classes are matched by name."""

    shards: str
    """A folder made by `python -m data_shards.pack`, or a folder of class folders."""
    split: Literal["test", "all"] = "test"
    """Which images to score. A set with no test split is scored whole."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object instead of the table."""
    disk_cache_gb: float = DISK_CACHE_GB
    """Disk space for the parts of remote shards that have been read."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "", 0, math.inf, "disk_cache_gb")


def _lines(evaluation: "Evaluation") -> Iterator[str]:
    yield "accuracy  images  class"
    for name, score in sorted(evaluation["by_class"].items()):
        yield f"{percent(score['accuracy']):>8}  {score['images']:>6}  {visible(name)}"
    if untested := evaluation["untested_classes"]:
        yield f"not covered, for want of images: {some_of(sorted(untested), NAMES_SHOWN)}"
    if unknown := evaluation["unknown_classes"]:
        yield f"left out, as the model does not know them: {some_of(unknown, NAMES_SHOWN)}"
    covered = len(evaluation["by_class"])
    images = "test images" if evaluation["split"] == "test" else "images (the whole set, not a test split)"
    yield (
        f"accuracy {percent(evaluation['accuracy'])} on {evaluation['test_images']:,} {images} "
        f"of {covered} of the model's {covered + len(untested)} classes"
    )


def evaluate(command: Command) -> None:
    with as_shards(command.shards, progress=True, disk_cache_gb=command.disk_cache_gb) as shards:
        evaluation = command.load().evaluate(shards, split=command.split)
    say(json.dumps(evaluation) if command.json else "\n".join(_lines(evaluation)))


def main(args: Sequence[str] | None = None, prog: str = "python -m engine.evaluate") -> None:
    cli.run(Command, evaluate, prog=prog, errors=(NacreError,), args=args)


if __name__ == "__main__":
    cli.start(main)
