"""The LM head's elementwise work on the CPU kernels. Both functions overwrite what they are given."""

from torch import Tensor

from groupwise.model.kernels.cpu.library import call
from groupwise.model.kernels.fused_head import Scales, Softmax, TileKernels


def _folded(state: Softmax, raw: Tensor, columns: Tensor, scales: Scales) -> Softmax:
    call("fold_logits", raw, columns, float(scales.inner), *raw.shape, *state)
    return state


def _gradient(raw: Tensor, columns: Tensor, scales: Scales, *by_position: Tensor) -> Tensor:
    call("logits_gradient", raw, columns, float(scales.inner), *raw.shape, *(x.contiguous() for x in by_position))
    return raw


WITHOUT_A_SOFT_CAP = TileKernels(_folded, _gradient)
