"""The device, and the default sizes that fit it."""

import ctypes
import platform

import torch

from groupwise.errors import GroupwiseError
from groupwise.policy.policies import Policy, TreePolicy

_GIB = 1 << 30
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4  # glibc's malloc.h


def pick_device(requested: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if requested is None:
        return accelerator or torch.device("cpu")
    available = ["cpu"]
    if accelerator:
        available += [accelerator.type, *(f"{accelerator.type}:{n}" for n in range(torch.accelerator.device_count()))]
    if requested.lower() not in available:
        raise GroupwiseError(f"There is no device {requested!r} here. Available: {', '.join(available)}.")
    return torch.device(requested.lower())


def working_memory(device: torch.device) -> int:
    """Bytes for activations or the sampler's cache. Free memory is not consulted, so that runs repeat."""
    return torch.cuda.get_device_properties(device).total_memory // 5 if device.type == "cuda" else 3 * _GIB


def default_token_budget(policy: Policy) -> int:
    """As many tokens as the working memory holds activations for, by a rough count of a decoder layer's."""
    config = policy.model.config.get_text_config()
    width = policy.model.get_input_embeddings().weight.shape[1]
    inner = getattr(config, "intermediate_size", None)
    floats = max(len(policy.layers), 1) * (12 * width + 4 * (inner if isinstance(inner, int) else 4 * width))
    if not isinstance(policy, TreePolicy):
        floats += 6 * config.vocab_size
    tokens = working_memory(policy.model.device) // (floats * policy.model.dtype.itemsize)
    return min(max(tokens // 128 * 128, 512), 16384)


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it unmaps them, and every step faults its tensors in afresh."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for parameter, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_TOP_PAD, 64 << 20)):
            mallopt(parameter, value)
