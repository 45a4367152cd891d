"""Triton, or where it is not installed just enough of it to define the kernels, so that the references still import."""

from importlib.util import find_spec
from types import SimpleNamespace
from typing import TYPE_CHECKING

__all__ = ["INSTALLED", "INTERPRETED", "TensorDescriptor", "tl", "triton"]

INSTALLED = find_spec("triton") is not None

if TYPE_CHECKING or INSTALLED:
    import triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor
else:
    triton = SimpleNamespace(jit=lambda function=None, **_: function or (lambda function: function))
    tl, TensorDescriptor = SimpleNamespace(constexpr=lambda value: value), object

INTERPRETED: bool = INSTALLED and triton.knobs.runtime.interpret
