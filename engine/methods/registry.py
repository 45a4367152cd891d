"""Finds a method by the name that `--method` takes, and fits settings to it."""

import dataclasses
import pkgutil
from collections.abc import Iterable, Mapping
from importlib.metadata import entry_points
from typing import Any

from engine.backbone.load import full_name
from engine.data.budget import host_memory
from engine.errors import FlagError, NacreError
from engine.methods.base import Method
from engine.settings import Settings, flag, flatten, nest

METHODS = {
    "nacre": "engine.methods.nacre:Nacre",
    "pearl": "engine.methods.pearl:Pearl",
    "pectp": "engine.methods.pectp:Pectp",
    "ranpac": "engine.methods.ranpac:RanPac",
    "simplecil": "engine.methods.simplecil:SimpleCil",
    "l2p": "engine.methods.l2p:L2p",
    "dualprompt": "engine.methods.dualprompt:DualPrompt",
    "coda": "engine.methods.coda:Coda",
    "aper-adapter": "engine.methods.aper:AperAdapter",
    "aper-vpt-deep": "engine.methods.aper:AperVptDeep",
    "aper-vpt-shallow": "engine.methods.aper:AperVptShallow",
    "aper-ssf": "engine.methods.aper:AperSsf",
    "ease": "engine.methods.ease:Ease",
}
ENTRY_POINTS = "nacre.methods"


def installed() -> dict[str, str]:
    return {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}


def method_type(name: str) -> type[Method]:
    """Imports what `name` says, so a name that was read from a file has to pass `trusted` first."""
    target = METHODS.get(name) or installed().get(name, name)
    if ":" not in target:
        choices = ", ".join(METHODS | installed())
        raise FlagError(f"unknown --method {name!r}; choose from {choices}, or give my_package.module:MyMethod")
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise FlagError(f"cannot import --method {name} ({error})") from error
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise FlagError(f"--method {name} is no subclass of engine.methods.base.Method")
    return found


def trusted(stored: str, named: str | None, where: object) -> str:
    """The name by which to import a stored model's method. `named` is the user's; a file's word is not enough."""
    if stored in METHODS or (named is None and any(stored in pair for pair in installed().items())):
        if named not in (None, stored):
            raise NacreError(f"--method must stay {stored}, as in {where}")
        return stored
    if named is None:
        raise NacreError(
            f"{where} was trained with the method {stored!r}, which is not installed as an entry point; "
            "if you trust its code, name it again with --method my_package.module:MyMethod"
        )
    return named


def refuse_unread(settings: Iterable[Settings], given: Iterable[str]) -> None:
    """Refuses the first of the `given` names that none of the `settings` would make use of."""
    read = {each.method: method_type(each.method).names_read(each) for each in settings}
    for name in given:
        if not any(name in names for names in read.values()):
            raise FlagError(
                f"{flag(name)} does not apply to --method {' or '.join(read)}, which with these flags would ignore it"
            )


def used(settings: Settings) -> dict[str, Any]:
    """The values, by full name, of just the settings that the method reads. Its options' defaults are filled in."""
    method = method_type(settings.method)
    names, flat = method.names_read(settings), settings.flat()
    given = nest({name: value for name, value in flat.items() if name in names})
    groups: Mapping[str, Any] = {name: kind(**given.get(name, {})) for name, kind in method.options.items()}
    flat |= flatten({name: dataclasses.asdict(group) for name, group in groups.items()})
    return {name: value for name, value in flat.items() if name in names}


def resolve(settings: Settings, tasks: int) -> Settings:
    """Drops what the method ignores, and fixes each default that depends on anything, so that it stays put."""
    flip = settings.as_published if settings.flip is None else settings.flip
    settings = Settings(**nest(used(settings.changed({"backbone": full_name(settings.backbone), "flip": flip}))))
    if "ridge_width" in used(settings) and (needed := 8 * settings.ridge_width**2) > host_memory():
        raise FlagError(
            f"--ridge-width {settings.ridge_width} needs {needed // 10**9:,} GB, "
            f"but this machine has {host_memory() / 1e9:,.0f} GB"
        )
    return settings.changed(method_type(settings.method).planned(settings, tasks))
