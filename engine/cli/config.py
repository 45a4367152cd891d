"""`--config FILE.toml`: its keys become flags, and its [sweep] table one command line per combination."""

import argparse
import itertools
import json
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from data_shards.index import short_name
from data_shards.limits import read_text
from data_shards.locate import without_credentials
from engine.cli.flags import flag_names
from engine.errors import FlagError
from engine.settings import flag, flatten

LISTED = {"method": "methods", "seed": "seeds", "order_seed": "order_seeds"}  # which the flags already sweep


def command_lines(typed: Sequence[str]) -> dict[str, list[str]]:
    """Each combination's flags, by the name of its subfolder, which is empty if nothing is swept."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)  # the other flags may be unsound without it
    finder.add_argument("--config", type=Path)
    if (file := finder.parse_known_args(typed)[0].config) is None:
        return {"": list(typed)}
    try:
        table = tomllib.loads(read_text(file))
    except tomllib.TOMLDecodeError as error:
        raise FlagError(f"--config {file} is not TOML: {error}") from error
    swept = table.pop("sweep", {})
    if not isinstance(swept, dict) or not all(isinstance(each, list) and each for each in flatten(swept).values()):
        raise FlagError(f"each key under [sweep] in {file} takes a list of values, such as lr = [0.01, 0.03]")
    given = {name for arg in typed for name in flag_names(arg)}
    given |= {name for pair in LISTED.items() if given.intersection(pair) for name in pair}
    fixed, swept = (
        {name: value for key, value in flatten(part).items() if (name := key.replace("-", "_")) not in given}
        for part in (table, swept)
    )
    for name in swept.keys() & LISTED.keys():
        fixed.pop(name, None)
        fixed[LISTED[name]] = swept.pop(name)
    if unsweepable := sorted(swept.keys() & {"out", "deepspeed_config", "list_recipes"}):
        raise FlagError(f"{flag(unsweepable[0])} cannot be swept")
    lines = {}
    for values in itertools.product(*(list(enumerate(each)) for each in swept.values())):
        chosen = dict(zip(swept, values, strict=True))
        name = "-".join(_word(key, swept[key], place) for key, (place, _) in chosen.items())
        settings = fixed | {key: value for key, (_, value) in chosen.items()}
        lines[name] = [*(arg for item in settings.items() for arg in _flag(*item)), *typed]
    return lines


def _word(key: str, values: Sequence[object], place: int) -> str:
    """For a folder's name. Values that would be spelt alike are numbered."""
    words = [short_name(Path(without_credentials(str(value))).name).lower() for value in values]
    word = words[place] + f"-{place + 1}" * (words.count(words[place]) > 1)
    return word if key == "shards" else f"{flag(key)[2:]}-{word}"


def _flag(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        group, dot, field = name.rpartition(".")
        return [flag(name if value else f"{group}{dot}no_{field}")]
    return [flag(name), *map(str, value)] if isinstance(value, list) else [f"{flag(name)}={value}"]


def as_toml(values: Mapping[str, Any]) -> str:
    """Of flags by their full names. JSON's strings, numbers and lists are TOML's too."""
    given = {name: value for name, value in values.items() if value not in (None, ())}
    return "".join(
        f"{flag(name)[2:]} = {json.dumps(value, ensure_ascii=False, default=str)}\n" for name, value in given.items()
    )
