"""Each method's scores after each task, against plain passes and classifiers that follow the definitions."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from bench.scenario import disturb, random_backbone, stock_twin
from engine.heads.linear import LinearClassifier
from engine.methods.pectp import PectpSettings
from engine.methods.pool import PoolSettings
from engine.methods.registry import resolve
from engine.methods.schedule import ADAPTATION
from engine.model.model import Model
from engine.runtime.device import Runtime
from engine.settings import Hardware, Settings
from nacre_kernels.measure import error

SMALL = Settings(backbone="test_vit", image_size=32, ridge_width=64, as_published=True)
CPU = Runtime.choose(Hardware(device="cpu"), "fp16")
SIZES = (3, 2, 4)  # classes in each task
SHOTS = 2
TEST_IMAGES = torch.randn(16, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def tasks_of(backbone=SMALL.backbone, **changes):
    """Yields the method after each task, the stock twin of its last step, and the task's images, class by class."""
    settings = resolve(dataclasses.replace(SMALL, backbone=backbone, **changes), len(SIZES))
    model = Model(settings, random_backbone(backbone, 32), CPU)
    method, generator = model.method, torch.Generator().manual_seed(1)
    for n, classes in enumerate(SIZES):
        model.begin([f"{n}.{c}" for c in range(classes)])
        if method.schedule():
            disturb(method, 0.05, generator)
        stock = stock_twin(model, ADAPTATION, CPU.device, torch.float32)
        images = torch.randn(classes * SHOTS, 3, 32, 32, generator=generator)
        method.end_task(trained=method.schedule() is not None)
        method.freeze()
        method.fit(
            [(method.features(images), torch.arange(classes).repeat_interleave(SHOTS))], torch.full([classes], SHOTS)
        )
        yield method, stock, images


def plain(images, backbone=SMALL.backbone):
    return random_backbone(backbone, 32).model(images)


def means(features):
    return list(features.unflatten(0, (-1, SHOTS)).mean(1))


def assert_scores(method, expected):
    assert error(method(TEST_IMAGES), expected) < 1e-5


def assert_prototypes(tasks, feature):
    prototypes = []
    for method, stock, images in tasks:
        prototypes += means(feature(stock, images))
        assert_scores(method, F.cosine_similarity(feature(stock, TEST_IMAGES)[:, None], torch.stack(prototypes), dim=2))


@pytest.mark.parametrize(
    ("name", "backbone"),
    [
        *((f"aper-{kind}", SMALL.backbone) for kind in ("adapter", "vpt-deep", "vpt-shallow", "ssf")),
        ("aper-ssf", "deit3_small_patch16_224"),  # LayerScale
    ],
)
def test_aper(name, backbone):
    def feature(stock, images):
        return torch.cat([plain(images, backbone), stock.adapted(images)], dim=1)

    assert_prototypes(tasks_of(backbone, method=name), feature)


@pytest.mark.parametrize("fusion", [True, False])
def test_pectp_with_and_without_fusion(fusion):
    def feature(stock, images):
        prompted = stock(images, prompts=stock.prompts)[0]
        return torch.cat([plain(images), prompted], dim=1) if fusion else prompted

    assert_prototypes(tasks_of(method="pectp", pectp=PectpSettings(fusion=fusion)), feature)


