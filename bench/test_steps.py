"""Training steps and the forward pass, on images that are already on the device."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from torch import Tensor

from bench.checks import check, flat
from bench.conftest import Measure
from bench.machine import DEVICE, GPU, KERNELS, REHEARSAL, dtype_of, is_tuned, synchronize
from bench.report import CONTENDERS
from bench.scenario import RandomBatch, model_at, random_backbone, stock_twin
from bench.stock import Stock, best_backend
from engine.backbone.vit import FrozenViT
from engine.methods.pectp import PectpSettings
from engine.methods.registry import method_type
from engine.methods.schedule import Schedule
from engine.model.model import Model
from engine.model.step import Stepper
from engine.runtime.device import DTYPES, Runtime
from engine.runtime.ranks import LaunchedWorld
from engine.runtime.relay import RelayOptimizer
from engine.runtime.world import World
from engine.settings import Hardware, Settings
from nacre_kernels.measure import graphed

SIDE = 32 if REHEARSAL else 224
HARDWARE = Hardware(precision="fp16" if REHEARSAL else "auto", kernels=KERNELS)
BACKBONES = {
    "ViT-Ti": "vit_tiny_patch16_224",
    "ViT-S": "vit_small_patch16_224",
    "ViT-B": "vit_base_patch16_224",
    "ViT-L": "vit_large_patch16_224",
    "DINOv2-B (257 tokens)": "vit_base_patch14_dinov2",
}
METHODS: dict[str, dict[str, Any]] = {
    "Nacre": {"method": "nacre"},
    "PEARL": {"method": "pearl"},
    "PEARL with OPG": {"method": "pearl", "retention": "ipg,opg-block,opg-dim"},
    "PECTP": {"method": "pectp"},
    "PECTP with --fast": {"method": "pectp", "fast": True},
    "PECTP, 30 prompt tokens": {"method": "pectp", "pectp": {"tokens": 30}},
    "RanPAC": {"method": "ranpac"},
    "L2P": {"method": "l2p"},
    "DualPrompt": {"method": "dualprompt"},
    "CODA-Prompt": {"method": "coda"},
    "APER adapter": {"method": "aper-adapter"},
    "APER VPT-deep": {"method": "aper-vpt-deep"},
    "APER VPT-shallow": {"method": "aper-vpt-shallow"},
    "APER SSF": {"method": "aper-ssf"},
    "EASE": {"method": "ease"},
}


@dataclass(frozen=True)
class Case:
    method: str
    backbone: str
    batch: int
    first: bool = False

    def __str__(self) -> str:
        return f"{self.method}, {'first' if self.first else 'later'} task, {self.backbone}, batch {self.batch}"

    @property
    def settings(self) -> Settings:
        backbone = "test_vit" if REHEARSAL else BACKBONES[self.backbone]
        return Settings(backbone=backbone, image_size=SIDE, **METHODS[self.method])

    def draw(self) -> RandomBatch:
        return RandomBatch.draw(2 if REHEARSAL else self.batch, SIDE, DEVICE)

    def model(self, hardware: Hardware, world: World | None = None) -> Model:
        runtime = Runtime.choose(hardware, method_type(self.settings.method).gpu_precision, world)
        return model_at(0 if self.first else 9, self.settings, runtime)

    def stock(self, dtype: torch.dtype, tuned: bool) -> Stock:
        return stock_twin(_starting_point(self), self.schedule(), DEVICE, dtype, tuned)

    def schedule(self) -> Schedule:
        schedule = _starting_point(self).schedule()
        assert schedule
        return schedule

    def flops(self) -> float:
        """Block passes that the maths cannot avoid, or 0 if not counted. A backward pass counts as one."""
        settings = self.settings
        vit = random_backbone(settings.backbone, SIDE).model
        depth, tokens = len(vit.blocks), round(self.schedule().patches * vit.patch_embed.num_patches) + 1
        last = 1 if settings.retention or (settings.method == "pectp" and not self.first) else 0.25  # or only its QKV
        if settings.method == "pectp":
            tokens, passes = (
                tokens + settings.group("pectp", PectpSettings).tokens,
                (2 if self.first else 3) * (depth - 1 + last),
            )
        elif settings.method == "pearl" and not self.first:
            passes = depth - 2 + 0.25 + 3 * (0.75 + last)
        elif settings.method in ("pearl", "ranpac", "aper-adapter", "ease"):
            passes = 2 * (depth - 1 + last) - 1
        elif settings.method == "nacre":
            passes = 2 * (depth - 1 + last) - 0.25
        else:
            return 0
        return self.batch * passes * _block_flops(tokens, vit.embed_dim)


def _block_flops(tokens: int, width: int) -> int:
    return 24 * tokens * width**2 + 4 * tokens**2 * width


ADAPTING = ("PEARL", "PECTP", "RanPAC", "APER adapter", "APER VPT-deep", "APER VPT-shallow", "APER SSF", "EASE")
POOLS = {"L2P": 16, "DualPrompt": 24, "CODA-Prompt": 128}  # and their papers' batch sizes
HEADLINES = [Case("PEARL", "ViT-B", 32), Case("PECTP", "ViT-B", 48), Case("PECTP with --fast", "ViT-B", 48)]
GPU_CASES = [
    Case("Nacre", "ViT-B", 32),
    Case("Nacre", "ViT-S", 20),
    Case("PEARL with OPG", "ViT-B", 32),
    Case("PEARL", "ViT-B", 1),
    Case("PEARL", "ViT-B", 256),
    Case("PEARL", "ViT-L", 32),
    Case("PECTP", "ViT-S", 48),
    Case("PEARL", "DINOv2-B (257 tokens)", 20),  # nothing was tuned on these two
    Case("PECTP, 30 prompt tokens", "ViT-B", 20),
    *(Case(method, "ViT-B", 48, first=True) for method in ADAPTING),
    *(Case(method, "ViT-B", batch) for method, batch in POOLS.items()),
]
CPU_CASES = [
    Case("Nacre", "ViT-Ti", 8),
    Case("PEARL", "ViT-Ti", 32),
    Case("PEARL with OPG", "ViT-Ti", 8),
    Case("PECTP", "ViT-Ti", 8),
    Case("PECTP with --fast", "ViT-Ti", 8),
    Case("PEARL", "ViT-B", 1),
    Case("PEARL", "ViT-B", 4),
    *(Case(method, "ViT-Ti", 8, first=True) for method in ADAPTING),
    *(Case(method, "ViT-Ti", 8) for method in POOLS),
]


def marked(gpu: list[Any], cpu: list[Any], headlines: Sequence[Any] = ()) -> list[Any]:
    groups = ((["gpu", "headline"], headlines), (["gpu"], gpu), (["cpu"], cpu))
    return [
        pytest.param(case, marks=[getattr(pytest.mark, mark) for mark in marks], id=f"{marks[0]} {case}")
        for marks, cases in groups
        for case in cases
    ]


def sdpa_for(stock: Stock, batch: int, backward: bool) -> AbstractContextManager[object]:
    shape = batch, stock.vit.patch_embed.num_patches + 1, stock.vit.embed_dim
    heads = stock.vit.blocks[0].attn.num_heads
    return best_backend(shape, heads, stock.dtype, DEVICE, backward) if stock.tuned else nullcontext()


@functools.lru_cache(maxsize=1)
def _starting_point(case: Case) -> Model:
    return case.model(Hardware(device="cpu", kernels="library"))


@functools.lru_cache(maxsize=2)
def reference_step(case: Case, fast: bool) -> list[Tensor]:
    """The first step's loss and gradient in plain fp32. Only with `fast` does it leave out what --fast does."""
    stock, batch, schedule = case.stock(torch.float32, tuned=False), case.draw(), case.schedule()
    batch.share_chance_with(stock, schedule if fast else dataclasses.replace(schedule, patches=1.0))
    return [stock.step(batch.images, batch.labels).cpu(), flat([p.grad for _, p in sorted(stock.trained.items())])]


