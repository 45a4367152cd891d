"""Each ablation setting gives the plain implementation's result, and not the one without it."""

import dataclasses
import functools

import pytest
import torch
from safetensors.torch import load_file

from bench.scenario import disturb
from engine.methods.pearl import PearlSettings
from engine.methods.pectp import PectpSettings
from engine.methods.pool import PoolSettings
from engine.methods.retention import RETENTION_TERMS, LossSettings
from engine.settings import Settings
from nacre_kernels.measure import error
from tests.commands import read_results
from tests.steps import assert_steps_match, set_up

PEARL = Settings(backbone="test_vit", image_size=32, ridge_width=256)
PECTP = dataclasses.replace(PEARL, method="pectp")
# Every term is a visible part of a random backbone's loss.
LOUD = LossSettings(opg_divisor=20.0, opg_logit=30.0)


def late_in_the_task(method):
    """Early on, the old and new logits are so close that their KL and cosine divergences are fp32 rounding."""
    if "retention" in method.reads:
        disturb(method, 0.2, torch.Generator().manual_seed(2))
        method.head.scale.fill_(10)


@functools.cache
def last_step(settings):
    return assert_steps_match(settings, task=2, sizes=(3, 2), adjust=late_in_the_task)[-1]


def assert_changes(key, base, **changes):
    """By far more than the two implementations may differ."""
    margin = {"loss": 1e-4, "alpha": 1e-4, "mae": 0.1, "movement": 1e-2}[key]
    assert error(last_step(dataclasses.replace(base, **changes))[key], last_step(base)[key]) > margin


# With the default gain a random backbone saturates the sigmoid, and with the default γ two steps hardly move α.
RESPONSIVE = PearlSettings(alpha=0.3, gamma=0.8, gain=5.0)


@pytest.mark.parametrize(
    ("name", "value", "key"),
    [
        ("positions", "continual", "mae"),
        ("momentum", "fixed", "alpha"),
        ("alpha", 0.6, "alpha"),
        ("alpha_min", 0.2, "alpha"),
        ("alpha_max", 0.9, "alpha"),
        ("gamma", 0.5, "alpha"),
        ("gain", 1.0, "alpha"),
        ("sigmoid", "steep", "alpha"),
        ("divergence", "mse", "mae"),
        ("divergence", "kl", "mae"),
        ("divergence", "cosine", "mae"),
        ("tokens", 2, "loss"),
        ("depth", 3, "loss"),
        ("pool", 40, "loss"),
        ("slice_rows", 3, "loss"),
    ],
)
def test_pearl(name, value, key):
    base = dataclasses.replace(PEARL, pearl=RESPONSIVE)
    assert_changes(key, base, pearl=dataclasses.replace(RESPONSIVE, **{name: value}))


def test_the_first_task_scales_the_encoders_gradient_alone():
    whole, damped = (
        assert_steps_match(dataclasses.replace(PEARL, pearl=PearlSettings(first_gradient=share)), 0, sizes=(3,))[0]
        for share in (1.0, 0.25)
    )
    assert damped["loss"] == whole["loss"]
    for name, gradient in whole["gradients"].items():
        assert error(damped["gradients"][name], gradient * (0.25 if name.startswith("encoder.") else 1)) < 1e-5, name


def test_pearl_sizes_reach_the_tensors():
    model, *_ = set_up(dataclasses.replace(PEARL, pearl=PearlSettings(tokens=2, depth=3, pool=60)), 2, "fp32", ())
    assert model.method.memory.shape == (3, 2, 2 * 64)
    assert len(model.method.encoder.sequence()) == 2 + 3 * 3  # three tasks, of the 20 that are planned


def test_pearl_without_adapters():
    assert_changes("loss", PEARL, adapter="none")


def test_alpha_restarts_with_each_task(train):
    tasks = read_results(train("--tasks", 3, "--pearl.alpha", 0.5, "--pearl.gamma", 0.9))["tasks"]
    for task in tasks[1:]:
        assert task["trace"]["alpha"][0] <= 0.9 * 0.5 + 0.1 * 0.999 < task["trace"]["alpha"][-1]


@pytest.mark.parametrize("term", RETENTION_TERMS)
@pytest.mark.parametrize("base", [dataclasses.replace(PEARL, pearl=RESPONSIVE), PECTP], ids=["pearl", "pectp"])
def test_each_retention_term_and_its_weight(base, term):
    base, name = dataclasses.replace(base, retention=term, loss=LOUD, lr=1e-4), term.replace("-", "_")
    assert_changes("movement", base, retention="none")
    assert_changes("movement", base, loss=dataclasses.replace(LOUD, **{name: 3 * getattr(LOUD, name)}))


def test_opg_divisor():
    assert_changes("loss", PECTP, loss=LossSettings(opg_divisor=20.0))


@pytest.mark.parametrize("method", ["pectp", "aper-vpt-deep"])
def test_prompt_count_and_range(method):
    base = dataclasses.replace(PECTP, method=method)
    settings = dataclasses.replace(base, pectp={"tokens": 3, "prompt_range": 1.0})
    changed, default = (assert_steps_match(s, task=0, sizes=(2,))[0] for s in (settings, base))
    assert error(changed["loss"], default["loss"]) > 1e-4
    prompts = set_up(settings, 0, "fp32", ())[0].method.prompts
    assert prompts.shape == (6, 3, 64)
    assert prompts.std().item() == pytest.approx(3**-0.5, rel=0.05)


@pytest.mark.parametrize("head_init", ["random", "copy"])
def test_pectp_head_init(head_init):
    model, *_ = set_up(dataclasses.replace(PECTP, pectp=PectpSettings(head_init=head_init)), 0, "fp32", ())
    head = model.method.head
    previous, scale = head.rows.detach().clone(), head.scale.item()
    model.begin(list("abcdefg"))
    assert torch.equal(head.rows, previous[[0, 1, 2, 3, 4, 0, 1]]) == (head_init == "copy")
    assert torch.equal(model.method.earlier_rows, previous)
    assert head.scale.item() == scale != 1


def test_pectp_on_one_task_only(train):
    def run(*flags, out):
        folder = train("--method", "pectp", "--tasks", 3, "--retention", "none", *flags, out=out)
        trained = [task["schedule"] is not None for task in read_results(folder)["tasks"]]
        return trained, load_file(folder / "model.safetensors")

    trained, tensors = run("--pectp.only-task", 2, out="one")
    assert trained == [False, True, False]
    assert torch.equal(tensors["prompts"], tensors["old_prompts"])
    assert tensors["prompts"].any()
    trained, tensors = run(out="all")
    assert all(trained)
    assert not torch.equal(tensors["prompts"], tensors["old_prompts"])


@pytest.mark.parametrize("method", ["l2p", "dualprompt", "coda"])
def test_pool_encoder_and_momentum(method):
    def pool(settings):
        return set_up(dataclasses.replace(PEARL, method=method, pool=settings), 2, "fp32", ())[0].method.pool

    assert_changes("loss", dataclasses.replace(PEARL, method=method), pool=PoolSettings(encoder=True))
    encoded, mixed = pool(PoolSettings(True)), pool(PoolSettings(True, 0.9))
    known = len(mixed.memory)
    assert error(encoded()[:known], mixed.memory) > 1e-3
    torch.testing.assert_close(mixed()[:known], 0.9 * mixed.memory + 0.1 * encoded()[:known])
    torch.testing.assert_close(mixed()[known:], encoded()[known:])
