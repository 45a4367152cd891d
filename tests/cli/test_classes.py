"""`nacre classes`."""

import shutil

import pytest
import torch

from engine import Learner, NacreError, classes, report
from engine.heads.gram import Gram
from engine.heads.ridge import Ridge
from engine.methods.registry import METHODS
from tests.commands import read_results, write_photos
from tests.models import CPU, contents, scores_of, small_learner
from tests.numerics import error

OF_SUMS = [name for name in METHODS if name not in ("l2p", "dualprompt", "coda", "ease")]
CENTRED = ("nacre", "pectp", "aper-vpt-deep", "aper-vpt-shallow")  # their scores depend on the other classes' means


def edit(model, *flags):
    classes.main([str(model), *flags, "--out", str(out := model.with_name(model.name + "+"))])
    return out


@pytest.fixture
def frozen(small_flags, tmp_path):
    def make(source, out="model", **settings):
        settings = settings or {"method": "nacre", "epochs": 0}
        (learner := small_learner(small_flags, **settings)).learn(source)
        learner.save(tmp_path / out)
        return tmp_path / out

    return make


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_edited_and_goes_on_learning(train, refusal, photos, tmp_path, method):
    run = train("--method", method, "--task-sizes", 2, 1, 3, "--order-seed", "None")
    before, kept = contents(run), ["bee", "dog", "eel", "fox"]
    original = Learner.load(run, hardware=CPU)
    edited = edit(edit(run, "--remove", "ant", "--remove", "cat"), "--rename", "fox", "vixen")
    learner = Learner.load(edited, hardware=CPU)
    assert learner.classes == ["bee", "dog", "eel", "vixen"]
    assert set(read_results(edited)["by_class"]) == set(learner.classes)
    if method in CENTRED:
        assert torch.equal(learner.model.method.classifier.means, original.model.method.classifier.means[[1, 3, 4, 5]])
    else:
        torch.testing.assert_close(scores_of(learner, photos, learner.classes), scores_of(original, photos, kept))
    if method in OF_SUMS:
        merged = Learner.load(edit(edited, "--merge", "bee", "eel"), hardware=CPU)
        assert merged.model.counts == {"dog": 8, "eel": 16, "vixen": 8}
        old, new = (each.model.method.classifier for each in (learner, merged))
        if isinstance(new, Ridge):  # it solves the system for the joint targets
            expected = Gram(old.gram, old.columns).solve((old.targets[0] + old.targets[2])[:, None], old.penalty)
            assert error(new.rows[1], expected[:, 0]) < 1e-5
        else:
            torch.testing.assert_close(new.means[1], old.means[[0, 2]].mean(0))
    else:
        assert "not made of sums" in refusal(edit, edited, "--merge", "bee", "eel")
    learner.learn(write_photos(tmp_path / "more", ["ant", "gnu"]))
    assert {score.label for score in learner.predict(photos / "test/ant/000.png", top=9)[0].top} == {
        *("bee", "dog", "eel", "vixen", "ant", "gnu")
    }
    assert contents(run) == before


@pytest.mark.parametrize("settings", [{"method": "nacre", "epochs": 0}, {"method": "simplecil"}])
def test_a_merge_equals_learning_the_two_as_one(frozen, photos, tmp_path, settings, capsys):
    source = shutil.copytree(photos / "train", tmp_path / "photos")
    for path in sorted((source / "ant").iterdir())[:5]:
        path.unlink()
    merged = edit(frozen(source, **settings), "--merge", "ant", "dog")
    assert capsys.readouterr().out.split() == [
        "images",
        "class",
        "8",
        "bee",
        "8",
        "cat",
        "11",
        "dog",
        "8",
        "eel",
        "8",
        "fox",
    ]
    (source / "ant").rename(source / "dog" / "ants")
    one, other = (Learner.load(model, hardware=CPU) for model in (merged, frozen(source, "as-one", **settings)))
    torch.testing.assert_close(*(scores_of(each, photos, one.classes) for each in (one, other)), atol=1e-4, rtol=0)
    report.main([str(merged), "--out", str(tmp_path / "report.html")])


def test_edits_keep_track_of_the_images_that_were_learnt(frozen, photos, caplog):
    learner = Learner.load(edit(edit(frozen(photos), "--rename", "ant", "emmet"), "--remove", "bee"), hardware=CPU)
    learner.learn(photos)
    assert learner.model.counts == dict.fromkeys(["emmet", "bee", "cat", "dog", "eel", "fox"], 8)
    assert learner.history[-1]["train_images"] == 8
    assert not caplog.messages


def test_new_photos_under_a_former_name_are_refused(frozen, photos, tmp_path):
    model = edit(edit(frozen(photos), "--merge", "ant", "bee"), "--rename", "bee", "insect")
    with pytest.raises(NacreError, match="'ant' has become 'insect'"):
        Learner.load(model, hardware=CPU).learn(write_photos(tmp_path / "grown", ["ant"], train=10))


def test_a_lone_class_has_no_calibration(frozen, photos):
    learner = Learner.load(edit(frozen(photos), "--remove", "ant", "bee", "cat", "dog", "eel"), hardware=CPU)
    assert {(each.label, each.known) for each in learner.predict(photos / "test")} == {("fox", None)}


def test_a_name_is_found_however_its_accent_is_typed_and_stays_text(frozen, tmp_path, capsys):
    edit(frozen(write_photos(tmp_path / "photos", ["h\u00e9ron", "owl"])), "--rename", "he\u0301ron", "a\nb")
    assert capsys.readouterr().out == "images  class\n     8  a\\nb\n     8  owl\n"


def test_mistakes_are_named_and_write_nothing(frozen, photos, refusal):
    model = frozen(photos)
    for flags, cause in [
        (["--rename", "antt", "x"], "did you mean 'ant'?"),
        (["--rename", "ant", "bee"], "--merge joins the two"),
        (["--rename", "ant", " "], "no name for a class"),
        (["--rename", "ant"], "takes two names"),
        (["--rename", "ant", "a", "--rename", "bee", "b"], "once"),
        (["--merge", "ant", "ant"], "with itself"),
        (["--merge", "ant", "bee", "--remove", "cat"], "not both"),
        (["--remove", "ant", "bee", "cat", "dog", "eel", "fox"], "no class"),
        ([], "--out needs"),
    ]:
        assert cause in refusal(edit, model, *flags)
    assert "needs --out" in refusal(classes.main, [str(model), "--remove", "ant"])
    assert "never overwritten" in refusal(classes.main, [str(model), "--remove", "ant", "--out", str(model)])
    assert list(model.parent.iterdir()) == [model]
