"""What every method must do."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from bench.scenario import RandomBatch, model_at
from data_shards.decode import decode
from engine import Learner, NacreError
from engine.backbone.patches import SomePatches
from engine.methods.base import Batch
from engine.methods.pool import PoolSettings
from engine.methods.registry import METHODS
from engine.model.model import Model
from engine.run.checkpoints import Checkpoints
from engine.runtime.device import Runtime
from engine.runtime.optimizer import gradients
from engine.settings import Hardware, Settings
from engine.store.saved import SavedModel
from tests.commands import LEARNING, assert_learnt, read_results

CPU = Runtime.choose(Hardware(device="cpu"), "fp16")
POOLS = ("l2p", "dualprompt", "coda")
ENCODED = ("--pool.encoder", "--pool.momentum", "0.9")
VARIANTS = [(name,) for name in METHODS] + [(name, *ENCODED) for name in POOLS]
TRAINED = [name for name in METHODS if name != "simplecil"]
CURVES = Path(__file__).with_name("loss_curves.json")

every_method = pytest.mark.parametrize("method", METHODS)
every_variant = pytest.mark.parametrize("variant", VARIANTS, ids=lambda flags: " ".join(flags[:2]))


def tensors_of(run):
    return load_file(run / "model.safetensors")


def one_epoch(method):
    return () if method == "simplecil" else ("--epochs", 1)


@pytest.mark.parametrize("method", TRAINED)
def test_learns(train, method):
    assert_learnt(
        read_results(
            train("--method", method, "--tasks", 2, *LEARNING, *["--lr", 0.01] * (method in (*POOLS, "nacre")))
        )
    )


@pytest.mark.parametrize("fault", ["rate 0", "uphill", "labels mixed up"])
@pytest.mark.parametrize("method", ["pearl", "pectp", "l2p"])
def test_the_learning_test_fails_when_training_is_broken(train, monkeypatch, method, fault):
    generator, unpack = torch.Generator().manual_seed(0), Batch.unpack

    def mixed_up(targets):
        batch = unpack(targets)
        return batch._replace(labels=batch.labels[torch.randperm(len(targets), generator=generator)])

    monkeypatch.setattr(*{
        "rate 0": ("engine.methods.schedule.Schedule.lr_at", lambda *_: 0.0),
        "uphill": ("engine.runtime.optimizer.gradients", lambda loss, inputs, scale: gradients(loss, inputs, -scale)),
        "labels mixed up": ("engine.methods.base.Batch.unpack", mixed_up),
    }[fault])  # fmt: skip
    with pytest.raises(AssertionError):
        test_learns(train, method)


@pytest.mark.parametrize("method", TRAINED)
def test_the_loss_curve_is_the_stored_one(train, method):
    """After a change that is meant to alter it, run this with NACRE_STORE_CURVES=1 and no parallel workers."""
    lr = 0.001 if method == "nacre" else 0.02  # far above its own rate, its curve follows the processor's rounding
    run = train("--method", method, "--tasks", 2, "--epochs", 6, "--batch-size", 24, "--lr", lr)
    tasks = read_results(run)["tasks"]
    curve, stored = (
        [loss for task in tasks if task["trace"] for loss in task["trace"]["loss"]],
        json.loads(CURVES.read_text()),
    )
    if "NACRE_STORE_CURVES" in os.environ:
        lines = (f" {json.dumps(name)}: {json.dumps(losses)}" for name, losses in (stored | {method: curve}).items())
        CURVES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    else:
        assert curve == pytest.approx(stored[method], rel=2e-4)


@every_method
def test_decodes_each_image_once(train, monkeypatch, method):
    calls = []
    monkeypatch.setattr("engine.data.decoded.decode", lambda data: calls.append(data) or decode(data))
    train("--method", method, "--tasks", 3, *one_epoch(method))
    assert len(calls) == 6 * (8 + 4)


@every_variant
def test_resumes_to_the_same_result(train, monkeypatch, variant):
    flags = ("--method", *variant, "--tasks", 3, *one_epoch(variant[0]), "--checkpoint-seconds", 0)
    whole = train(*flags, out="whole")
    keep, learn, stops = Checkpoints.keep, Model.learn, []

    def stop_once(place):
        if place not in stops:
            stops.append(place)
            raise KeyboardInterrupt

    def keep_and_stop(self, progress):
        keep(self, progress)
        if len(progress.log) == 2:  # of 3 steps
            stop_once(("within", progress.task))

    def stop_and_learn(self, *args):
        if self.tasks:
            stop_once(("before", len(self.tasks)))
        return learn(self, *args)

    monkeypatch.setattr(Checkpoints, "keep", keep_and_stop)
    monkeypatch.setattr(Model, "learn", stop_and_learn)
    tasks = read_results(whole)["tasks"]
    expected = [("before", 1), ("before", 2), *(("within", n) for n, task in enumerate(tasks) if task["schedule"])]
    for _ in expected:
        with pytest.raises((KeyboardInterrupt, SystemExit)):
            train(*flags)
    resumed = train(*flags)
    assert sorted(stops) == expected
    torch.testing.assert_close(tensors_of(resumed), tensors_of(whole), rtol=0, atol=0)
    assert read_results(resumed)["matrix"] == read_results(whole)["matrix"]


@every_variant
@torch.no_grad()
def test_a_saved_model_gives_the_trained_scores_at_any_batch_size(train, monkeypatch, variant):
    """The middle task has one class, and so takes no steps."""
    learn, models = Model.learn, []
    monkeypatch.setattr(Model, "learn", lambda self, *args: models.append(self) or learn(self, *args))
    with torch.enable_grad():
        saved = SavedModel.open(train("--method", *variant, "--task-sizes", 3, 1, 2, *one_epoch(variant[0])))
    loaded = Learner(saved.record.as_settings(), CPU, None, saved).model.method
    images = torch.randn(64, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    together, alone = loaded(images), torch.cat([loaded(image) for image in images.split(1)])
    assert together.shape == (64, 6)
    assert torch.equal(together, models[-1].method(images))
    torch.testing.assert_close(alone, together)
    assert torch.equal(alone.argmax(1), together.argmax(1))


class NoHostWork(TorchDispatchMode):
    """Fails on reading a value, on a shape that depends on one, and on a tensor made from Python's numbers."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.index.Tensor:  # its shape depends on values only with a mask
            assert all(index is None or index.dtype == torch.long for index in args[1])
        else:
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags), op
        assert op is not torch.ops.aten.lift_fresh.default
        return op(*args, **(kwargs or {}))


