"""`nacre learn SOURCE --out MODEL`. PyTorch is imported only once the images have been found sound."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from tyro.conf import FlagCreatePairsOff, Positional, arg

from data_shards import cli
from data_shards.files import require_writable, why_not_new
from data_shards.index import ShardSet
from data_shards.locate import DISK_CACHE_GB
from data_shards.text import counted, visible
from data_shards.threads import cores
from engine.cli.use import say
from engine.data.fingerprints import fingerprints, unlearnt_tests
from engine.errors import FlagError, NacreError
from engine.model.sources import as_shards
from engine.settings import Hardware, Settings, flag, require_range
from engine.store import metrics
from engine.store.saved import SavedModel

if TYPE_CHECKING:
    from engine.model.learner import Learner

CONFUSIONS_SHOWN = 5


@dataclass(frozen=True, kw_only=True)
class Command:
    """Learn to classify photos, or add photos and classes to a model. No earlier photo is needed."""

    source: Annotated[Positional[str], arg(metavar="SOURCE")]
    """A folder with a subfolder of images per class; anything else that `nacre pack` takes; or shards."""
    out: Annotated[Path, arg(metavar="MODEL")]
    """A new or empty folder for the model."""
    parent: Annotated[Path | None, arg(name="from", metavar="OLD")] = None
    """The model to add to, which is left untouched."""
    backbone: Annotated[str | None, arg(metavar="NAME")] = None
    """A timm ViT. Default: Base on a GPU, Small on four cores or more, and otherwise Tiny."""
    epochs: int | None = None
    """How long the backbone adapts. Default: not at all on a CPU, and up to four epochs on a GPU."""
    image_size: int | None = None
    """The input's side in pixels. Default: the backbone's."""
    weights: Path | None = None
    """A local file with the backbone's weights, instead of timm's download."""
    device: str = "auto"
    """cpu, cuda or cuda:N. Default: a GPU if there is one."""
    skip_bad: FlagCreatePairsOff[bool] = False
    """List the files that cannot be read, and go on without them."""
    disk_cache_gb: float = DISK_CACHE_GB
    """Disk space for the parts of remote shards that have been read."""
    method: str | None = None
    """With --from: my_package.module:MyMethod, if its method is neither Nacre's own nor an installed entry point."""

    def __post_init__(self) -> None:
        require_range(self, "", 0, math.inf, "epochs", "disk_cache_gb")
        require_range(self, "", 1, math.inf, "image_size")
        if self.method and not self.parent:
            raise FlagError("--method only goes with --from; `nacre train` starts a model with another method")


def _learner(command: Command, saved: SavedModel | None) -> "Learner":
    from engine.backbone.load import full_name
    from engine.cli.choosing import backbone_for
    from engine.methods.registry import refuse_unread, resolve, trusted
    from engine.model.learner import Learner, runtime_for

    settings = saved.record.as_settings() if saved else Settings("nacre")
    settings = settings.changed({"method": trusted(settings.method, command.method, command.parent)})
    # Compiling would take longer than it saves on most collections.
    runtime = runtime_for(settings, Hardware(command.device, compile=False))
    if saved:
        held = {"backbone": settings.backbone, "image_size": saved.record.preprocess["size"]}
        given = {"backbone": command.backbone and full_name(command.backbone), "image_size": command.image_size}
        for name, value in held.items():
            if given[name] not in (None, value):
                raise NacreError(f"{flag(name)} must stay {value}, as in --from {saved.folder}")
    else:
        backbone = command.backbone or backbone_for(runtime.gpu)
        settings = settings.changed({"backbone": backbone, "image_size": command.image_size})
    if command.epochs is not None:
        refuse_unread([settings], ["epochs"])
    if command.epochs is not None or (settings.method == "nacre" and not runtime.gpu):
        settings = settings.changed({"epochs": command.epochs or 0})
    return Learner(resolve(settings, len(saved.record.tasks) if saved else 1), runtime, command.weights, saved)


def _announcement(learner: "Learner", shards: ShardSet, fresh: ShardSet) -> Iterator[str]:
    from engine.cli.choosing import duration, expected_seconds

    model, runtime = learner.model, learner.model.runtime
    if repeated := len(shards.train) - len(fresh.train):
        yield f"leaving out {counted(repeated, 'image')}: copies, or learnt already"
    if leaked := len(shards.test) - len(fresh.test):
        yield f"not testing on {counted(leaked, 'image')} that the model learns or has learnt"
    if len(fresh.train):
        schedule = model.next_schedule(len(set(fresh.train["label"])), len(fresh.train))
        amount = f"adapted for {counted(schedule.epochs, 'epoch')}" if schedule else "frozen"
        machine = "the GPU" if runtime.gpu else counted(cores(), "CPU core")
        yield f"using {model.settings.backbone}, {amount}, on {machine}"
        seconds = expected_seconds(model, fresh, schedule)
        yield f"learning {counted(len(fresh.train), 'image')} should take about {duration(seconds)}"


def _outcome(estimate: metrics.Estimate | None, where: str, classes: int) -> Iterator[str]:
    if not estimate:
        yield "no estimate of accuracy: there was no test image, and none could be held out"
        return
    part = f" of {estimate['classes']} of the {classes} classes" * (estimate["classes"] < classes)
    overall, by_class = (f"{estimate[key]:.1f}%" for key in ("accuracy", "class_mean"))
    unequal = f"; {by_class} if each class counts the same" * (by_class != overall)
    yield f"accuracy {overall} on {counted(estimate['images'], where)}{part}{unequal}"
    for n, mistake in enumerate(estimate["most_confused"][:CONFUSIONS_SHOWN]):
        pair = f"{visible(mistake['true'])} taken for {visible(mistake['predicted'])}"
        yield "most confused:\n" * (n == 0) + f"  {pair}: {counted(mistake['images'], 'image')}"


def learn(command: Command) -> None:
    if reason := why_not_new(command.out):
        raise NacreError(reason)
    require_writable(command.out)
    saved = SavedModel.open(command.parent) if command.parent else None
    if saved and command.out.resolve().is_relative_to(saved.folder.resolve()):
        raise NacreError(f"--out must lie outside --from {saved.folder}, which is left untouched")
    source = as_shards(
        command.source, True, skip_bad=command.skip_bad, near=command.out, disk_cache_gb=command.disk_cache_gb
    )
    with source as shards:
        say(shards.summary())
        learner = _learner(command, saved)
        learnt = np.concatenate([learner.model.seen[:, 0], fingerprints(shards, shards.train)])
        fresh = unlearnt_tests(learner.unlearnt(shards, shards.classes), learnt)
        for line in _announcement(learner, shards, fresh):
            say(line)
        scores = learner.learn(fresh)
    learner.save(command.out)
    classes = len(learner.classes)
    say(f"{visible(command.out)} knows {counted(classes, 'class', 'classes')}")
    if scores["test_images"]:
        say("\n".join(_outcome(metrics.estimate(scores), "test image", classes)))
    elif len(fresh.train):
        say("\n".join(_outcome(learner.history[-1]["held_out"], "held-out image", classes)))
    if cause := learner.model.uncalibrated:
        say(f"its predictions have no probabilities: {cause}")


def main(args: Sequence[str] | None = None, prog: str = "python -m engine.learn") -> None:
    cli.run(Command, learn, prog=prog, errors=(NacreError,), args=args)


if __name__ == "__main__":
    cli.start(main)
