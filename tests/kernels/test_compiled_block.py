"""A whole block of the ops under `torch.compile(fullgraph=True)`."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from bench.scenario import random_backbone
from engine.backbone.block import BlockWeights, run_block
from engine.backbone.changes import Changes
from nacre_kernels import mlp
from nacre_kernels.add_norm import start_stream
from nacre_kernels.dispatch import Kernels
from nacre_kernels.opg import Drift, Pooling, opg_loss
from nacre_kernels.pair import Pair
from tests.numerics import DEVICE, assert_close, random

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("paired", [False, True])
def test_it_matches_eager_and_frees_its_activations(paired, monkeypatch):
    block = random_backbone("test_vit").model.blocks[0]
    weights = BlockWeights.fold(block, torch.device(DEVICE), torch.float32, Kernels())
    x, prefix = random(2, 5, 64, grad=True), Pair(random(1, 4, 128, grad=True), random(1, 4, 128) if paired else None)
    slopes, allocate = [], mlp._forward_outputs

    def watched(*args):
        hidden, slope = allocate(*args)
        slopes.append(StorageWeakRef(slope.untyped_storage()))
        return hidden, slope

    def step(block, pool):
        stream = start_stream(x, None, 1e-6, torch.float32)
        loss, drift, terms = 0, Drift(), Pooling(1.0, 1.0)
        for _ in range(2):
            stream, sums = block(stream, weights, prefix, None, None, None, None, paired, drift.carried(terms))
            drift = drift.extended(terms, *sums) if paired else drift
            loss = loss + stream.values().new.sin().sum()
        loss = loss + (pool(drift, terms).sum() if paired else 0)
        return [loss, *torch.autograd.grad(loss, [x, prefix.new])]

    monkeypatch.setattr(mlp, "_forward_outputs", watched)
    compiled = [torch.compile(function, fullgraph=True, backend="aot_eager") for function in (run_block, opg_loss)]
    results = step(*compiled), step(run_block, opg_loss)
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, torch.float32)
    gc.collect()
    assert len(slopes) == 4
    assert all(slope.expired() for slope in slopes)  # although both losses are still alive


def test_so_it_does_with_low_rank_changes():
    blocks, x = random_backbone("test_vit").model.blocks, random(2, 5, 64)
    weights, changes = BlockWeights.fold(blocks[0], x.device, torch.float32, Kernels()), Changes(blocks, 4).to(DEVICE)
    for parameter in changes.parameters():
        parameter.data = 0.1 * random(*parameter.shape)

    def step(block):
        stream = start_stream(x, None, 1e-6, torch.float32)
        stream, _ = block(stream, weights, None, None, None, None, None, False, None, changes.by_block()[0])
        return torch.autograd.grad(stream.values().new.sin().sum(), list(changes.parameters()))

    compiled = torch.compile(run_block, fullgraph=True, backend="aot_eager")
    for actual, expected in zip(step(compiled), step(run_block), strict=True):
        assert expected.any()
        assert_close(actual, expected, torch.float32)
