"""What Triton's interpreter lacks for standing in for a GPU."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

PRODUCTS = {torch.ops.aten.convolution, torch.ops.aten.convolution_backward, torch.ops.aten.mm}


def allow_loops():
    """In Triton 3.6 it reads a loop's bound in a way that NumPy no longer allows."""
    prepare = interpreter._patch_lang_tensor

    def prepared(tensor, scope):
        prepare(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = prepared


class WideProducts(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.overloadpacket not in PRODUCTS or arguments[0].dtype != torch.bfloat16:
            return function(*arguments, **(options or {}))
        wide = tree_map_only(torch.Tensor, torch.Tensor.float, arguments)
        if function is torch.ops.aten.mm.dtype:
            return wide[0] @ wide[1]
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, function(*wide))


def widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def rounded(values):
    bits = torch.from_numpy(np.array(values, np.float32)).bfloat16().view(torch.uint16)
    return TensorHandle(bits.numpy(), tl.bfloat16)


@contextmanager
def bf16_as_on_a_gpu():
    """Products add up in float32, and results round to the nearest value.

    The interpreter keeps bf16 as integers, which it cannot compute with, and rounds towards zero.
    """
    cast, binary, dot = (
        getattr(InterpreterBuilder, name) for name in ("cast_impl", "binary_op", "create_dot")
    )

    def cast_impl(builder, value, kind):
        value = widened(value)
        return rounded(value.data) if kind.scalar == tl.bfloat16 else cast(builder, value, kind)

    def binary_op(builder, left, right, operation):
        result = binary(builder, widened(left), widened(right), operation)
        return (
            rounded(result.data) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result
        )

    patches = {
        "cast_impl": cast_impl,
        "binary_op": binary_op,
        "create_dot": lambda builder, a, b, *rest: dot(builder, widened(a), widened(b), *rest),
        "get_bf16": lambda builder, value: rounded([value]),
    }
    with mock.patch.multiple(interpreter.InterpreterBuilder, create=True, **patches), WideProducts():
        yield
