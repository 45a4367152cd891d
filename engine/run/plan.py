"""All that one run is to do, with nothing left to a default."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_shards.index import ShardSet, short_name
from engine.methods.registry import method_type, used
from engine.settings import Hardware, Settings, flatten, nest
from engine.store.record import FORMAT_VERSION, Identity, Tasks
from engine.store.saved import SavedModel


@dataclass(frozen=True)
class Plan:
    settings: Settings  # resolved
    tasks: Tasks  # the parent's first
    sources: list[ShardSet]  # what is learnt from, then any further test images
    validation: float | None
    parent: SavedModel | None
    weights: Path | None
    hardware: Hardware
    checkpoint_seconds: float
    origin: dict[str, Any]  # the flags behind all this, for results.json
    out: Path | None
    begun_in_format: int = FORMAT_VERSION
    resolved: str = ""  # a --config file that gives this plan

    @property
    def identity(self) -> Identity:
        data, parent = [source.digest for source in self.sources], self.parent.digest if self.parent else None
        return Identity(
            nest(used(self.settings)), self.tasks, self.hardware.precision, data, parent, self.validation,
            begun_in_format=self.begun_in_format,
        )  # fmt: skip

    @property
    def folder(self) -> Path:
        """Without `out`, its hash covers what the method reads and is not a default: a new flag leaves it alone."""
        if self.out:
            return self.out
        groups = {name: vars(kind()) for name, kind in method_type(self.settings.method).options.items()}
        defaults = Settings().flat() | flatten(groups)
        settings = {name: value for name, value in used(self.settings).items() if value != defaults[name]}
        facts = dataclasses.asdict(self.identity) | {
            "settings": settings,
            "weights": self.weights and str(self.weights),
        }
        mark = json.dumps({k: v for k, v in facts.items() if v and k != "begun_in_format"}, sort_keys=True)
        name = short_name(self.settings.method.rpartition(":")[2])
        return Path("runs", f"{self.sources[0].name}-{name}-{hashlib.sha256(mark.encode()).hexdigest()[:6]}")
