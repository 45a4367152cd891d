"""What every method must do."""

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from bench.scenario import RandomBatch, model_at
from data_shards.decode import decode
from engine import Learner
from engine.backbone.patches import SomePatches
from engine.checkpoints import Checkpoints
from engine.methods import METHODS
from engine.model import Model
from engine.runtime.device import Runtime
from engine.settings import Hardware, PoolSettings, Settings
from engine.storage import SavedModel
from tests.commands import read_results

CPU = Runtime.choose(Hardware(device="cpu"), "fp16")
POOLS = ("l2p", "dualprompt", "coda")
ENCODED = ("--pool.encoder", "--pool.momentum", "0.9")
VARIANTS = [(name,) for name in METHODS] + [(name, *ENCODED) for name in POOLS]

every_method = pytest.mark.parametrize("method", METHODS)
every_variant = pytest.mark.parametrize("variant", VARIANTS, ids=lambda flags: " ".join(flags[:2]))


def tensors_of(run):
    return load_file(run / "model.safetensors")


@every_method
def test_learns(train, method):
    """The classes are easy, so prototypes would do well even after useless steps: the loss has to fall as well."""
    run = train("--method", method, "--tasks", 2, "--epochs", 25, "--batch-size", 24, "--lr", 0.005)
    results = read_results(run)
    (first,), (_, second) = results["matrix"]  # chance is 33, and then 17
    assert first > 70
    assert second > 50
    assert results["final_accuracy"] > 100 / 3  # a random backbone's features are close, so prompts forget much
    traces = [task["trace"]["loss"] for task in results["tasks"] if task["trace"]]
    assert traces or method == "simplecil"
    for losses in traces:
        assert sum(losses[-4:]) < sum(losses[:4])


@every_method
def test_decodes_each_image_once(train, monkeypatch, method):
    calls = []
    monkeypatch.setattr("engine.data.decoded.decode", lambda data: calls.append(data) or decode(data))
    train("--method", method, "--tasks", 3, "--epochs", 1)
    assert len(calls) == 6 * (8 + 4)


@every_variant
def test_resumes_to_the_same_result(train, monkeypatch, variant):
    flags = ("--method", *variant, "--tasks", 3, "--epochs", 1, "--checkpoint-seconds", 0)
    whole = train(*flags, out="whole")
    keep, learn, stops = Checkpoints.keep, Model.learn, []

    def stop_once(place):
        if place not in stops:
            stops.append(place)
            raise KeyboardInterrupt

    def keep_and_stop(self, task, progress):
        keep(self, task, progress)
        if len(progress["log"]) == 2:  # of 3 steps
            stop_once(("within", task))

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
        saved = SavedModel.open(train("--method", *variant, "--task-sizes", 3, 1, 2, "--epochs", 1))
    loaded = Learner(saved.settings, CPU, None, saved).model.method
    images = torch.randn(64, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    together, alone = loaded(images), torch.cat([loaded(image) for image in images.split(1)])
    assert together.shape == (64, 6)
    assert torch.equal(together, models[-1].method(images))
    torch.testing.assert_close(alone, together)
    assert torch.equal(alone.argmax(1), together.argmax(1))


class NoHostWork(TorchDispatchMode):
    """Fails on reading a value, on a shape that depends on one, and on a tensor made from Python's numbers."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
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
