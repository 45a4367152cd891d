"""Recipes, and several seeds and orders in one command."""

import dataclasses
import functools
import statistics

import pytest
import torch
from safetensors.torch import load_file

from data_shards.pack import pack
from engine.cli.flags import parse
from engine.cli.planning import overridden, plan_runs
from engine.data import decoded
from engine.methods.registry import resolve
from engine.run.recipes import RECIPES
from engine.runtime.device import Runtime
from engine.train import main
from tests.commands import read_results, write_photos
from tests.models import assert_same_tensors


def test_recipes_are_listed(capsys):
    main(["--list-recipes"])
    listing = capsys.readouterr().out
    assert all(name in listing for name in RECIPES)
    assert "93.64 / 89.02" in listing


def test_a_recipe_sets_what_the_flags_do_not(train, capsys):
    results = read_results(train("--recipe", "pectp-imagenet-a", "--tasks", 2, "--loss.ipg", 7))
    config, printed = results["config"], capsys.readouterr()
    assert (config["method"], config["preprocess"], config["lr"]) == ("pectp", "pilot", 0.04)
    assert (config["loss"]["ipg"], config["loss"]["opg_divisor"], config["tasks"]) == (7, 70_000, 2)
    assert f"final {results['final_accuracy']:.2f}% (published 55.43%)" in printed.out
    assert "this run changes --backbone, --image-size, --epochs, --batch-size, --loss.ipg, --tasks." in (printed.out)
    assert "is for 200 classes, but the shards have 6" in printed.err


@pytest.mark.parametrize(("method", "rate"), [("aper-vpt-deep", 0.01), ("pearl", 0.01), ("l2p", 0.001875)])
def test_another_method_takes_a_recipes_protocol_but_not_its_tuning(train, capsys, method, rate):
    results = read_results(train("--recipe", "pectp-imagenet-r", "--method", method, "--tasks", 2))
    config = results["config"]
    assert (config["method"], config["preprocess"], config.get("pectp", {}).get("tokens", 5)) == (method, "pilot", 5)
    assert config["as_published"] and config["flip"]
    assert results["tasks"][0]["schedule"]["lr"] == rate
    assert "Not the published experiment: this run changes --method," in capsys.readouterr().out


@pytest.fixture(scope="module")
def forty_classes(tmp_path_factory):
    root = tmp_path_factory.mktemp("forty")
    return pack(write_photos(root / "photos", map(str, range(40)), train=1, test=0), root / "shards", progress=False)


@pytest.mark.parametrize("name", RECIPES)
def test_a_seed_alone_leaves_the_published_experiment(name, forty_classes):
    typed, recipe = parse(["--recipe", name, "--shards", "any", "--seed", "3"]), RECIPES[name]
    (plan,) = plan_runs(typed, forty_classes, 1)
    assert plan.settings == resolve(dataclasses.replace(recipe.settings, seed=3), recipe.tasks)
    assert plan.settings.as_published
    assert overridden(recipe, plan, typed) == []


def test_in_a_sweep_over_methods_a_flag_applies_to_those_that_read_it(train, refusal):
    folder = train("--methods", "simplecil", "ranpac", "pectp", "--pectp.tokens", 2)
    configs = [read_results(folder / method)["config"] for method in ("simplecil", "ranpac", "pectp")]
    assert [(c["epochs"], c["ridge_width"], c.get("pectp", {}).get("tokens")) for c in configs] == [
        (None, None, None), (2, 200, None), (2, None, 2),
    ]  # fmt: skip
    assert_same_tensors(folder / "pectp", train("--method", "pectp", "--pectp.tokens", 2, out="alone"))
    assert "--coda.share does not apply" in refusal(train, "--methods", "ranpac", "l2p", "--coda.share", 2)


def test_vtab_is_not_shuffled(train):
    results = read_results(train("--recipe", "pearl-vtab"))
    assert results["class_order"] == sorted(results["class_order"])
    assert len(results["curve"]) == 5


def test_an_unknown_recipe_is_refused(train, refusal):
    assert "pearl-cifar100" in refusal(train, "--recipe", "pearl-cifar")


def test_seeds_and_orders_equal_single_runs_and_decode_once(train, capsys, monkeypatch):
    calls, decode = [], decoded.decode
    monkeypatch.setattr(decoded, "decode", lambda data: (calls.append(1), decode(data))[1])
    folder = train("--seeds", 0, 1, "--order-seeds", 5, 6)
    assert len(calls) == 6 * (8 + 4)
    runs = [folder / f"order-{order}-seed-{seed}" for order in (5, 6) for seed in (0, 1)]
    finals = [read_results(run)["final_accuracy"] for run in runs]
    assert f"final {statistics.fmean(finals):.2f}% ± {statistics.stdev(finals):.2f}" in capsys.readouterr().out
    alone = train("--seed", 1, "--order-seed", 6, out="alone")
    torch.testing.assert_close(*(load_file(run / "model.safetensors") for run in (runs[-1], alone)), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["pearl", "pectp"])
def test_nothing_is_compiled_after_the_second_task_of_the_first_run(train, monkeypatch, method):
    graphs, after_each_task, choose = [], [], Runtime.choose

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    monkeypatch.setattr(Runtime, "choose", lambda *args: dataclasses.replace(choose(*args), compiled=True))
    monkeypatch.setattr("engine.run.checkpoints.Checkpoints.keep_model", lambda *_: after_each_task.append(len(graphs)))
    train("--method", method, "--task-sizes", 2, 2, 2, "--seeds", 0, 1, "--epochs", 1)
    assert after_each_task[0] > 0
    assert after_each_task[1:] == [after_each_task[1]] * 5
