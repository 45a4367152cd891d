"""`python -m engine.train`. PyTorch is imported only once the flags and the shards have been found sound."""

from collections.abc import Sequence
from typing import Any

from data_shards import cli
from data_shards.index import ShardSet
from engine import demo
from engine.command import TrainCommand
from engine.errors import NacreError


def defaults_for(command: TrainCommand) -> TrainCommand | None:
    """What the flags that were not given fall back to, where that depends on those that were."""
    if command.parent:
        from engine.storage import SavedModel

        return TrainCommand(settings=SavedModel.open(command.parent).settings)
    return None if command.shards else demo.DEFAULTS


def train(command: TrainCommand) -> dict[str, Any]:
    """Runs or resumes the command, and returns the contents of its results.json."""
    shards = ShardSet.open(command.shards) if command.shards else demo.demo_shards()
    from engine.run import Run
    from engine.runtime.world import World

    return Run(command, shards, World())()


def main(args: Sequence[str] | None = None) -> None:
    cli.run(TrainCommand, train, prog="python -m engine.train", errors=(NacreError,), args=args, defaults=defaults_for)


if __name__ == "__main__":
    main()
