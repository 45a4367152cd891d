"""Training steps and the forward pass, on images that are already on the device."""

import functools
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from torch import Tensor

from bench.checks import check, flat
from bench.conftest import Measure
from bench.machine import DEVICE, GPU, dtype_of, graphed, synchronize
from bench.scenario import RandomBatch, model_at, random_backbone, stock_twin
from bench.stock import Stock
from engine.backbone.vit import FrozenViT
from engine.model import Model, method_type
from engine.runtime.device import DTYPES, Runtime
from engine.runtime.ranks import LaunchedWorld
from engine.runtime.step import Stepper
from engine.runtime.world import World
from engine.settings import Hardware, PectpSettings, Settings

BACKBONES = {
    "ViT-Ti": "vit_tiny_patch16_224",
    "ViT-S": "vit_small_patch16_224",
    "ViT-B": "vit_base_patch16_224",
    "ViT-L": "vit_large_patch16_224",
    "DINOv2-B (257 tokens)": "vit_base_patch14_dinov2",
}
METHODS: dict[str, dict[str, Any]] = {
    "PEARL": {"method": "pearl"},
    "PEARL with OPG": {"method": "pearl", "retention": "ipg,opg-block,opg-dim"},
    "PECTP": {"method": "pectp"},
    "PECTP, 30 prompt tokens": {"method": "pectp", "pectp": PectpSettings(tokens=30)},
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
        return Settings(backbone=BACKBONES[self.backbone], image_size=224, **METHODS[self.method])

    def model(self, hardware: Hardware, world: World | None = None) -> Model:
        runtime = Runtime.choose(hardware, method_type(self.settings.method).gpu_precision, world)
        return model_at(0 if self.first else 9, self.settings, runtime)

    def stock(self, dtype: torch.dtype, tuned: bool) -> Stock:
        model = _starting_point(self)
        schedule = model.method.schedule()
        assert schedule
        return stock_twin(model, schedule, DEVICE, dtype, tuned)

    def flops(self) -> float:
        """Block passes that the maths cannot avoid, or 0 if not counted. A backward pass counts as one."""
        settings = self.settings
        vit = random_backbone(settings.backbone, 224).model
        depth, tokens = len(vit.blocks), vit.patch_embed.num_patches + 1
        last = 1 if settings.retention or (settings.method == "pectp" and not self.first) else 0.25  # or only its QKV
        if settings.method == "pectp":
            tokens, passes = tokens + settings.pectp.tokens, (2 if self.first else 3) * (depth - 1 + last)
        elif settings.method == "pearl" and not self.first:
            passes = depth - 2 + 0.25 + 3 * (0.75 + last)
        elif settings.method in ("pearl", "ranpac", "aper-adapter", "ease"):
            passes = 2 * (depth - 1 + last) - 1
        else:
            return 0
        return self.batch * passes * _block_flops(tokens, vit.embed_dim)


def _block_flops(tokens: int, width: int) -> int:
    return 24 * tokens * width**2 + 4 * tokens**2 * width


ADAPTING = ("PEARL", "PECTP", "RanPAC", "APER adapter", "APER VPT-deep", "APER VPT-shallow", "APER SSF", "EASE")
POOLS = {"L2P": 16, "DualPrompt": 24, "CODA-Prompt": 128}  # and their papers' batch sizes
GPU_CASES = [
    Case("PEARL", "ViT-B", 32),
    Case("PEARL with OPG", "ViT-B", 32),
    Case("PECTP", "ViT-B", 48),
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
    Case("PEARL", "ViT-Ti", 32),
    Case("PEARL with OPG", "ViT-Ti", 8),
    Case("PECTP", "ViT-Ti", 8),
    Case("PEARL", "ViT-B", 1),
    Case("PEARL", "ViT-B", 4),
    *(Case(method, "ViT-Ti", 8, first=True) for method in ADAPTING),
    *(Case(method, "ViT-Ti", 8) for method in POOLS),
]


def marked(gpu: list[Any], cpu: list[Any]) -> list[Any]:
    groups = (("gpu", gpu), ("cpu", cpu))
    return [
        pytest.param(c, marks=getattr(pytest.mark, mark), id=f"{mark} {c}") for mark, cases in groups for c in cases
    ]


@functools.lru_cache(maxsize=1)
def _starting_point(case: Case) -> Model:
    return case.model(Hardware(device="cpu"))


@functools.lru_cache(maxsize=1)
def reference_step(case: Case) -> list[Tensor]:
    """The first step's loss and gradient in plain fp32."""
    stock, batch = case.stock(torch.float32, tuned=False), RandomBatch.draw(case.batch, 224, DEVICE)
    batch.share_dropout_with(stock)
    return [stock.step(batch.images, batch.labels).cpu(), flat([p.grad for _, p in sorted(stock.trained.items())])]


def engine_gradient(stepper: Stepper) -> Tensor:
    names = {parameter: name for name, parameter in stepper.method.named_parameters()}
    optimizer = stepper.optimizer
    by_name = {names[parameter]: piece for parameter, piece in zip(optimizer.parameters, optimizer.pieces, strict=True)}
    gradient = flat([piece for _, piece in sorted(by_name.items())])
    return gradient / optimizer.scale.item() if stepper.runtime.world.launched else gradient  # else unscaled in place


def time_engine(model: Model, batch: RandomBatch, expected: list[Tensor], record: Callable[..., None]) -> None:
    schedule = model.method.schedule()
    assert schedule
    with closing(Stepper(model.method, schedule)) as stepper:
        step = functools.partial(stepper.step, batch.parts(model.runtime.dtype), schedule.lr)
        first = step()
        synchronize()
        check([first[0], engine_gradient(stepper)], expected, model.runtime.dtype)
        step()
        record(step)


@pytest.fixture
def expected(case: Case) -> list[Tensor]:
    return reference_step(case)


@pytest.mark.parametrize("case", marked(GPU_CASES, CPU_CASES), scope="module")
def test_step(case: Case, expected: list[Tensor], contender: str, measure: Measure) -> None:
    batch = RandomBatch.draw(case.batch, 224, DEVICE)
    record = functools.partial(measure, f"Step: {case}", contender, flops=case.flops(), images=case.batch, memory=True)
    if contender == "nacre":
        time_engine(case.model(Hardware()), batch, expected, record)
    else:
        dtype = dtype_of(contender, torch.float32)
        stock = case.stock(dtype, tuned=contender == "stock")
        loss = stock.step(batch.images, batch.labels)
        gradient = flat([p.grad for _, p in sorted(stock.trained.items())])
        compared = 1 if case.first and stock.adapters else 2  # F.dropout draws its own masks
        check([loss, gradient][:compared], expected[:compared], torch.bfloat16 if compared == 1 else dtype)
        plain = functools.partial(stock.step, batch.images, batch.labels)
        record(graphed(plain) if contender == "stock" else plain)


@pytest.mark.parametrize("case", marked([Case("PEARL", "ViT-B", 256)], [Case("PEARL", "ViT-Ti", 32)]))
def test_step_under_deepspeed(
    case: Case, expected: list[Tensor], measure: Measure, monkeypatch: pytest.MonkeyPatch
) -> None:
    """One rank: the cost of handing the gradient over, and of DeepSpeed's reduction and step."""
    launcher = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1, "MASTER_PORT": 0}
    for name, value in (
        launcher | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    ).items():
        monkeypatch.setenv(name, str(value))
    world = LaunchedWorld(GPU)
    world.configure(None, case.batch, 1)
    record = functools.partial(measure, f"Step under DeepSpeed: {case}", "nacre", flops=case.flops(), images=case.batch)
    time_engine(case.model(Hardware(), world), RandomBatch.draw(case.batch, 224, DEVICE), expected, record)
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

    def plain(dtype: torch.dtype, tuned: bool) -> Any:
        stock = Stock(pretrained.model, Settings(), {}, 0, dtype, tuned).to(DEVICE)
        return lambda images: stock(images)[0]

    expected = plain(torch.float32, tuned=False)(images[:16])
    dtype = dtype_of(contender, DTYPES["fp16"])
    if contender == "nacre":
        forward = FrozenViT(pretrained, Runtime.choose(Hardware(), "fp16"))
    else:
        forward = plain(dtype, tuned=contender == "stock")
    images = images.to(dtype)
    check([forward(images)[:16]], [expected], dtype)
    call = functools.partial(forward, images)
    vit = pretrained.model
    flops = count * (len(vit.blocks) - 0.75) * _block_flops(vit.patch_embed.num_patches + 1, vit.embed_dim)
    timed = graphed(call) if GPU and contender != "eager" else call
    measure(f"Forward: {name}, batch {count}", contender, timed, flops=flops, images=count, memory=True)