def engine_gradient(stepper: Stepper) -> Tensor:
    optimizer, launched = stepper.optimizer, stepper.runtime.world.launched
    pieces = dict(zip(optimizer.parameters, optimizer.pieces, strict=False))
    if launched:  # every other optimiser unscales in place
        pieces = {parameter: piece / optimizer.scale for parameter, piece in pieces.items()}
    if isinstance(optimizer, RelayOptimizer):
        pieces |= dict(zip(optimizer.local.parameters, optimizer.local.pieces, strict=True))
    return flat(pieces[parameter] for _, parameter in sorted(stepper.method.named_parameters()) if parameter in pieces)


def time_engine(case: Case, world: World | None, expected: list[Tensor], record: Callable[..., None]) -> None:
    model, schedule = case.model(HARDWARE, world), case.schedule()
    with closing(Stepper(model.method, schedule)) as stepper:
        step = functools.partial(stepper.step, case.draw().parts(stepper), schedule.lr)
        first = step()
        synchronize()
        check([first[0], engine_gradient(stepper)], expected, model.runtime.dtype)
        step()
        record(step)


@pytest.fixture
def expected(case: Case, contender: str) -> list[Tensor]:
    """The baselines always train on whole images."""
    if contender == "shared" and (case.settings.method != "pearl" or case.first):
        pytest.skip("only PEARL's later tasks have a trunk to share")
    if contender == "stock" and not is_tuned(contender):
        pytest.skip("stock is compiled and graphed on a GPU; on a CPU the baseline is plain eager")
    return reference_step(case, fast=case.settings.fast and contender == "nacre")


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("case", marked(GPU_CASES, CPU_CASES, HEADLINES), scope="module")
def test_step(case: Case, expected: list[Tensor], contender: str, measure: Measure) -> None:
    record = functools.partial(measure, f"Step: {case}", contender, flops=case.flops(), images=case.batch, memory=True)
    if contender == "nacre":
        time_engine(case, None, expected, record)
        return
    batch, dtype = case.draw(), dtype_of(contender, torch.float32)
    stock = case.stock(dtype, is_tuned(contender))
    stock.shares_trunk = contender == "shared"
    with sdpa_for(stock, len(batch.labels), backward=True):
        loss = stock.step(batch.images, batch.labels)
        gradient = flat([p.grad for _, p in sorted(stock.trained.items())])
        compared = 1 if case.first and stock.adapters else 2  # F.dropout draws its own masks
        check([loss, gradient][:compared], expected[:compared], torch.bfloat16 if compared == 1 else dtype)
        plain = functools.partial(stock.step, batch.images, batch.labels)
        record(graphed(plain, DEVICE) if stock.tuned else plain)


