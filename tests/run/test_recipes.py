"""The recipes cover both papers' tables, and can be listed without PyTorch."""

import subprocess
import sys

import pytest
import timm

from engine.methods.registry import refuse_unread
from engine.run.recipes import CLASSES, RECIPES
from tests.commands import environment


def test_every_dataset_of_both_tables():
    expected = {f"{method}-{dataset}" for method in ("pearl", "pectp") for dataset in CLASSES} - {"pearl-objectnet"}
    assert RECIPES.keys() == expected


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_consistent(name):
    recipe = RECIPES[name]
    settings = recipe.settings
    assert settings.backbone in timm.list_pretrained("vit_base_patch16_224.*")
    assert settings.preprocess == "pilot"
    refuse_unread([settings], settings.given())
    assert recipe.classes % recipe.tasks == 0
    assert (recipe.order_seed is None) == name.endswith("vtab")
    if settings.method == "pectp":  # its table gives the classes in each task
        assert recipe.classes // recipe.tasks == (30 if name.endswith("omnibenchmark") else 10)


def test_the_means_are_those_printed_in_pearls_table():
    averages, finals = zip(*(r.published for r in RECIPES.values() if r.settings.method == "pearl"), strict=True)
    assert (round(sum(averages) / 6, 2), round(sum(finals) / 6, 2)) == (86.41, 80.26)


def test_no_torch_is_imported():
    code = "import sys, engine.run.recipes; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], env=environment(), check=True)
