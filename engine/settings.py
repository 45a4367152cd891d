"""What decides a model's result (`Settings`), and what only decides where and how fast it is computed (`Hardware`)."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import tyro

from engine.methods import METHODS

RETENTION_TERMS = ("ipg", "opg-block", "opg-dim", "opg-patch", "opg-point", "opg-logit")


def require_range(owner: object, prefix: str, low: float, high: float, *names: str) -> None:
    """Raises a ValueError naming the flag of the first field in `names` that is set and not a number in the range."""
    for name in names:
        value = getattr(owner, name)
        if value is not None and not (low <= value <= high and math.isfinite(value)):
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise ValueError(f"--{prefix}{name.replace('_', '-')} must be {bounds}, not {value}")


@dataclass(frozen=True)
class PearlSettings:
    """PEARL's prompt encoder (SPA) and negative feedback (NKA)."""

    tokens: int = 4
    """H: the keys and values in each prefix."""
    depth: int = 2
    """L: the encoder's blocks, and how many of the ViT's last blocks get a prefix."""
    pool: int = 100
    """The pool's length over all planned tasks."""
    slice_rows: int | None = None
    """Pool rows per task. Default: max(1, pool // tasks)."""
    positions: Literal["segmented", "continual"] = "segmented"
    """Encode each row's task number, or its place in the sequence."""
    first_gradient: float = 0.01
    """The share of its gradient that the encoder gets on the first task, where no memory holds the prefix back."""
    momentum: Literal["nka", "fixed"] = "nka"
    """Whether α follows the feedback or stays at its start."""
    alpha: float = 0.99
    """α at the start of each later task."""
    alpha_min: float = 0.7
    """The lower bound of the sigmoid."""
    alpha_max: float = 0.999
    """The upper bound of the sigmoid."""
    gamma: float = 0.99
    """γ: the share of α that each step keeps."""
    gain: float = 12500.0
    """λ: the scale of the divergence."""
    sigmoid: Literal["plain", "steep"] = "plain"
    """sigmoid(mae), or sigmoid(10·(mae - 0.5))."""
    divergence: Literal["mae", "mse", "kl", "cosine"] = "mae"
    """How the old and new logits are compared."""

    def __post_init__(self) -> None:
        require_range(self, "pearl.", 1, math.inf, "tokens", "depth", "pool", "slice_rows")
        require_range(self, "pearl.", 0, 1, "first_gradient", "alpha", "alpha_max", "gamma")
        require_range(self, "pearl.", 0, self.alpha_max, "alpha_min")
        require_range(self, "pearl.", 0, math.inf, "gain")


@dataclass(frozen=True)
class PectpSettings:
    """PECTP's prompts and classifier."""

    tokens: int = 5
    """Prompt tokens per block, also for APER's VPT."""
    prompt_range: float = 0.0
    """Prompts start uniform in plus or minus this, also for APER's VPT."""
    fusion: bool = True
    """Classify on the plain backbone's feature joined to the prompted one."""
    head_init: Literal["random", "copy"] = "random"
    """How the training head's new rows start: at random, or as the previous task's."""
    only_task: int | None = None
    """Train the prompts on this task alone, counted from 1."""

    def __post_init__(self) -> None:
        require_range(self, "pectp.", 1, math.inf, "tokens", "only_task")
        require_range(self, "pectp.", 0, math.inf, "prompt_range")


@dataclass(frozen=True)
class PoolSettings:
    """PEARL's encoder and momentum on the pool of L2P, DualPrompt or CODA-Prompt."""

    encoder: bool = False
    """Pass the pool through a prompt encoder before prompts are chosen from it."""
    momentum: float = 0.0
    """The share of the encoded pool that is its value after the previous task. PEARL's paper uses 0.9."""

    def __post_init__(self) -> None:
        require_range(self, "pool.", 0, 1, "momentum")
        if self.momentum and not self.encoder:
            raise ValueError("--pool.momentum mixes the encoder's output, so it needs --pool.encoder")


@dataclass(frozen=True)
class CodaSettings:
    """CODA-Prompt's components."""

    components: int = 100
    """Each block's components over all planned tasks."""
    share: int | None = None
    """Components per task. Default: max(1, components // tasks)."""

    def __post_init__(self) -> None:
        require_range(self, "coda.", 1, math.inf, "components", "share")


@dataclass(frozen=True)
class LossSettings:
    """The weight of each --retention term."""

    ipg: float = 400.0
    opg_block: float = 1.0
    opg_dim: float = 1.0
    opg_patch: float = 1.0
    opg_point: float = 1.0
    opg_logit: float = 1.0
    opg_divisor: float = 350_000.0
    """Divides the block, dim, patch and point terms."""

    def __post_init__(self) -> None:
        require_range(self, "loss.", 0, math.inf, *(term.replace("-", "_") for term in RETENTION_TERMS))
        require_range(self, "loss.", 1e-9, math.inf, "opg_divisor")


@dataclass(frozen=True)
class Settings:
    """Everything that decides what is learnt. A setting left at None takes the method's own value."""

    method: Annotated[str, tyro.conf.arg(metavar="{" + ",".join(METHODS) + "}")] = "pearl"
    """How new classes are learnt."""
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
    pearl: PearlSettings = PearlSettings()
    pectp: PectpSettings = PectpSettings()
    pool: PoolSettings = PoolSettings()
    coda: CodaSettings = CodaSettings()
    loss: LossSettings = LossSettings()
    fast: bool = False
    """Train on a random part of each image's patches, and reuse what is frozen about a few views of it."""

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"unknown --method {self.method!r}; choose from {', '.join(METHODS)}")
        require_range(self, "", 1, math.inf, "image_size", "batch_size", "ridge_width")
        require_range(self, "", 0, math.inf, "epochs", "first_epochs", "seed")
        require_range(self, "", 0, 1e30, "lr", "weight_decay")
        for term in self.retention_terms(()):
            if term not in RETENTION_TERMS:
                raise ValueError(f"unknown --retention term {term!r}; choose from {', '.join(RETENTION_TERMS)} or none")

    def retention_terms(self, default: tuple[str, ...]) -> tuple[str, ...]:
        if self.retention is None:
            return default
        return () if self.retention == "none" else tuple(term.strip() for term in self.retention.split(","))

    def planned_for(self, tasks: int) -> "Settings":
        """Fixes what depends on the number of tasks, so that it stays put when more are added."""
        rows = self.pearl.slice_rows or max(1, self.pearl.pool // tasks)
        share = self.coda.share or max(1, self.coda.components // tasks)
        pearl, coda = dataclasses.replace(self.pearl, slice_rows=rows), dataclasses.replace(self.coda, share=share)
        return dataclasses.replace(self, pearl=pearl, coda=coda)

    def changed_in_groups(self, base: "Settings") -> list[str]:
        """Names such as "pearl.depth" whose values are not those of `base`."""
        return [
            f"{name}.{field}"
            for name, group in vars(self).items()
            if dataclasses.is_dataclass(group)
            for field, value in vars(group).items()
            if value != getattr(getattr(base, name), field)
        ]

    @staticmethod
    def from_dict(values: dict[str, Any]) -> "Settings":
        groups: dict[str, Any] = {k: type(v) for k, v in vars(Settings()).items() if dataclasses.is_dataclass(v)}
        fields: dict[str, Any] = {k: groups[k](**v) if k in groups else v for k, v in values.items()}
        return Settings(**fields)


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
