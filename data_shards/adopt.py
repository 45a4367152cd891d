"""Index WebDataset tars from elsewhere with choices of one's own: `python -m data_shards.adopt LOCATION`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

from tyro.conf import OmitArgPrefixes, Positional, arg

from data_shards import cli
from data_shards._foreign.indexing import Choices
from data_shards.locate import open_shards


@dataclass(frozen=True)
class Command:
    """Index WebDataset tars that were written elsewhere, replacing any earlier index. The tars are only read."""

    location: Annotated[Positional[str], arg(metavar="LOCATION")]
    """A folder or URL of tars."""
    choices: OmitArgPrefixes[Choices] = field(default_factory=Choices)


def _run(command: Command) -> None:
    print(open_shards(command.location, command.choices))


def main(args: Sequence[str] | None = None, prog: str = "python -m data_shards.adopt") -> None:
    cli.run(Command, _run, prog=prog, args=args)


if __name__ == "__main__":
    cli.start(main)
