"""What decides a model's result (`Settings`), and what only decides where and how fast it is computed (`Hardware`)."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from tyro.conf import DisallowNone, arg

from engine.errors import FlagError

ORDER_SEED = 1993  # the papers' class order


def flag(name: str) -> str:
    """A setting's name, such as "pearl.slice_rows", as it is typed."""
    return f"--{name.replace('_', '-')}"


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    """Settings by their full names: {"pearl": {"depth": 2}} becomes {"pearl.depth": 2}."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        flat |= {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, Mapping) else {name: value}
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        group, _, field = name.rpartition(".")
        (nested.setdefault(group, {}) if group else nested)[field] = value
    return nested


def changes(options: Any) -> dict[str, Any]:
    """The fields of a dataclass that are not at their defaults."""
    defaults = vars(type(options)())
    return {name: value for name, value in vars(options).items() if value != defaults[name]}


def require_range(owner: object, prefix: str, low: float, high: float, *names: str) -> None:
    """Raises a FlagError naming the flag of the first field in `names` that is set and not a number in the range."""
    for name in names:
        value = getattr(owner, name)
        if value is not None and not (low <= value <= high and math.isfinite(value)):
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise FlagError(f"{flag(prefix + name)} must be {bounds}, not {value}")


@dataclass(frozen=True)
class CommonSettings:
    """What decides the result. A setting left at None takes the method's own value."""

    method: Annotated[str, arg(metavar="NAME")] = "pearl"
    """How new classes are learnt: one of Nacre's methods, an installed one, or my_package.module:MyMethod."""
    backbone: str = "vit_base_patch16_224.augreg_in21k"
    """A timm model name, with the tag of its weights."""
    image_size: int | None = None
    """The input's side in pixels. Default: the checkpoint's."""
    preprocess: Literal["native", "pilot"] = "native"
    """The checkpoint's own preprocessing, or that of the papers' tables."""
    epochs: int | None = None
    """Epochs of every task, the first included unless --first-epochs is given."""
    first_epochs: int | None = None
    """Epochs of the first task."""
    batch_size: int | None = None
    """Images per step, over all ranks."""
    lr: float | None = None
    """The learning rate at the start of each task."""
    weight_decay: float | None = None
    """The optimiser's weight decay."""
    adapter: Literal["first-task", "none"] = "first-task"
    """Whether PEARL and RanPAC train adapters on the first task."""
    retention: str | None = None
    """Comma-separated terms among ipg, opg-block, opg-dim, opg-patch, opg-point and opg-logit, or none.
    Default: ipg,opg-block,opg-dim for PECTP and none for PEARL."""
    ridge_width: int = 10_000
    """Columns of the ridge head's random projection."""
    seed: int = 0
    """Seeds initialisation, sample order, augmentation and dropout."""
    fast: bool = False
    """Train on a random part of each image's patches, and reuse what is frozen about a few views of it."""
    flip: DisallowNone[bool | None] = None
    """Mirror half of the training images. Default: only with --as-published."""
    as_published: bool = False
    """Use the papers' maths wherever Nacre's defaults depart from it. --recipe implies this."""

    def __post_init__(self) -> None:
        require_range(self, "", 1, math.inf, "image_size", "batch_size", "ridge_width")
        require_range(self, "", 0, math.inf, "epochs", "first_epochs", "seed")
        require_range(self, "", 0, 1e30, "lr", "weight_decay")


COMMON = tuple(field.name for field in dataclasses.fields(CommonSettings))


@dataclass(frozen=True, init=False)
class Settings(CommonSettings):
    """The common settings, and a method's own by group: `Settings(epochs=5, pearl={"depth": 3})`.

    A group may also be given as the method's dataclass.
    """

    options: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)

    def __init__(self, *common: Any, options: Mapping[str, Any] | None = None, **named: Any) -> None:
        groups = dict(options or {})
        for name, value in list(named.items()):
            if name not in COMMON and (isinstance(value, Mapping) or dataclasses.is_dataclass(value)):
                groups[name] = dict(named.pop(name)) if isinstance(value, Mapping) else changes(named.pop(name))
        object.__setattr__(self, "options", groups)
        super().__init__(*common, **named)

    def __hash__(self) -> int:
        return hash(json.dumps(self.flat(), sort_keys=True))

    def group[Options](self, name: str, kind: type[Options]) -> Options:
        """The flags `--name.*`, as the dataclass that declares them."""
        return kind(**self.options.get(name, {}))

    def flat(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in COMMON} | flatten(self.options)

    def given(self) -> dict[str, Any]:
        """Those of `flat` that have been set."""
        defaults = Settings().flat()
        return {name: value for name, value in self.flat().items() if name not in defaults or value != defaults[name]}

    def changed(self, flat: Mapping[str, Any]) -> "Settings":
        return Settings(**nest(self.flat() | dict(flat)))


@dataclass(frozen=True)
class Hardware:
    """Where and how the work runs."""

    device: str = "auto"
    """cpu, cuda or cuda:N. Default: a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Default: fp32 on a CPU, and the method's own 16-bit format on a GPU."""
    compile: bool = True
    """Use torch.compile on a GPU."""
    graphs: bool = True
    """Replay each step as a CUDA graph on a GPU."""
    accumulate: int = 1
    """Split each rank's batch into this many parts, to save memory. The result stays the same."""
    eval_batch_size: int | None = None
    """Images per pass when extracting features. Default: 256 on a GPU, 32 on a CPU."""
    cache_gb: float | None = None
    """Memory for decoded images and frozen features. Default: 40% of the GPU's, or else 25% of the host's."""
    kernels: Literal["auto", "triton", "library"] = "auto"
    """auto takes each Triton kernel that passes its first-use check on this GPU; triton never falls back."""

    def __post_init__(self) -> None:
        require_range(self, "", 1, math.inf, "accumulate", "eval_batch_size")
        require_range(self, "", 0, math.inf, "cache_gb")
