"""Matrix products on the CPU kernels, of factors in float32 or rounded to bfloat16. Sums are always in float32."""

from ctypes import Structure, c_long, c_void_p

import torch
from torch import Tensor

from groupwise.model.kernels.cpu.library import call


class _Matrix(Structure):
    _fields_ = (("data", c_void_p), *((name, c_long) for name in ("rows", "columns", "row_stride", "column_stride")))

    @classmethod
    def of(cls, matrix: Tensor) -> "_Matrix":
        return cls(matrix.data_ptr(), *matrix.shape, *matrix.stride())


def product(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, *, bf16: bool = False, added_to: Tensor | None = None
) -> Tensor:
    """Computes `linear` without a gradient, or adds it to a tensor. Either matrix may be transposed."""
    return prepared_product(inputs, prepared(weight, bf16), bias, bf16=bf16, added_to=added_to)


def prepared_product(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, *, bf16: bool, added_to: Tensor | None = None
) -> Tensor:
    """Does the same with a weight that is `prepared` already."""
    first, shape = prepared(inputs.reshape(-1, inputs.shape[-1]), bf16), (*inputs.shape[:-1], len(weight))
    out = first.new_empty(shape) if added_to is None else added_to
    if not 0 < first.shape[1] == weight.shape[1] or out.shape != shape:
        raise ValueError(f"{tuple(inputs.shape)} and {tuple(weight.shape)} have no product of {tuple(out.shape)}")
    call("product", _Matrix.of(first), _Matrix.of(weight.T), bf16, bias, out, added_to is not None)
    return out


def prepared(matrix: Tensor, bf16: bool) -> Tensor:
    """Returns a factor as the kernels read it. In bfloat16, each float holds the bits of two neighbouring columns."""
    matrix = matrix.float() if bf16 and matrix.dtype == torch.bfloat16 else matrix  # as a reference holds its weights
    if matrix.dtype != torch.float32 or not matrix.is_cpu:
        raise TypeError(f"the CPU kernels take float32, not {matrix.dtype} on {matrix.device}")
    matrix = matrix if 1 in matrix.stride() else matrix.contiguous()
    if not bf16:
        return matrix
    shape, is_by_rows = (len(matrix), (matrix.shape[1] + 1) // 2), matrix.stride(1) == 1
    call("pair_columns", _Matrix.of(matrix), pairs := matrix.new_empty(shape if is_by_rows else shape[::-1]))
    return pairs if is_by_rows else pairs.T
