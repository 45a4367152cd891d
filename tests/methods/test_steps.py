"""The engine's loss, gradients, α and prompts against the plain implementation."""

import dataclasses

import pytest
import torch

from bench.machine import KERNELS, STOCK_DTYPE
from engine.methods.pool import PoolSettings
from engine.methods.retention import LossSettings
from engine.runtime.device import Runtime
from engine.runtime.kernels import Choice
from engine.settings import Settings
from nacre_kernels.language import INTERPRETED
from tests.numerics import DEVICE
from tests.steps import assert_steps_match, engine_steps, errors, set_up, stock_steps

SMALL = Settings(backbone="test_vit", image_size=48, ridge_width=256)
FULL_SIZE = Settings(backbone="vit_tiny_patch16_224")
EVERY_TERM = "ipg,opg-block,opg-dim,opg-patch,opg-point,opg-logit"
# At its default weight OPG is too small a part of a random backbone's loss for an error in it to show.
STRONG = LossSettings(opg_divisor=20.0, opg_dim=0.5, opg_patch=0.25, opg_point=2.0, opg_logit=30.0)

POOLS = ("l2p", "dualprompt", "coda")
APER = ("aper-adapter", "aper-vpt-deep", "aper-vpt-shallow", "aper-ssf")
ENCODED = PoolSettings(encoder=True, momentum=0.9)

CASES = {
    "nacre": ({"method": "nacre"}, 2),
    "pearl": ({"method": "pearl"}, 2),
    "pearl-opg": ({"method": "pearl", "retention": "ipg,opg-block,opg-dim", "loss": STRONG}, 2),
    "pectp": ({"method": "pectp", "loss": STRONG}, 2),
    "pearl-first": ({"method": "pearl"}, 0),
    "pectp-first": ({"method": "pectp"}, 0),
    "ranpac-first": ({"method": "ranpac"}, 0),
    "pearl-every-term": ({"method": "pearl", "retention": EVERY_TERM, "loss": STRONG, "adapter": "none"}, 1),
    "pectp-every-term": ({"method": "pectp", "retention": EVERY_TERM, "loss": STRONG, "lr": 1e-3}, 1),
    "pectp-defaults": ({"method": "pectp"}, 1),
    "pectp-none": ({"method": "pectp", "retention": "none"}, 1),
    **{name: ({"method": name}, 2) for name in (*POOLS, "ease")},
    **{f"{name}-first": ({"method": name, "pool": ENCODED}, 0) for name in POOLS},
    **{f"{name}-encoded": ({"method": name, "pool": ENCODED}, 2) for name in POOLS},
    **{name: ({"method": name}, 0) for name in APER},
}
FAST = ["nacre", "pearl", "pearl-first", "pearl-opg", "pectp", *POOLS, *APER, "ease"]
CASES |= {f"{name}-fast": (CASES[name][0] | {"fast": True}, CASES[name][1]) for name in FAST}
MAIN = ["nacre", "pearl", "pearl-opg", "pectp"]
BASELINES = [*POOLS, *APER, "ease"]
# A gradient through the stream itself, prefixes shared and per image, prompts carried upwards, and attention alone.
NEW_KERNEL_USE = ["l2p", "dualprompt", "coda", "aper-vpt-shallow", "aper-ssf"]


@pytest.fixture(autouse=True)
def patches_are_dropped_at_any_size(monkeypatch):
    monkeypatch.setattr("engine.methods.pectp.FEWEST_PATCHES", 0)


def case(name, base):
    changes, task = CASES[name]
    return dataclasses.replace(base, **changes), task


def assert_no_worse_than_autocast(name, base, precision, sizes, kernels=KERNELS):
    model, schedule, batches = set_up(*case(name, base), precision, sizes, kernels)
    exact = stock_steps(model, schedule, batches, torch.float32)
    stock = errors(stock_steps(model, schedule, batches, model.runtime.dtype), exact)
    ours = errors(engine_steps(model, schedule, batches), exact)
    print(f"ours {ours}\nstock {stock}")
    assert ours["gradients"] < 1.5 * stock["gradients"]
    assert ours["movement"] < 1.5 * stock["movement"]
    # The scalars have one value a step, so either error can be small by luck: allow one rounding of the format.
    for key in ours.keys() - {"gradients", "movement"}:
        assert ours[key] < 2 * stock[key] + torch.finfo(model.runtime.dtype).eps, key


