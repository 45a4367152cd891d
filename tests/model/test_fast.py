"""`--fast`. Its steps are compared with the plain implementation in test_steps.py."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.scenario import model_at
from engine import Settings
from engine.backbone.patches import SomePatches
from engine.methods.registry import METHODS
from engine.methods.schedule import FAST_PATCHES, FAST_VIEWS
from engine.model.step import Stepper
from engine.run.checkpoints import Checkpoints
from engine.runtime.device import Runtime
from tests.commands import read_results
from tests.models import CPU, assert_same_tensors

FLAGS = ("--fast", "--tasks", 2, "--first-epochs", 1, "--epochs", 2 * FAST_VIEWS + 1)  # 4 steps an epoch


@pytest.fixture
def trunks(monkeypatch):
    """The images of each call to the trunk, by task."""
    calls, prepare = {}, Stepper.prepare

    def watched(self, images, targets):
        calls.setdefault(self.method.task, []).append(images)
        return prepare(self, images, targets)

    monkeypatch.setattr(Stepper, "prepare", watched)
    return calls


@given(st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=5), st.integers(1, 300), st.floats(0.01, 1))
def test_an_images_patches_are_distinct_and_depend_on_its_key_alone(keys, total, share):
    together = SomePatches(None, torch.tensor(keys), share).chosen(total)
    for key, row in zip(keys, together.tolist(), strict=True):
        assert len(set(row) & set(range(total))) == len(row) == max(1, round(share * total))
        assert SomePatches(None, torch.tensor([key]), share).chosen(total).tolist() == [row]


def test_every_patch_is_as_likely():
    chosen = SomePatches(None, torch.arange(20_000), 0.25).chosen(196)
    assert (chosen.flatten().bincount() / 20_000 - 0.25).abs().max() < 0.015  # five standard deviations


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("simplecil", "pectp")])
def test_every_method_trains_on_fewer_tokens_and_records_it(train, monkeypatch, method):
    tokens, load = set(), Stepper._gradients
    monkeypatch.setattr(Stepper, "_gradients", lambda self, *parts: tokens.add(parts[1].shape[1]) or load(self, *parts))
    results = read_results(train("--method", method, "--fast", "--image-size", 64, "--tasks", 2, "--epochs", 1))
    share = 0.6 if method == "nacre" else FAST_PATCHES
    assert tokens == {1 + round(share * 16) + 5 * ("vpt" in method)}
    assert results["config"]["fast"]
    assert [task["schedule"] for task in results["tasks"] if task["schedule"]][-1]["patches"] == share


@pytest.mark.parametrize("method", ["pearl", "dualprompt"])
def test_a_deep_trunk_runs_once_a_view_and_the_budget_does_not_change_the_result(train, trunks, method):
    kept = train("--method", method, *FLAGS, out="kept")
    views = trunks.pop(1)
    assert len(views) == 4 * FAST_VIEWS
    assert len({image.sum().item() for images in views for image in images}) == 24 * FAST_VIEWS

    assert_same_tensors(kept, train("--method", method, *FLAGS, "--cache-gb", 0, out="none"))
    assert len(trunks.pop(1)) == 4 * (2 * FAST_VIEWS + 1)
    # A share of 60 KB holds the task's 41 KB of pixels, and a few batches of the trunk.
    assert_same_tensors(kept, train("--method", method, *FLAGS, "--cache-gb", 3 * 60e-6, out="some"))
    assert 4 * FAST_VIEWS < len(trunks.pop(1)) < 4 * (2 * FAST_VIEWS + 1)


@pytest.mark.parametrize(("size", "later"), [(192, (10, 1)), (208, (20, FAST_PATCHES))])
def test_pectp_hastens_its_later_tasks_by_patches_or_else_by_epochs(size, later):
    settings, runtime = Settings("pectp", "test_vit", size, fast=True), Runtime.choose(CPU, "bf16")
    schedules = [model_at(task, settings, runtime).schedule() for task in (0, 1)]
    assert [(schedule.epochs, schedule.patches) for schedule in schedules] == [(20, 1), later]


def test_where_nothing_is_reused_every_epoch_has_new_views(train, trunks):
    train("--method", "pectp", *FLAGS)
    assert len({images.sum().item() for images in trunks[1]}) == 4 * (2 * FAST_VIEWS + 1)


def test_it_resumes_exactly_within_a_repeated_view(train, refusal, monkeypatch):
    flags, keep = (*FLAGS, "--accumulate", 2, "--checkpoint-seconds", 0), Checkpoints.keep
    whole = train(*flags, out="whole")

    def stop(self, state):
        self.stopping = len(state.log) == 4 * FAST_VIEWS + 3
        keep(self, state)

    monkeypatch.setattr(Checkpoints, "keep", stop)
    assert "interrupted" in refusal(train, *flags)
    assert_same_tensors(train(*flags), whole)


def test_it_is_another_run_and_needs_something_to_train(train, refusal):
    train("--tasks", 1)
    assert "--fast was False, and is now True" in refusal(train, "--tasks", 1, "--fast")
    train("--tasks", 1, "--fast", out="fast")
    assert "--fast was True, and is now False" in refusal(train, "--tasks", 1, out="fast")
    assert "--fast does not apply" in refusal(train, "--method", "simplecil", "--fast", out="other")
