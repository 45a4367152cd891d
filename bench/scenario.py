"""A model at the start of a task, with random but plausible values, beside the same thing in stock PyTorch."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import timm
import torch
from torch import Tensor

from bench.stock import STOCK, Stock
from engine.backbone.adapter import survivors
from engine.backbone.load import Pretrained, full_name
from engine.backbone.patches import SomePatches
from engine.heads.ridge import Ridge
from engine.methods.base import Method
from engine.methods.registry import resolve
from engine.methods.schedule import Schedule
from engine.model.model import Model
from engine.model.step import Stepper
from engine.runtime.device import Runtime
from engine.settings import Settings

CLASSES = 5  # in each task


def random_backbone(name: str, image_size: int | None = None) -> Pretrained:
    """Every weight is drawn at random, also those that timm starts at zero or one."""
    return _random_backbone(full_name(name), image_size)


@functools.lru_cache(maxsize=1)
def _random_backbone(name: str, image_size: int | None) -> Pretrained:
    with torch.device("meta"):
        model = timm.create_model(name, num_classes=0, img_size=image_size)
    generator, state = torch.Generator().manual_seed(0), {}
    for key, tensor in model.state_dict().items():
        spread = 0.7 * tensor[0].numel() ** -0.5 if tensor.ndim in (2, 4) else 0.1
        centre = 1.0 if tensor.ndim == 1 and not key.endswith("bias") else 0.0
        state[key] = torch.empty(tensor.shape).normal_(centre, spread, generator=generator)
    model.load_state_dict(state, assign=True)
    return Pretrained(name, model.eval().requires_grad_(False), state)


@torch.no_grad()
def disturb(method: Method, spread: float, generator: torch.Generator) -> None:
    for parameter in method.trainable():
        parameter.add_(spread * torch.randn(parameter.shape, generator=generator).to(parameter.device))


def model_at(task: int, settings: Settings, runtime: Runtime) -> Model:
    """Noise stands in for what training has changed, so that no gradient or difference is trivially zero."""
    model = Model(resolve(settings, 20), random_backbone(settings.backbone, settings.image_size), runtime)
    method, generator = model.method, torch.Generator().manual_seed(1)

    for n in range(task + 1):
        model.begin([f"{n}.{c}" for c in range(CLASSES)])
        if method.schedule() and n in (0, task):
            disturb(method, 0.02 if n == 0 else 0.005, generator)
        if n < task:
            with torch.no_grad():
                method.end_task(trained=n == 0)
                method.freeze()
    if isinstance(method.classifier, Ridge):
        method.classifier.rows = torch.randn(CLASSES * task, settings.ridge_width, generator=generator).to(
            runtime.device
        )
        method.classifier.refresh()
    return model


@dataclass(frozen=True)
class RandomBatch:
    images: Tensor
    labels: Tensor
    keys: Tensor

    @staticmethod
    def draw(size: int, side: int, device: torch.device, seed: int = 0) -> "RandomBatch":
        generator = torch.Generator().manual_seed(seed)
        images = torch.randint(-32, 32, (size, 3, side, side), generator=generator) / 16  # exact in every precision
        labels, keys = (torch.randint(high, (size,), generator=generator) for high in (CLASSES, 2**32))
        return RandomBatch(images.to(device), labels.to(device), keys.to(device))

    def packed(self, dtype: torch.dtype, padded_to: int = 0) -> tuple[Tensor, Tensor]:
        """The images and the targets, as the loader gives them."""
        count = len(self.labels)
        rows = torch.arange(max(count, padded_to), device=self.labels.device)
        targets = torch.stack([self.labels[rows % count], count * (rows < count), self.keys[rows % count]], dim=1)
        images = self.images[rows % count].to(dtype)
        if images.is_cuda:
            torch.cuda.synchronize()
        return images, targets

    def parts(self, stepper: Stepper, padded_to: int = 0) -> Iterator[Sequence[Tensor]]:
        """This batch again and again, as `stepper.step` takes it."""
        return itertools.starmap(stepper.prepare, itertools.repeat(self.packed(stepper.runtime.dtype, padded_to)))

    def share_chance_with(self, stock: Stock, schedule: Schedule) -> None:
        """Gives it the engine's dropout masks and, under --fast, the engine's patches."""
        if schedule.patches < 1:
            stock.patches = SomePatches(self.images, self.keys, schedule.patches).chosen(
                stock.vit.patch_embed.num_patches
            )
        stock.masks = lambda block, tokens: survivors(self.keys * len(stock.vit.blocks) + block, tokens)


def stock_twin(
    model: Model, schedule: Schedule, device: torch.device, dtype: torch.dtype, tuned: bool = False
) -> Stock:
    settings = model.settings
    vit = random_backbone(settings.backbone, settings.image_size).model
    stock = STOCK[settings.method](vit, settings, model.method.state_dict(), model.method.task, dtype, tuned)
    stock.prepare(schedule, device)
    return stock