@pytest.mark.parametrize("contender", ["nacre"])
@pytest.mark.parametrize("case", marked([Case("PEARL", "ViT-B", 256)], [Case("PEARL", "ViT-Ti", 32)]))
def test_step_under_deepspeed(
    case: Case, expected: list[Tensor], contender: str, measure: Measure, monkeypatch: pytest.MonkeyPatch
) -> None:
    """One rank: the cost of handing the gradient over, and of DeepSpeed's reduction and step."""
    launcher = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1, "MASTER_PORT": 0}
    for name, value in (
        launcher | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    ).items():
        monkeypatch.setenv(name, str(value))
    world = LaunchedWorld(GPU)
    world.configure(None, case.batch, 1)
    record = functools.partial(
        measure, f"Step under DeepSpeed: {case}", contender, flops=case.flops(), images=case.batch
    )
    time_engine(case, world, expected, record)
    torch.distributed.destroy_process_group()


FORWARDS = marked(
    [("ViT-B", 256), ("ViT-B", 48), ("ViT-B", 1), ("ViT-S", 256), ("ViT-L", 256)],
    [("ViT-Ti", 32), ("ViT-B", 1), ("ViT-B", 8)],
)


@pytest.mark.parametrize("size", FORWARDS, scope="module")
@torch.no_grad()
def test_forward(size: tuple[str, int], contender: str, measure: Measure) -> None:
    name, count = size
    pretrained, images = random_backbone(BACKBONES[name], 224), RandomBatch.draw(count, 224, DEVICE).images

    def plain(dtype: torch.dtype, tuned: bool) -> Stock:
        return Stock(pretrained.model, Settings(), {}, 0, dtype, tuned).to(DEVICE)

    expected = plain(torch.float32, tuned=False)(images[:16])[0]
    dtype = dtype_of(contender, DTYPES["fp16"])
    images = images.to(dtype)
    if contender == "nacre":
        call, backend = (
            functools.partial(FrozenViT(pretrained, Runtime.choose(HARDWARE, "fp16")), images),
            nullcontext(),
        )
    else:
        stock = plain(dtype, is_tuned(contender))
        call, backend = lambda: stock(images)[0], sdpa_for(stock, count, backward=False)
    with backend:
        check([call()[:16]], [expected], dtype)
        timed = call if contender == "eager" else graphed(call, DEVICE)
    vit = pretrained.model
    flops = count * (len(vit.blocks) - 0.75) * _block_flops(vit.patch_embed.num_patches + 1, vit.embed_dim)
    measure(f"Forward: {name}, batch {count}", contender, timed, flops=flops, images=count, memory=True)