@every_variant
@pytest.mark.parametrize("task", [0, 2])
def test_a_step_can_be_captured_and_trains_what_it_lists(variant, task):
    pool = PoolSettings(True, 0.9) if variant[1:] else PoolSettings()
    method = model_at(task, Settings(variant[0], "test_vit", 32, ridge_width=64, pool=pool), CPU).method
    if method.schedule():
        images, targets = RandomBatch.draw(2, 32, CPU.device).packed(torch.float32)
        with NoHostWork(), torch.device("meta"):  # a tensor made without a device cannot mix with the others
            with torch.no_grad():
                method.trunk(SomePatches(images, targets[:, 2], 0.5))
                trunk = method.trunk(images)
            loss, signal = method.loss(trunk, method.batch(targets))
            loss.backward()
            with torch.no_grad():
                method.feed_back(signal)
                method.gauges(signal)
        assert {p for p in method.parameters() if p.grad is not None} == set(method.trainable())


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("aper-adapter", ("--adapter", "none")),
        ("ease", ("--adapter", "none")),
        ("pectp", ("--adapter", "none")),
        ("l2p", ("--ridge-width", "10000")),  # although it is the default
        ("simplecil", ("--lr", "0.1")),
        ("simplecil", ("--flip",)),
        ("ranpac", ("--epochs", "3", "--adapter", "none")),
        ("pearl", ("--loss.ipg", "1")),  # without that term
        ("pectp", ("--loss.opg-divisor", "1", "--retention", "ipg")),
        ("l2p", ("--retention", "ipg")),
        ("l2p", ("--coda.components", "20")),
        ("l2p", ("--pool.momentum", "0.9")),
        ("coda", ("--pearl.depth", "1")),
        ("simplecil", ("--coda.share", "3")),
        ("coda", ("--pearl.slice-rows", "2")),
        ("pearl", ("--pool.encoder",)),
        ("pearl", ("--pectp.tokens", "3")),
        ("ranpac", ("--loss.ipg", "1")),
        ("aper-vpt-deep", ("--pectp.only-task", "2")),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(train, refusal, method, flags):
    assert flags[0] in refusal(train, "--method", method, *flags)


def test_so_it_is_from_python():
    for settings in (Settings("simplecil", lr=0.1), Settings("pectp", pearl={"depth": 1}), Settings(pearl={"dept": 1})):
        with pytest.raises(NacreError, match="does not apply"):
            Learner.create(settings)


def test_only_what_a_method_reads_is_recorded(train):
    config = read_results(train("--method", "l2p"))["config"]
    assert [name for name, value in config.items() if isinstance(value, dict)] == ["pool"]
    assert (config["epochs"], config["ridge_width"], config["adapter"]) == (2, None, None)
