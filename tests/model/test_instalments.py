"""More images for known classes, and the calibration that comes with them."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.scenario import random_backbone
from engine import Learner, NacreError, Settings
from engine.heads.calibration import CAUTION, Calibration
from engine.methods.registry import resolve
from engine.model.held_out import NEVER, deal
from engine.model.learner import runtime_for
from engine.model.model import Model
from tests.commands import write_photos
from tests.models import CPU, scores_of, small_learner

FROZEN = [{"method": "nacre", "epochs": 0}, {"method": "simplecil"}]


@pytest.mark.parametrize("frozen", FROZEN, ids=["nacre", "simplecil"])
@settings(max_examples=6)
@given(parts=st.lists(st.sets(st.integers(0, 47), min_size=1, max_size=30), min_size=2, max_size=4))
def test_any_instalments_equal_learning_at_once(small_flags, photos, frozen, parts):
    paths = sorted(photos.glob("train/*/*"))

    def taught(instalments):
        learner = small_learner(small_flags, **frozen)
        for rows in instalments:
            with tempfile.TemporaryDirectory() as folder:
                for row in rows:
                    (target := Path(folder, paths[row].parent.name)).mkdir(exist_ok=True)
                    shutil.copy(paths[row], target)
                learner.learn(folder)
        return learner

    slowly, at_once = taught(parts), taught([set().union(*parts)])
    assert slowly.model.counts == at_once.model.counts
    expected = scores_of(at_once, photos, at_once.classes)
    torch.testing.assert_close(scores_of(slowly, photos, at_once.classes), expected, atol=1e-4, rtol=0)


def test_another_method_refuses_known_classes(small_flags, photos):
    (learner := small_learner(small_flags, method="ranpac")).learn(photos, classes=["ant", "bee"])
    with pytest.raises(NacreError, match="already knows 'ant', 'bee'; --method ranpac takes only new"):
        learner.learn(photos)


def test_a_backbone_that_adapts_takes_known_classes_too(small_flags, photos, tmp_path):
    first = shutil.copytree(photos / "train", tmp_path / "first", ignore=shutil.ignore_patterns("00[4-7].png", "fox"))
    learner = small_learner(small_flags, method="nacre")
    learner.learn(first)
    assert learner.learn(photos)["accuracy"] == 100
    assert [(task["train_images"], bool(task["trace"])) for task in learner.history] == [(20, True), (28, True)]
    assert learner.model.method.classifier.counts.tolist() == [8] * 6


def test_a_failure_leaves_the_images_unlearnt_and_the_calibration_as_it_was(small_flags, photos, monkeypatch):
    learner = small_learner(small_flags, **FROZEN[0])
    learner.learn(photos, classes=["ant", "bee", "cat"])
    before = learner.predict(photos / "test")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Learner, "_score", lambda *_: 1 / 0)
        learner.learn(photos)
    assert learner.predict(photos / "test") == before
    learner.learn(photos)
    assert learner.history[-1]["train_images"] == 24


def test_one_photo_of_each_known_class_at_a_time_calibrates(small_flags, photos, tmp_path):
    learner = small_learner(small_flags, **FROZEN[0])
    for n in range(5):
        learner.learn(
            shutil.copytree(photos / "train", tmp_path / str(n), ignore=shutil.ignore_patterns(f"00[!{n}].png"))
        )
    assert [task["held_out"] and task["held_out"]["images"] for task in learner.history] == [None, 6, 6, 6, 6]
    assert learner.predict(photos / "test/ant")[0].known is not None
    learner.learn(write_photos(tmp_path / "rare", list("abcdefg"), train=1, test=0))
    assert learner.predict(photos / "test/ant")[0].known is None


def test_a_file_in_two_classes_is_learnt_once(small_flags, photos, tmp_path, caplog):
    source = shutil.copytree(photos / "train", tmp_path / "photos")
    shutil.copy(source / "ant/000.png", source / "bee/copy.png")
    (learner := small_learner(small_flags, **FROZEN[0])).learn(source)
    assert sum(learner.model.counts.values()) == 48
    assert "left out 1 image of" in caplog.text


def test_a_task_that_does_not_calibrate_ends_the_calibration(small_flags, photos):
    learner = small_learner(small_flags, **FROZEN[0])
    learner.learn(photos, classes=["ant", "bee", "cat"])
    assert learner.predict(photos / "test/ant")[0].known is not None
    learner.learn(photos, calibrate=False)
    assert learner.predict(photos / "test/ant")[0].known is None


@pytest.mark.parametrize("sharpness", [8, 30, 200])
def test_calibration_finds_the_law_that_drew_the_labels(sharpness):
    torch.manual_seed(0)
    scores = 2 * torch.randn(8000, 12) / sharpness
    labels, calibration = (sharpness * scores).softmax(1).multinomial(1)[:, 0], Calibration()
    for part in zip(scores.chunk(5), labels.chunk(5), strict=True):
        calibration.add(*part)
    verdict = calibration(scores)
    assert (verdict.probabilities - (CAUTION * sharpness * scores).softmax(1)).abs().max() < 0.04
    assert 0.95 <= verdict.known.double().mean() < 0.975


def test_no_mistake_among_few_images_does_not_make_it_certain():
    scores, calibration = torch.eye(2).repeat(10, 1), Calibration()
    calibration.add(scores, scores.argmax(1))
    assert calibration(scores).probabilities.max().item() == pytest.approx(1 / (1 + 19**-CAUTION), abs=0.005)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(1, 4), st.integers(0, 99))
def test_a_scenes_shots_share_a_fold_and_no_fold_takes_a_whole_class(scenes, shots, seed):
    labels = np.repeat(np.arange(len(scenes)), np.array(scenes) * shots)
    random = torch.Generator().manual_seed(seed)
    features = torch.randn(sum(scenes), 64, generator=random).repeat_interleave(shots, 0)
    folds = deal(features + 0.01 * torch.randn(features.shape, generator=random), labels)
    for label, count in enumerate(scenes):
        own = folds[labels == label]
        assert len(set(own)) > 1 if len(own) > 1 else own.tolist() == [NEVER]
        if count > 1:
            assert (own.reshape(count, shots) == own[::shots, None]).all()


@pytest.mark.parametrize(("backbone", "limit"), [("vit_tiny_patch16_224", 25e6), ("vit_base_patch16_224", 100e6)])
def test_a_model_of_100_classes_is_small(backbone, limit):
    """test_nacre.py shows that tasks add nothing but a row per class, and 16 bytes per image."""
    chosen = resolve(Settings("nacre", backbone), 1)
    model = Model(chosen, random_backbone(backbone), runtime_for(chosen, CPU))
    rows = 100 * 4 * (model.method.classifier.means.shape[1] + model.vit.width)
    assert sum(tensor.nbytes for tensor in model.tensors().values()) + rows + 16 * 100_000 < 0.85 * limit
