"""What is particular to Nacre's own method."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from bench.scenario import disturb, random_backbone
from data_shards.pack import pack
from engine import Learner
from engine.backbone.changes import LayerChanges
from engine.backbone.vit import FrozenViT
from engine.methods import nacre
from engine.methods.nacre import NacreSettings
from engine.methods.registry import resolve
from engine.model.model import Model
from engine.model.step import Stepper
from engine.runtime.device import Runtime
from engine.settings import Hardware, Settings
from engine.train import main
from nacre_kernels.measure import error
from tests.commands import read_results, write_photos

CPU = Runtime.choose(Hardware(device="cpu"), "fp16")
LAYERS = {"qkv": ("attn.qkv", "norm1"), "fc1": ("mlp.fc1", "norm2"), "fc2": ("mlp.fc2", None)}


@pytest.mark.parametrize("backbone", ["test_vit", "deit3_small_patch16_224", "vit_small_patch14_reg4_dinov2"])
@torch.no_grad()
def test_the_feature_is_timms_under_the_mean_of_the_changes(backbone):
    side = 28 if "patch14" in backbone else 32
    model = Model(resolve(Settings("nacre", backbone, side), 3), random_backbone(backbone, side), CPU)
    method, generator, counts = model.method, torch.Generator().manual_seed(0), (20, 50, 30)
    plain = copy.deepcopy(random_backbone(backbone, side).model)
    method.classifier.learn = lambda *_: None
    for count in counts:
        model.begin(["a", "b"])
        features, labels = torch.randn(count, plain.embed_dim, generator=generator), torch.arange(count) % 2
        method.survey(features, labels)
        disturb(method, 0.03, generator)
        method.end_task(trained=True)
        method.freeze()
        method.fit([], labels.bincount())
        for name, (path, norm) in LAYERS.items():
            factors = method.changes.get_submodule(name)
            for block, change in zip(plain.blocks, count / sum(counts) * factors.up @ factors.down, strict=True):
                block.get_submodule(path).weight += change
                if norm:
                    block.get_submodule(path).bias -= change @ block.get_submodule(norm).bias
    images, parts = torch.randn(3, 3, side, side, generator=generator), []
    for stop in method.stops:
        plain.blocks[stop].register_forward_pre_hook(
            lambda _, x: parts.append(
                F.layer_norm(x[0], x[0].shape[2:], eps=1e-6)[:, plain.num_prefix_tokens :].mean(1)
            )
        )
    feature = plain(images)
    assert error(method.features(images), torch.cat([F.normalize(part) for part in (feature, *parts)], 1)) < 1e-4


@given(st.integers(1, 6), st.integers(1, 4), st.floats(0, 1), st.integers(0, 99))
def test_the_mean_is_the_nearest_matrix_of_its_rank(rank, other_rank, share, seed):
    layers, generator = [torch.nn.Linear(9, 7)] * 2, torch.Generator().manual_seed(seed)
    mean, other = (LayerChanges(layers, each, [None] * 2, [None] * 2) for each in (rank, other_rank))
    for parameter in (*mean.parameters(), *other.parameters()):
        parameter.data = torch.randn(parameter.shape, generator=generator)
    wanted = torch.lerp(mean.up @ mean.down, other.up @ other.down, share).detach()
    mean.move_towards(other, share)
    least = torch.linalg.svdvals(wanted)[:, rank:].norm(dim=1)
    torch.testing.assert_close((mean.up @ mean.down - wanted).norm(dim=(1, 2)), least, atol=1e-4, rtol=1e-4)


@given(st.integers(0, 50), st.integers(1, 40))
def test_the_blocks_that_are_read_exist_and_differ(blocks, depth):
    stops = NacreSettings(blocks=blocks).stops(depth)
    assert stops == sorted(set(stops))
    assert all(0 < stop < depth for stop in stops)
    assert len(stops) <= blocks
    assert NacreSettings().stops(12) == [3, 5, 7, 9, 11]


def test_the_model_does_not_grow_with_the_tasks(train):
    one, three = (
        load_file(train("--method", "nacre", "--task-sizes", *sizes, out=str(len(sizes))) / "model.safetensors")
        for sizes in ((4, 2), (2, 2, 2))
    )
    assert {name: tensor.shape for name, tensor in one.items()} == {name: t.shape for name, t in three.items()}


def test_frozen_it_takes_one_pass_per_image_and_the_tasks_do_not_matter(train, monkeypatch):
    seen, embed = [], FrozenViT.embed
    monkeypatch.setattr(FrozenViT, "embed", lambda self, images: seen.append(len(images)) or embed(self, images))
    runs = [train("--method", "nacre", "--epochs", 0, "--tasks", tasks, out=str(tasks)) for tasks in (1, 3)]
    assert sum(seen) == 2 * 6 * (8 + 4)
    images = torch.randn(5, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(*(Learner.load(run).model.method(images) for run in runs), atol=1e-4, rtol=0)


def test_a_tiny_task_leaves_the_weights_and_the_earlier_classes_alone(train, tmp_path):
    learner = Learner.load(train("--method", "nacre", "--tasks", 2))
    before = copy.deepcopy(learner.model.method.state_dict())
    learner.learn(write_photos(tmp_path / "few", ["x", "y"], train=3), progress=False)
    after = learner.model.method.state_dict()
    assert learner.history[-1]["schedule"] is None
    assert all(torch.equal(after[name], before[name]) for name in before if name.startswith(("mean.", "changes.")))
    assert torch.equal(after["classifier.means"][:6], before["classifier.means"])


def test_a_task_after_frozen_ones_counts_by_its_images(train, tmp_path):
    more = pack(write_photos(tmp_path / "more", ["x", "y"]), tmp_path / "more-shards", progress=False).folder
    first = train("--method", "nacre", "--epochs", 0, out="first")
    tensors = load_file(train("--method", "nacre", "--from", first, "--shards", more) / "model.safetensors")
    mean, last = (tensors[f"{name}.fc1.up"] @ tensors[f"{name}.fc1.down"] for name in ("mean", "changes"))
    assert error(mean, 16 / (48 + 16) * last) < 1e-4


def test_the_demo_leaves_it_its_own_rate(small_flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main([*small_flags[:8], "--method", "nacre", "--epochs", "1", "--out", "run"])
    assert read_results(tmp_path / "run")["tasks"][0]["schedule"]["lr"] == 1e-3


def test_the_rate_rises_and_falls_step_by_step_and_every_task_trains(train, monkeypatch):
    rates, step = [], Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda self, parts, lr: rates.append(lr) or step(self, parts, lr))
    tasks = read_results(train("--method", "nacre", "--tasks", 2, "--epochs", 3, "--lr", 1e-3))["tasks"]
    assert all(task["trace"] for task in tasks)
    assert rates[:12] == rates[12:]
    assert rates[:3] == pytest.approx([1e-3 / 6, 3e-3 / 6, 5e-3 / 6])
    assert rates[3:12] == sorted(rates[3:12], reverse=True)
    assert rates[3] > 0.99e-3 > 100 * rates[11] > 0


@pytest.mark.parametrize(
    ("most_shown", "flags", "epochs"),
    [
        (1000, (), [4, 4]),
        (23, (), [2, 2]),
        (3, (), [1, 1]),
        (23, ("--epochs", "5"), [5, 5]),
        (23, ("--first-epochs", "3"), [3, 2]),
    ],
)
def test_large_classes_get_fewer_epochs_unless_a_flag_sets_them(
    shards, small_flags, tmp_path, monkeypatch, most_shown, flags, epochs
):
    """Each class has 8 images."""
    monkeypatch.setattr(nacre, "SCHEDULE", dataclasses.replace(nacre.SCHEDULE, most_shown=most_shown))
    main(
        [*small_flags[:8], "--shards", str(shards), "--method", "nacre", "--tasks", "2", "--out", str(tmp_path), *flags]
    )
    assert [task["schedule"]["epochs"] for task in read_results(tmp_path)["tasks"]] == epochs
