import pytest
import torch

from nacre_kernels.pair import Pair
from nacre_kernels.prefix_attention import backward_op, forward_op, prefix_attention, reference
from tests.numerics import DTYPES, assert_close, exact, random

pytestmark = pytest.mark.kernels


def textbook(qkv, prefix, heads, queries):
    results = []
    for image, packed in enumerate(qkv):
        q, k, v = packed.chunk(3, -1)
        if prefix is not None:
            extra_k, extra_v = prefix[image % len(prefix)].chunk(2, -1)
            k, v = torch.cat([extra_k, k]), torch.cat([extra_v, v])
        per_head = zip(q[:queries].chunk(heads, -1), k.chunk(heads, -1), v.chunk(heads, -1), strict=True)
        results.append(torch.cat([(q @ k.T / q.shape[1] ** 0.5).softmax(-1) @ v for q, k, v in per_head], -1))
    return torch.stack(results)


def check(dtype, batch, tokens, length, head, *, per_image=False, queries=None, old=(), to_qkv=True, heads=2):
    width, queries = heads * head, queries or tokens
    qkv = random(batch, tokens, 3 * width, dtype=dtype, grad=to_qkv)
    prefix = None if length is None else random(batch if per_image else 1, length, 2 * width, grad=True)
    old_qkv = random(*qkv.shape, dtype=dtype) if "qkv" in old else None
    old_prefix = random(*prefix.shape) if "prefix" in old else None
    result = prefix_attention(Pair(qkv, old_qkv), None if prefix is None else Pair(prefix, old_prefix), heads, queries)

    inputs = [exact(qkv), exact(prefix)]
    expected = textbook(*inputs, heads, queries)
    assert_close(result.new, expected, dtype)
    assert_close(reference(qkv, prefix, heads, queries), expected, dtype)
    grad = random(*expected.shape, dtype=dtype)
    result.new.backward(grad)
    expected.backward(grad.double())
    for actual, wanted in zip([qkv, prefix], inputs, strict=True):
        if actual is not None and actual.requires_grad:
            assert_close(actual.grad, wanted.grad, dtype)
    if old:
        inputs = [exact(qkv if old_qkv is None else old_qkv), exact(prefix if old_prefix is None else old_prefix)]
        assert_close(result.old, textbook(*inputs, heads, queries), dtype)
        assert not result.old.requires_grad


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("batch", "tokens", "length", "head"),
    [
        (1, 197, 4, 64),
        (2, 67, None, 64),
        (2, 33, 0, 32),
        (3, 17, 1, 32),
        (1, 64, 5, 48),
        (2, 61, 20, 64),
        (1, 35, 4, 80),
        (1, 69, 5, 128),
        (2, 1, 4, 64),
    ],
)
def test_matches_the_textbook(dtype, batch, tokens, length, head):
    check(dtype, batch, tokens, length, head)


def test_wide_heads_in_the_smaller_tiles_of_other_gpus(monkeypatch):
    monkeypatch.setattr("nacre_kernels.prefix_attention.architecture", lambda: 89)
    check(torch.float16, 2, 69, 5, 128, old=("prefix",), heads=1)


def test_a_long_sequence():
    check(torch.float16, 1, 401, 4, 64, heads=1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "case",
    [
        {"per_image": True},
        {"old": ("prefix",), "to_qkv": False},
        {"old": ("qkv",)},
        {"old": ("qkv",), "per_image": True},
        {"old": ("qkv", "prefix"), "per_image": True},
        {"old": ("qkv", "prefix"), "queries": 1},
    ],
    ids=str,
)
def test_prefix_layouts_and_pairs(dtype, case):
    check(dtype, 2, 21, 4, 32, **case)


def test_large_scores_stay_finite():
    qkv = (random(1, 21, 96, dtype=torch.float16).abs() * 8).detach()
    qkv[..., 32:64] *= -1
    result = prefix_attention(Pair(qkv.requires_grad_()), None, 1).new
    result.sum().backward()
    assert_close(result, textbook(exact(qkv), None, 1, 21), torch.float16)
    assert qkv.grad.isfinite().all()


def test_a_prefix_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match="does not fit"):
        prefix_attention(Pair(random(3, 5, 96)), Pair(random(2, 4, 64)), 1)


@pytest.mark.parametrize("paired", [False, True])
def test_opcheck(paired):
    qkv, prefix = random(2, 9, 96), random(1, 4, 64)
    old = [random(*half.shape) if paired else None for half in (qkv, prefix)]
    torch.library.opcheck(forward_op, (qkv, prefix, *old, 1, 9))
    out, _, lse = forward_op(qkv, prefix, *old, 1, 9)
    torch.library.opcheck(backward_op, (random(2, 9, 32), qkv, prefix, out, lse, True))
