"""The runs behind the main tables of PEARL and PECTP, by the name that `--recipe` takes."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from engine.settings import ORDER_SEED, Settings

IN21K = "vit_base_patch16_224.augreg_in21k"
IN1K = "vit_base_patch16_224.augreg_in21k_ft_in1k"

CLASSES = {
    "cifar100": 100, "cub": 200, "imagenet-r": 200, "imagenet-a": 200, "objectnet": 200, "omnibenchmark": 300,
    "vtab": 50,
}  # fmt: skip


@dataclass(frozen=True)
class Recipe:
    settings: Settings
    tasks: int
    order_seed: int | None
    classes: int
    published: tuple[float, float]  # average and final accuracy, in percent
    note: str

    def settings_for(self, method: str) -> Settings:
        """Another method shares the weights and the preprocessing, but keeps its own schedule and settings."""
        own = self.settings
        return own if method == own.method else Settings(method, own.backbone, preprocess="pilot", as_published=True)


def _recipe(
    method: str, dataset: str, tasks: int, published: tuple[float, float], note: str, **changes: Any
) -> tuple[str, Recipe]:
    settings = dataclasses.replace(Settings(method, IN21K, preprocess="pilot", as_published=True), **changes)
    order_seed = None if dataset == "vtab" else ORDER_SEED  # each of VTAB's tasks is one source dataset
    return f"{method}-{dataset}", Recipe(settings, tasks, order_seed, CLASSES[dataset], published, note)


_PAPER = "The paper's settings, but the first task trains adapters, on RanPAC's schedule, and damps the encoder."
_RELEASE = "The settings of the authors' release."
_RELEASE_IN1K = "The settings of the authors' release, which uses IN1K weights where the paper names IN21K."
_DEFAULTS = "The authors' release has no settings for this dataset, so these are CIFAR-100's."

RECIPES: dict[str, Recipe] = dict([
    _recipe("pearl", "cifar100", 20, (93.64, 89.02), _PAPER),
    _recipe("pearl", "cub", 20, (94.48, 89.65), _PAPER),
    _recipe("pearl", "imagenet-r", 40, (79.54, 72.33), _PAPER),
    _recipe("pearl", "imagenet-a", 10, (67.41, 57.87), _PAPER),
    _recipe("pearl", "omnibenchmark", 10, (86.87, 79.68), _PAPER),
    _recipe("pearl", "vtab", 5, (96.52, 93.02), _PAPER),
    _recipe("pectp", "cifar100", 10, (92.53, 87.73), _RELEASE),
    _recipe(
        "pectp", "cub", 20, (91.01, 85.11), _RELEASE_IN1K, backbone=IN1K,
        pectp={"prompt_range": 0.0625}, loss={"ipg": 10.0, "opg_divisor": 500.0},
    ),
    _recipe(
        "pectp", "imagenet-r", 20, (77.42, 70.01), _RELEASE, batch_size=64, lr=0.05, weight_decay=0.005,
        pectp={"tokens": 30}, loss={"ipg": 0.0, "opg_divisor": 55_000.0},
    ),
    _recipe(
        "pectp", "imagenet-a", 20, (66.21, 55.43), _RELEASE_IN1K, backbone=IN1K,
        epochs=25, batch_size=16, lr=0.04, weight_decay=0.005, loss={"ipg": 500.0, "opg_divisor": 70_000.0},
    ),
    _recipe("pectp", "objectnet", 20, (70.18, 58.43), _DEFAULTS),
    _recipe("pectp", "omnibenchmark", 10, (81.08, 74.54), _DEFAULTS),
    _recipe("pectp", "vtab", 5, (87.14, 86.32), _DEFAULTS),
])  # fmt: skip
