import itertools

import pytest
import torch

from nacre_kernels.add_norm import add_in_block, end_block, start_stream
from nacre_kernels.opg import Drift, Pooling, backward_op, forward_op, opg_loss, reference
from nacre_kernels.pair import Pair
from tests.numerics import DTYPES, assert_close, exact, random

pytestmark = pytest.mark.kernels

EVERY_TERM = Pooling(0.5, 2.0, 0.25, 3.0)


def stack_and_sum(drifts, weights):
    stack = torch.stack(drifts, dim=1)  # [batch, block, token, width]
    pooled = (stack.sum(1), stack.sum(3), stack.sum(2), stack)
    return sum(weight * part.square().flatten(1).sum(1) for weight, part in zip(weights, pooled, strict=True))


def check(dtype, blocks, shape, weights):
    """Through the adds that pool the drift. Each block's second branch alone differs between the halves."""
    changes = [random(*shape, dtype=dtype, grad=True) for _ in range(blocks)]
    exacts, zero = [exact(change) for change in changes], torch.zeros_like(changes[0])
    stream, drift = start_stream(random(*shape), None, 1e-6, dtype), Drift()
    for change in changes:
        middle = add_in_block(stream, Pair(zero), 1e-6)
        stream, sums = end_block(middle, Pair(change, zero), None, 1e-6, True, drift.carried(weights))
        drift = drift.extended(weights, *sums)
    assert len(drift.parts) == (blocks if weights.patch or weights.point else 1)
    loss, expected = opg_loss(drift, weights), stack_and_sum(list(itertools.accumulate(exacts)), weights)
    assert_close(loss, expected, dtype)
    grad = random(shape[0]) / 16
    loss.backward(grad)
    expected.backward(grad.double())
    for change, wanted in zip(changes, exacts, strict=True):
        assert_close(change.grad, wanted.grad, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_parts_are_summed_in_fp32(dtype):
    parts, weights = [random(2, 5, 192, dtype=dtype) for _ in range(12)], EVERY_TERM._replace(dim=0.0)
    expected = stack_and_sum([exact(part) for part in parts], weights)
    assert_close(opg_loss(Drift(tuple(parts)), weights), expected, torch.float32)
    assert_close(reference(parts, weights.block, weights.patch, weights.point), expected, torch.float32)


@pytest.mark.parametrize("term", Pooling._fields)
def test_each_term_alone(term):
    check(torch.float32, 3, (2, 7, 48), Pooling(**{term: 1.5}))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("blocks", "shape"), [(1, (1, 1, 32)), (12, (1, 5, 768)), (2, (3, 11, 192))])
@pytest.mark.parametrize("weights", [Pooling(0.5, 2.0), EVERY_TERM], ids=["running sum", "every term"])
def test_terms_together(dtype, blocks, shape, weights):
    check(dtype, blocks, shape, weights)


@pytest.mark.parametrize("weights", [[1.0, 0.0, 0.0], [0.5, 0.25, 3.0]])
def test_opcheck(weights):
    parts = [random(2, 3, 32) for _ in range(2)]
    torch.library.opcheck(forward_op, (parts, *weights))
    _, *sums = forward_op(parts, *weights)
    torch.library.opcheck(backward_op, (random(2), parts, *sums, 2, weights))
