"""`nacre classes MODEL`. Listing needs no PyTorch."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, UseAppendAction, arg

from data_shards import cli
from data_shards._sources.names import class_name
from data_shards.files import why_not_new
from data_shards.text import visible
from engine.cli.use import say
from engine.errors import FlagError, NacreError
from engine.store.saved import SavedModel

Repeated = UseAppendAction[tuple[tuple[str, ...], ...]]  # so that a second use is not lost


@dataclass(frozen=True, kw_only=True)
class Command:
    """List a model's classes with their image counts, or write a copy in which some are renamed, merged or removed."""

    model: Annotated[Positional[Path], arg(metavar="MODEL")]
    """The folder of a model or a run, which is left untouched."""
    rename: Annotated[Repeated, arg(metavar="OLD NEW")] = ()
    """Give a class another name."""
    merge: Annotated[Repeated, arg(metavar="A B")] = ()
    """Make A's images part of the class B."""
    remove: Annotated[Repeated, arg(metavar="NAME...")] = ()
    """Drop these classes."""
    out: Annotated[Path | None, arg(metavar="NEW")] = None
    """A new or empty folder for the edited model."""

    def __post_init__(self) -> None:
        edits = [name for name in ("rename", "merge", "remove") if getattr(self, name)]
        if len(edits) > 1:
            raise FlagError(f"give --{edits[0]} or --{edits[1]}, not both")
        if bool(edits) != bool(self.out):
            raise FlagError(f"--{edits[0]} needs --out NEW" if edits else "--out needs --rename, --merge or --remove")
        if [len(names) for names in self.rename or self.merge] not in ([], [2]):
            raise FlagError(f"--{edits[0]} takes two names, once; put a name that has spaces in quotes")


def _known(typed: str, names: list[str]) -> str:
    for spelling in (typed, class_name(typed)):
        if spelling in names:
            return spelling
    close = difflib.get_close_matches(typed, names, 1)
    raise NacreError(f"the model has no class {typed!r}" + (f"; did you mean {close[0]!r}?" if close else ""))


def _fates(command: Command, names: list[str]) -> dict[str, str | None]:
    if command.remove:
        return dict.fromkeys(_known(name, names) for typed in command.remove for name in typed)
    if command.merge:
        one, other = (_known(name, names) for name in command.merge[0])
        if one == other:
            raise NacreError(f"{one!r} cannot be merged with itself")
        return {one: other}
    old, new = _known(command.rename[0][0], names), class_name(command.rename[0][1])
    if new in names:
        raise NacreError(f"the model already has a class {new!r}" + "; --merge joins the two" * (new != old))
    if not new.strip() or new.encode(errors="replace").decode() != new:
        raise NacreError(f"{new!r} is no name for a class: it is blank, or not valid UTF-8")
    return {old: new}


def classes(command: Command) -> None:
    saved = SavedModel.open(command.model)
    if command.out:
        if reason := why_not_new(command.out):
            raise NacreError(reason)
        fates = _fates(command, saved.record.classes)
        from engine.model.editing import write_edited

        write_edited(saved, fates, command.out)
        saved = SavedModel.open(command.out)
    lines = (f"{saved.record.counts.get(name, '?'):>6}  {visible(name)}" for name in sorted(saved.record.classes))
    say("\n".join(["images  class", *lines]))


def main(args: Sequence[str] | None = None, prog: str = "python -m engine.classes") -> None:
    cli.run(Command, classes, prog=prog, errors=(NacreError,), args=args)


if __name__ == "__main__":
    cli.start(main)