@pytest.mark.parametrize("name", ["pearl", "ranpac"])
def test_ridge_on_the_adapters_and_the_memory(name):
    seen = []
    for method, stock, images in tasks_of(method=name):
        prefixes = None
        if name == "pearl":
            memory = stock.alpha * stock.memory + (1 - stock.alpha) * stock.encode() if seen else stock.encode()
            assert error(method.memory - stock.memory, memory - stock.memory) < 1e-4
            prefixes = stock.by_block(memory)
        ridge = method.classifier
        train, test = (F.relu(stock(x, prefixes)[0] @ ridge.projection).double() for x in (images, TEST_IMAGES))
        seen.append(train)
        h = torch.cat(seen)
        y = torch.eye(len(h) // SHOTS).repeat_interleave(SHOTS, 0).double()
        rows = torch.linalg.solve(h.T @ h + ridge.penalty * torch.eye(h.shape[1]), h.T @ y).T
        assert error(method(TEST_IMAGES), F.cosine_similarity(test[:, None], rows, dim=2)) < 1e-4


@pytest.mark.parametrize("pool", [PoolSettings(), PoolSettings(True), PoolSettings(True, 0.9)], ids=str)
@pytest.mark.parametrize("name", ["l2p", "dualprompt", "coda"])
def test_pools(name, pool):
    heads = []
    for method, stock, _ in tasks_of(method=name, pool=pool):
        heads.append(stock.head)
        feature, _ = stock.feature(TEST_IMAGES)
        assert_scores(method, torch.cat([head(feature) for head in heads], dim=1))


def test_dualprompt_starts_from_the_last_expert_and_tests_with_the_nearest():
    *_, (method, stock, _) = tasks_of(method="dualprompt")
    method.keys.earlier.copy_(plain(TEST_IMAGES[:2]))
    method.keys.current.copy_(plain(TEST_IMAGES[2:3]))
    features = method.features(TEST_IMAGES[:3])
    for task, expert in enumerate(stock.pool()):
        prefixes = {n: rows.view(1, 5, -1) for n, rows in enumerate([*stock.general, *expert])}
        assert error(features[task], stock(TEST_IMAGES[:3], prefixes)[0][task]) < 1e-5
    method.begin_task(2)
    assert torch.equal(method.pool.entries.current, stock.prompts)


def test_coda_starts_each_share_orthonormal_to_the_trained_ones():
    method, *_ = next(tasks_of(method="coda", coda={"components": 12}))
    method.begin_task(2)
    for entries in (method.pool.entries, method.keys, method.masks):
        products = torch.einsum("cbw,dbw->bcd", entries.current.flatten(2), entries().flatten(2))
        torch.testing.assert_close(products, torch.eye(8)[4:].expand(5, -1, -1))


def test_a_linear_row_that_never_trained_leaves_the_earlier_classes_their_images():
    generator = torch.Generator().manual_seed(0)
    centres = 1 + torch.randn(3, 64, generator=generator)  # with a common part, as a ViT's features have
    features = centres[:, None] + torch.randn(3, 100, 64, generator=generator)
    classifier = LinearClassifier(64)
    classifier.append(torch.stack([centres[0] - centres[1], centres[1] - centres[0]]), torch.zeros(2))
    classifier.learn([(features[2], torch.zeros(100, dtype=torch.long))], torch.tensor([100]))
    recalls = (classifier(features).argmax(2) == torch.arange(3)[:, None]).sum(1)
    assert recalls.tolist() == [100, 100, 75]


def test_ease():
    subspaces, owner, measured = [], [], {}

    def prototype(c, j):
        if (c, j) in measured:
            return measured[c, j]
        i, later = owner[c], [n for n in range(len(owner)) if owner[n] >= j]
        likeness = torch.stack([F.cosine_similarity(measured[c, i], measured[n, i], dim=0) for n in later])
        return sum(weight * measured[n, j] for weight, n in zip(likeness.softmax(0), later, strict=True))

    for task, (method, stock, images) in enumerate(tasks_of(method="ease")):
        subspaces.append(stock.adapted)
        for j, subspace in enumerate(subspaces):
            measured.update({(c, j): mean for c, mean in enumerate(means(subspace(images)), len(owner))})
        owner.extend([task] * SIZES[task])

        expected = torch.zeros(len(TEST_IMAGES), len(owner))
        for j, subspace in enumerate(subspaces):
            feature = subspace(TEST_IMAGES)
            for c, i in enumerate(owner):
                assert error(method.classifier.means[c, j], prototype(c, j)) < 1e-5
                expected[:, c] += (1 if i == j else 0.1 / task) * F.cosine_similarity(feature, prototype(c, j)[None])
        assert_scores(method, expected)
