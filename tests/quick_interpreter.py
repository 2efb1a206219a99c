"""Shortens tests in the interpreter of Triton 3.6 and 3.7. Programs that they start keep the plain one."""

import sys

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def remember_types():
    """A third of the interpreter's time goes to building the same few types."""
    new_block, new_tensor, broadcast = tl.block_type.__init__, tl.tensor.__init__, TritonSemantic.broadcast_impl_value
    numpy_dtype, blocks, tensors, numpy_dtypes = interpreter._get_np_dtype, {}, {}, {}

    def block_init(self, element_ty, shape):
        sizes = tuple([getattr(size, "value", size) for size in shape])
        if (key := (element_ty.name, sizes)) not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = {**vars(self), "sizes": sizes}
        self.__dict__ = blocks[key]

    def tensor_init(self, handle, type):
        sizes = getattr(type, "sizes", ())
        if sizes not in tensors:
            new_tensor(self, handle, type)
            tensors[sizes] = self.shape, self.numel
        self.handle, self.type, self.dtype, (self.shape, self.numel) = handle, type, type.scalar, tensors[sizes]

    def broadcast_if_needed(self, left, right):
        return (left, right) if left.shape is right.shape else broadcast(self, left, right)

    def remembered_dtype(dtype):
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = numpy_dtype(dtype)
        return numpy_dtypes[dtype.name]

    tl.block_type.__init__, tl.tensor.__init__ = block_init, tensor_init
    TritonSemantic.broadcast_impl_value, interpreter._get_np_dtype = broadcast_if_needed, remembered_dtype


def skip_needless_promotions():
    """Another quarter goes to finding that two operands have one type already."""
    promoted, unchanged = TritonSemantic.binary_op_type_checking_impl, {"int1", "int32", "int64", "fp32"}

    def spread(value, like):
        data = like.handle.data
        return tl.tensor(interpreter.TensorHandle(np.full(data.shape, value, data.dtype), like.dtype), like.type)

    def operands(self, left, right, *args, **kwargs):
        if type(left) is tl.tensor and left.dtype.name in unchanged:
            if type(right) is int and left.dtype.name in ("int32", "int64") and abs(right) < 2**31:
                return left, spread(right, left)
            if type(right) is tl.tensor and right.dtype is left.dtype:
                if left.shape is right.shape:
                    return left, right
                if not right.shape:
                    return left, spread(right.handle.data[0], left)
                if not left.shape:
                    return spread(left.handle.data[0], right), right
        return promoted(self, left, right, *args, **kwargs)

    TritonSemantic.binary_op_type_checking_impl = operands


def hide_builtins_from_coverage():
    """Its tracer follows every call inside them, which more than doubles their time."""
    patch = interpreter._patch_attr

    def untraced(builtin):
        def call(*args, **kwargs):
            if not (tracer := sys.gettrace()):
                return builtin(*args, **kwargs)
            sys.settrace(None)
            try:
                return builtin(*args, **kwargs)
            finally:
                sys.settrace(tracer)

        return call

    if sys.version_info < (3, 12):  # later, each change of tracer instruments all code anew
        interpreter._patch_attr = lambda owner, name, builtin, *rest: patch(owner, name, untraced(builtin), *rest)
