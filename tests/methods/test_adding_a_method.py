"""Follows docs/adding-a-method.md with the code on that page, outside the package."""

import json
import re
import sys

import onnxruntime
import pytest

from data_shards.index import ShardSet
from engine import Learner, NacreError, Settings, export, predict
from engine.cli.flags import parse
from engine.cli.planning import plan_runs
from tests.commands import ROOT, read_results, run_module
from tests.methods import test_methods as suite
from tests.models import CPU, predictions, weights_of

NAME = "my_methods:Tethered"


@pytest.fixture(autouse=True)
def module(tmp_path, monkeypatch):
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "adding-a-method.md").read_text(), re.DOTALL)
    (path := tmp_path / "site" / "my_methods.py").parent.mkdir()
    path.write_text(source)
    monkeypatch.syspath_prepend(path.parent)
    yield path
    sys.modules.pop("my_methods", None)


def test_the_example_learns(train):
    suite.test_learns(train, NAME)


def test_the_example_resumes(train, monkeypatch):
    suite.test_resumes_to_the_same_result(train, monkeypatch, (NAME, "--tether.weight", 2))


def test_the_example_saves_and_loads(train, monkeypatch):
    suite.test_a_saved_model_gives_the_trained_scores_at_any_batch_size(train, monkeypatch, (NAME,))


def test_its_options_are_flags(train, refusal, small_flags, shards):
    run = train("--method", NAME, "--tether.tokens", 2)
    assert read_results(run)["config"]["tether"] == {"tokens": 2, "weight": 1.0}
    assert Learner.load(run, hardware=CPU, method=NAME).model.method.prefix.shape[1] == 2
    assert "--tether.tokens was 2, and is now 4" in refusal(train, "--method", NAME)
    settings = Settings(NAME, "test_vit", 32, tether={"tokens": 3})
    assert Learner.create(settings, hardware=CPU, weights=weights_of(small_flags)).model.method.prefix.shape[1] == 3
    assert "cannot import" in refusal(train, "--method", "my_methods:Tethred")
    assert "no subclass" in refusal(train, "--method", "my_methods:TetherOptions")


def test_a_stored_model_imports_nothing_until_the_user_names_it(train, refusal, photos, module, tmp_path, capsys):
    run, image = train("--method", NAME), photos / "test" / "cat" / "000.png"
    del sys.modules["my_methods"]
    assert "name it again with --method" in refusal(predict.main, [str(run), str(image)])
    assert "name it again with --method" in refusal(train, "--from", run, out="more")
    with pytest.raises(NacreError, match=NAME):
        Learner.load(run)
    assert "my_methods" not in sys.modules

    done = run_module("engine.predict", run, image, "--json", "--method", NAME, "--device", "cpu", cwd=module.parent)
    assert json.loads(done.stdout) == predictions(capsys, run, image, "--method", NAME, "--device", "cpu")[0]
    export.main([str(run), str(tmp_path / "model.onnx"), "--method", NAME])
    assert onnxruntime.InferenceSession(tmp_path / "model.onnx").get_outputs()[0].shape == ["batch", 6]


def test_an_entry_point_needs_no_naming(train, module):
    (info := module.with_name("my_methods-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: my_methods\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[nacre.methods]\ntethered = {NAME}\n")
    for n, name in enumerate(("tethered", NAME)):
        assert len(Learner.load(train("--method", name, out=str(n)), hardware=CPU).classes) == 6


def test_a_new_option_leaves_old_runs_their_folders(train, shards, module, capsys):
    def folder(*flags):
        (plan,) = plan_runs(parse(["--shards", "any", "--method", NAME, *flags]), ShardSet.open(shards), 1)
        return plan.folder

    before, _ = folder(), train("--method", NAME)
    module.write_text(module.read_text().replace("    tokens: int", "    slack: float = 0.0\n    tokens: int"))
    del sys.modules["my_methods"]
    assert folder() == before != folder("--tether.slack", "1")
    train("--method", NAME)
    assert "finished already" in capsys.readouterr().out