@pytest.mark.skipif(INTERPRETED or DEVICE != "cpu", reason="the CPU path")
@pytest.mark.parametrize("name", CASES)
def test_cpu_path(name):
    assert_steps_match(*case(name, SMALL))


@pytest.mark.skipif(INTERPRETED or DEVICE != "cpu", reason="the CPU path")
@pytest.mark.parametrize("backbone", ["deit3_small_patch16_224", "vit_tiny_patch16_224"])
@pytest.mark.parametrize("name", ["l2p", "aper-ssf"])
def test_other_position_embeddings_and_layer_scale(name, backbone):
    assert_steps_match(*case(name, Settings(backbone=backbone, image_size=32)), sizes=(2,))


@pytest.mark.skipif(INTERPRETED or DEVICE != "cpu", reason="the CPU path")
def test_low_rank_changes_under_layer_scale():
    """The decay lifts gradients that are zero but for rounding, which Adam would magnify."""
    assert_steps_match(Settings("nacre", "deit3_small_patch16_224", 32, weight_decay=0.01), 2, sizes=(2,))


@pytest.mark.skipif(INTERPRETED or DEVICE != "cpu", reason="the CPU path")
@pytest.mark.parametrize(("name", "precision"), [("pearl", "fp16"), ("pectp-defaults", "bf16"), ("nacre", "fp16")])
def test_the_library_path_in_16_bits(name, precision):
    assert_no_worse_than_autocast(name, SMALL, precision, (2, 2, 1))


@pytest.mark.skipif(INTERPRETED or DEVICE != "cpu", reason="the CPU path")
@pytest.mark.parametrize("name", ["pearl-fast", "pectp-fast", "nacre-fast"])
def test_the_library_path_compiles_whole(name, monkeypatch):
    choose = Runtime.choose
    monkeypatch.setattr(Runtime, "choose", lambda *args: dataclasses.replace(choose(*args), compiled=True))
    with torch.compiler.set_stance(force_backend="aot_eager"):
        assert_steps_match(*case(name, SMALL), sizes=(2, 2))


@pytest.mark.kernels
@pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")
class TestInterpreted:
    @pytest.mark.parametrize("name", [*MAIN, "pearl-first"])
    def test_fp32(self, name):
        assert_steps_match(*case(name, dataclasses.replace(SMALL, image_size=32)), sizes=(2, 2, 1))

    @pytest.mark.parametrize("op", ["prefix_attention", "add_norm", "mlp", "opg"])
    def test_the_other_kernels_work_beside_one_that_is_replaced(self, op, monkeypatch):
        monkeypatch.setattr("engine.runtime.device.choose_kernels", lambda *_: Choice({op: "wrong"}))
        assert_steps_match(*case("pearl-opg-fast", dataclasses.replace(SMALL, image_size=32)), sizes=(2,))

    @pytest.mark.parametrize("name", NEW_KERNEL_USE)
    def test_baselines(self, name):
        assert_steps_match(*case(name, dataclasses.replace(SMALL, image_size=32)), sizes=(2,))

    @pytest.mark.parametrize("name", ["pearl", "pectp-defaults", "nacre"])
    def test_fp16(self, name):
        assert_no_worse_than_autocast(name, SMALL, "fp16", (2, 2, 1))


@pytest.mark.gpu
class TestCompiledAndGraphed:
    @pytest.mark.parametrize("name", [*MAIN, "pearl-first", *BASELINES, "l2p-encoded"])
    def test_fp32(self, name):
        assert_steps_match(*case(name, SMALL), sizes=(4, 4, 4, 4, 3))

    @pytest.mark.parametrize(
        ("name", "precision"),
        [
            ("nacre", "fp16"),
            ("pearl", "fp16"),
            ("pearl-opg", "fp16"),
            ("pearl-first", "fp16"),
            ("pectp", "bf16"),
            ("pectp-defaults", "fp16"),
            ("coda", "fp16"),
            ("aper-ssf", "fp16"),
        ],
    )
    def test_16_bits(self, name, precision):
        if precision == "bf16" and torch.bfloat16 != STOCK_DTYPE:
            pytest.skip("this GPU has no bf16")
        sizes = (32, 32, 32, 32, 11) if name == "pectp" else (8, 8, 8, 8, 5)  # 32 is enough for two lanes
        assert_no_worse_than_autocast(name, FULL_SIZE, precision, sizes)

    @pytest.mark.parametrize("name", ["pearl", "pectp-defaults"])
    def test_the_library_path(self, name):
        assert_no_worse_than_autocast(name, FULL_SIZE, "fp16", (8, 8, 8, 8, 5), "library")
