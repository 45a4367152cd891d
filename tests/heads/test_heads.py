"""The classifiers against scikit-learn and NumPy."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.linear_model import Ridge as SklearnRidge
from torch.utils._python_dispatch import TorchDispatchMode

from engine.heads.gram import Gram
from engine.heads.linear import LinearClassifier
from engine.heads.prototypes import Prototypes
from engine.heads.ridge import WEIGHTING, Ridge
from engine.heads.subspaces import SubspacePrototypes
from engine.heads.whitened import DOUBT, SHRINKAGE, STIFFNESS, WhitenedPrototypes
from nacre_kernels.measure import error


def blobs(classes, each, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(classes).repeat_interleave(each)
    centres = torch.randn(classes, 12, generator=generator)
    return centres[labels] + torch.randn(len(labels), 12, generator=generator), labels


def teach(head, features, labels, batch=7):
    head.learn(zip(features.split(batch), labels.split(batch), strict=True), labels.bincount())


def solve(h, y, penalty):
    return SklearnRidge(penalty, fit_intercept=False, solver="cholesky").fit(h, y).coef_.reshape(y.shape[1], -1)


tasks = st.lists(st.tuples(st.integers(1, 4), st.integers(2, 20)), min_size=1, max_size=3)


@given(tasks, st.sampled_from([30, 128, 300]), st.integers(1, 50))
def test_ridge_by_tasks_equals_ridge_on_everything(tasks, columns, batch):
    torch.manual_seed(0)
    head, seen, labels = Ridge(12, columns), [], []
    for seed, (classes, each) in enumerate(tasks):
        features, local = blobs(classes, each, seed)
        labels.append(local + len(head.rows))
        seen.append(features)
        teach(head, features, local, batch)
    h = torch.relu(torch.cat(seen) @ head.projection).double().numpy()
    expected = solve(h, np.eye(len(head.rows))[torch.cat(labels)], head.penalty.item())
    assert head.penalty >= 0.999e-4 * (h**2).sum(0).mean()
    assert np.linalg.norm(head.rows.numpy() - expected) < 1e-3 * np.linalg.norm(expected)
    cosines = h @ expected.T / np.outer(np.linalg.norm(h, axis=1), np.linalg.norm(expected, axis=1))
    np.testing.assert_allclose(head(torch.cat(seen)), cosines, atol=1e-4)


@pytest.mark.parametrize(("each", "columns"), [(20, 200), (900, 150)], ids=["few samples", "more than the columns"])
def test_the_penalty_is_the_best_on_the_held_out_fifth(each, columns):
    torch.manual_seed(0)
    head, (features, labels) = Ridge(12, columns), blobs(3, each, 0)
    torch.manual_seed(1)
    held = (torch.randperm(len(labels)) < len(labels) // 5).numpy()
    torch.manual_seed(1)
    teach(head, features, labels)
    h, y = torch.relu(features @ head.projection).double().numpy(), np.eye(3)[labels]
    errors = {10.0**e: ((h[held] @ solve(h[~held], y[~held], 10.0**e).T - y[held]) ** 2).sum() for e in range(-8, 9)}
    assert head.penalty == min(errors, key=errors.get) > 1


def test_a_one_class_task_keeps_the_penalty():
    torch.manual_seed(0)
    head = Ridge(12, 200)
    teach(head, *blobs(3, 20, 0))
    before = head.penalty.item()
    teach(head, *blobs(1, 20, 1))
    assert head.penalty == before


@pytest.mark.parametrize(
    ("count", "penalty", "factored"),
    [(40, 1e-4, None), (40, 10, None), (600, 0.1, torch.float32), (600, 1e-4, torch.float64)],
    ids=["few images at the floor", "few images", "many images", "many images at the floor"],
)
def test_the_cheap_inverses_give_the_fp64_solution(count, penalty, factored, monkeypatch):
    torch.manual_seed(0)
    h = torch.relu((torch.randn(count, 64) + 1) @ torch.randn(64, 1100)).double()
    y, gram = torch.eye(4).double()[torch.arange(count) % 4], Gram(torch.empty(0).double(), 1100)
    gram.add(h)
    penalty, whole = penalty * gram.mean_diagonal(), []
    for name in ("cholesky", "cholesky_ex"):
        factor = getattr(torch.linalg, name)
        monkeypatch.setattr(torch.linalg, name, lambda a, f=factor: whole.extend([a.dtype] * (len(a) == 1100)) or f(a))
    assert error(gram.solve(h.T @ y, penalty).T, torch.tensor(solve(h.numpy(), y.numpy(), penalty.item()))) < 1e-7
    assert whole == [factored] * bool(factored)


def test_columns_that_hide_the_rank_do_not_fool_the_solver():
    torch.manual_seed(0)
    h, y, gram = torch.rand(400, 1100).double(), torch.rand(400, 2).double(), Gram(torch.empty(0).double(), 1100)
    h[20:, :300] = 0
    gram.add(h)
    assert error(gram.solve(h.T @ y, h.new_ones(())).T, torch.tensor(solve(h.numpy(), y.numpy(), 1))) < 1e-7


def test_the_gram_matrix_is_stored_as_about_one_triangle():
    head = Ridge(12, 2000)
    teach(head, *blobs(2, 2, 0))
    assert head.gram.numel() < 0.54 * 2000**2


@given(tasks, st.integers(1, 50))
def test_prototypes_are_class_means(tasks, batch):
    head, means = Prototypes(12), []
    for seed, (classes, each) in enumerate(tasks):
        features, labels = blobs(classes, each, seed)
        teach(head, features, labels, batch)
        means.append(features.view(classes, each, 12).mean(1))
    torch.testing.assert_close(head.means, torch.cat(means))
    torch.testing.assert_close(head(features), torch.cosine_similarity(features[:, None], torch.cat(means), dim=2))


@given(tasks)
def test_the_balanced_ridge_is_a_weighted_one_and_among_equals_the_published(tasks):
    heads, seen = [], [blobs(classes, each, seed) for seed, (classes, each) in enumerate(tasks)]
    for balanced in (True, False):
        torch.manual_seed(0)
        heads.append(Ridge(12, 60, balanced))
        for task in seen:
            teach(heads[-1], *task)
    features, head = torch.cat([features for features, _ in seen]), heads[0]
    counts = np.array([each for classes, each in tasks for _ in range(classes)])
    h, y = torch.relu(features @ head.projection).double().numpy(), np.eye(len(counts)).repeat(counts, 0)
    fit = SklearnRidge(head.penalty.item(), fit_intercept=False).fit(h, y, y @ (counts[0] / counts) ** WEIGHTING)
    assert error(head.rows, torch.tensor(fit.coef_).view(len(counts), -1)) < 1e-3
    assert torch.equal(head(features), heads[1](features)) == (len(set(counts)) == 1)


@given(tasks, st.integers(1, 50))
def test_whitened_prototypes_follow_their_definition(tasks, batch):
    head, means, scatter, count = WhitenedPrototypes(12), np.empty((0, 12)), np.zeros((12, 12)), 0
    for seed, (classes, each) in enumerate(tasks):
        before, labels = blobs(classes, each, seed)
        after = before + 0.3 * before.roll(1, 1).tanh()
        x, y = before.double().numpy(), after.double().numpy()
        if seed:
            head.follow(before, after)
            drift = np.eye(12) + solve(x, y - x, STIFFNESS * (x**2).sum(0).mean()).T
            missed = y - x @ drift
            means, scatter = means @ drift, drift.T @ scatter @ drift + DOUBT * count / len(x) * missed.T @ missed
        teach(head, after, labels, batch)
        own = y.reshape(classes, each, 12).mean(1)
        means, scatter, count = (
            np.vstack([means, own]),
            scatter + (y - own[labels]).T @ (y - own[labels]),
            count + len(y),
        )
    metric = np.linalg.inv((1 - SHRINKAGE) * scatter + SHRINKAGE * scatter.trace() / 12 * np.eye(12))
    a, b = (each - means.mean(0) * (len(means) > 1) for each in (y, means))
    lengths = [np.sqrt(((each @ metric) * each).sum(1)) for each in (a, b)]
    np.testing.assert_allclose(head(after), a @ metric @ b.T / np.outer(*lengths), atol=1e-4)


@pytest.mark.parametrize(("noise", "low", "high"), [(0, 1, 1), (0.3, 1.001, 1.14), (30, 1.15, 1.15)])
def test_only_classes_whose_features_have_drifted_gain_and_only_so_much(noise, low, high):
    heads, (old, labels), (before, _) = (
        [WhitenedPrototypes(12, allowance=a) for a in (0, 0.5)],
        *(blobs(3, 9, n) for n in (0, 1)),
    )
    after = before + noise * torch.randn(before.shape, generator=torch.Generator().manual_seed(0))
    for head in heads:
        teach(head, old, labels)
        head.follow(before, after)
        teach(head, after, labels)
    gains = heads[1](old) / heads[0](old)
    assert low - 1e-3 < gains[:, :3].median() < high + 1e-3
    assert (gains[:, 3:] == 1).all()


def test_whitened_prototypes_of_single_images():
    head, (features, labels) = WhitenedPrototypes(12), blobs(4, 1, 0)
    teach(head, features, labels)
    centred = features - features.mean(0)
    torch.testing.assert_close(
        head(features), torch.cosine_similarity(centred[:, None], centred, dim=2), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    "make", [Prototypes, WhitenedPrototypes, SubspacePrototypes, functools.partial(Ridge, columns=12)]
)
def test_scoring_makes_nothing_as_large_as_the_rows(make):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            self.size = max(self.size, 0 if op.is_view else result.numel())
            return result

    teach(head := make(12), *blobs(500, 1, 0), batch=500)
    with Largest() as largest:
        head(torch.ones(2, 12))
    assert largest.size == 2 * 500


def test_an_untrained_first_class_neither_swamps_nor_loses_to_trained_ones():
    """Like a ViT's features, these have one length and share a large common part."""
    features, labels = blobs(4, 100, 0)
    features, head = 10 * torch.nn.functional.normalize(features + 3), LinearClassifier(12)
    teach(head, features[:100], labels[:100])
    trained = LogisticRegression(max_iter=1000).fit(features[100:], labels[100:])
    head.append(*(torch.tensor(values).float() for values in (trained.coef_, trained.intercept_)))
    assert (head(features).argmax(1) == 0).float().mean() > 0.9
    head.level([(features[100:], labels[100:] - 1)], 3)
    chosen = head(features).argmax(1)
    assert (chosen[100:] == 0).float().mean() == pytest.approx(0.05, abs=0.005)
    assert (chosen[:100] == 0).float().mean() > 0.5
    biases = head.biases.clone()
    head.level([(features, labels)], 1)
    assert torch.equal(head.biases, biases)
