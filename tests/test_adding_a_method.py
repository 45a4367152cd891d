"""Follows docs/adding-a-method.md with the code on that page."""

import ast
import re
import sys
import types

import pytest

from engine.methods import METHODS
from tests import test_methods as suite
from tests.commands import ROOT


@pytest.fixture
def example(monkeypatch):
    page = ROOT / "docs" / "adding-a-method.md"
    source, line = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    ((name, target),) = ast.literal_eval(f"{{{line}}}").items()
    module = types.ModuleType(target.partition(":")[0])
    exec(compile(source, page, "exec"), vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(METHODS, name, target)
    return name


def test_the_example_learns(train, example):
    suite.test_learns(train, example)


def test_the_example_resumes(train, monkeypatch, example):
    suite.test_resumes_to_the_same_result(train, monkeypatch, (example,))


def test_the_example_saves_and_loads(train, monkeypatch, example):
    suite.test_a_saved_model_gives_the_trained_scores_at_any_batch_size(train, monkeypatch, (example,))
