"""Chooses the device and precision, and measures and manages memory."""

import ctypes
import math
import mmap
import os
import platform

import torch
from transformers import PreTrainedModel

from groupwise.errors import GroupwiseError

_CPU_WORKING_MEMORY = 2 << 30
_OUT_OF_MEMORY = ("MPS backend out of memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4  # glibc's malloc.h


def pick_device(requested: str | None) -> torch.device:
    """Returns the requested device, by default the accelerator if any.

    Under torchrun, a rank takes GPU `LOCAL_RANK`.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    requested = requested and requested.lower()
    if "LOCAL_RANK" in os.environ and accelerator and accelerator.type == "cuda" and requested in (None, "cuda"):
        requested = f"cuda:{os.environ['LOCAL_RANK']}"
    if requested is None:
        return accelerator or torch.device("cpu")
    available = ["cpu"]
    if accelerator:
        available += [accelerator.type, *(f"{accelerator.type}:{n}" for n in range(torch.accelerator.device_count()))]
    if requested not in available:
        raise GroupwiseError(f"There is no device {requested!r} here. Available: {', '.join(available)}.")
    return torch.device(requested)


def pick_bf16(device: torch.device, requested: bool | None) -> bool:
    """Returns whether to compute in bfloat16. By default it is used on a GPU that supports it in hardware."""
    if device.type == "cuda":
        supported = torch.cuda.get_device_capability(device)[0] >= 8
    elif device.type == "mps":
        supported = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        return bool(requested)
    if requested and not supported:
        raise GroupwiseError(f"{device} cannot compute in bfloat16. Leave bf16 unset.")
    return supported if requested is None else requested


def working_memory(model: PreTrainedModel, shards: int = 1) -> int:
    """Returns the bytes to use for activations or the sampler's KV cache.

    It is computed from the device's total memory, not its free memory, so that runs are reproducible.
    """
    if model.device.type == "cuda":
        total = torch.cuda.get_device_properties(model.device).total_memory
    elif model.device.type == "mps":
        total = torch.mps.recommended_max_memory()
    else:
        return _CPU_WORKING_MEMORY
    # A weight and its bfloat16 copy; if it is trained, also a gradient and AdamW's two moments.
    fixed = sum(parameter.numel() * (18 if parameter.requires_grad else 6) for parameter in model.parameters())
    if shards > 1:  # the sampler gathers a whole weight beside its copy
        fixed = fixed // shards + 6 * model.num_parameters()
    return max(total - fixed, 0) // 2


def peak_memory(device: torch.device) -> int:
    """Returns the most bytes that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()  # its allocator keeps what it has had
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether the error means out of memory. MPS, the CUDA driver and cuBLAS do not raise torch's own class."""
    told = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)
    return told or isinstance(error, torch.OutOfMemoryError)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies a tensor to the device, asynchronously only on CUDA: MPS could read the source after it has been freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def mmap_zeros(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """Returns zeros with the dtype and device of `like`. On a CPU they are memory-mapped, outside the heap.

    In the heap, a KV cache would not fit the holes that an update leaves.
    """
    if not like.is_cpu:
        return like.new_zeros(shape)
    pages = mmap.mmap(-1, math.prod(shape) * like.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape).detach()


def keep_freed_memory() -> None:
    """Makes glibc reuse large freed blocks. By default it unmaps them, and every step page-faults its tensors again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for parameter, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_TOP_PAD, 64 << 20)):
            mallopt(parameter, value)


def release_freed_memory() -> None:
    """Returns glibc's freed pages to the operating system. Each costs a page fault when it is next used."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
