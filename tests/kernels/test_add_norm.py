import pytest
import torch

from nacre_kernels.add_norm import add_in_block, backward_op, end_block, forward_op, reference, start_stream
from nacre_kernels.measure import error
from nacre_kernels.pair import Pair
from tests.numerics import DTYPES, assert_close, exact, random

pytestmark = pytest.mark.kernels

EPS = 1e-6


def make(halves, *shape, dtype=torch.float32):
    if not halves:
        return None
    return Pair(random(*shape, dtype=dtype, grad=True), random(*shape, dtype=dtype) if halves == 2 else None)


def both(pair):
    return torch.cat(pair.halves(True))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("prompt_halves", "branch_halves", "pooled", "width"),
    [(0, 1, 0, 768), (0, 2, 1, 192), (2, 2, 1, 48), (2, 1, 0, 32), (1, 1, 0, 1024)],
)
def test_a_block_matches_the_reference(dtype, prompt_halves, branch_halves, pooled, width):
    inputs = [make(1, 2, 7, width), *(make(prompt_halves, 1, 3, width) for _ in range(2))]
    inputs += [make(halves, 2, 7, width, dtype=dtype) for halves in (branch_halves, branch_halves, pooled)]
    exacts = [pair and Pair(exact(pair.new), exact(pair.old)) for pair in inputs]

    values, prompts, next_prompts, first, second, total = inputs
    start = start_stream(values.new, prompts, EPS, dtype)
    middle = add_in_block(start, first, EPS)
    actual = [start, middle, *end_block(middle, second, next_prompts, EPS, True, total and total.new)]

    values, prompts, next_prompts, first, second, total = exacts
    start, _ = reference(values, None, prompts, EPS, torch.float64)
    middle, _ = reference(start.exact, first, None, EPS, torch.float64)
    expected = [
        start,
        middle,
        *reference(middle.exact, second, next_prompts, EPS, torch.float64, True, total and total.new),
    ]

    outputs = []
    for *streams, sums in (actual, expected):
        pairs = [pair for stream in streams for pair in (stream.normed, stream.values())]
        outputs.append(pairs + [Pair(tensor) for tensor in sums])
    assert len(outputs[0]) == 6 + 2 * (2 in (prompt_halves, branch_halves))
    for ours, wanted in zip(*outputs, strict=True):
        assert_close(both(ours), both(wanted), dtype)
    grads = [random(*pair.new.shape, dtype=pair.new.dtype) for pair in outputs[0]]
    torch.autograd.backward([pair.new for pair in outputs[0]], grads)
    torch.autograd.backward([pair.new for pair in outputs[1]], [grad.double() for grad in grads])
    for pair, wanted in zip(inputs, exacts, strict=True):
        if pair is not None:
            assert_close(pair.new.grad, wanted.new.grad, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_stream_keeps_what_16_bits_would_lose(dtype):
    """Over 24 blocks, beside a channel that is a thousand times the others, as in a trained ViT's later blocks."""
    values = random(1, 3, 64)
    values[0, 0, 0] = 1000
    stream, total = start_stream(values, None, EPS, dtype), values.double()
    for _ in range(24):
        first, second = (random(1, 3, 64, dtype=dtype) / 16 for _ in range(2))
        stream, _ = end_block(add_in_block(stream, Pair(first), EPS), Pair(second), None, EPS)
        total = total + first + second
    assert error(stream.values().new[..., 1:], total[..., 1:]) < max(1e-5, torch.finfo(dtype).eps / 32)


def test_opcheck():
    rows, moments, prompts = ([random(*shape), random(*shape)] for shape in [(2, 5, 32), (2, 5, 2), (1, 2, 32)])
    halves = rows, rows, moments, rows, rows, prompts
    torch.library.opcheck(forward_op, (*halves, rows[0], EPS, torch.float32, False, True))
    torch.library.opcheck(backward_op, ([*rows, rows[0], random(2, 5)], rows[0], moments[0], 2))
