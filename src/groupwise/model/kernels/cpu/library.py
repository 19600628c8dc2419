"""Builds the C++ kernels once for each processor and version, and calls them.

They include none of torch's headers, so the build takes seconds, and serves any version of torch.
"""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from groupwise.errors import GroupwiseError

_SOURCES = Path(__file__).parent
_FLAGS = ("-std=gnu++17", "-O2", "-march=native", "-mprefer-vector-width=512", "-fopenmp", "-shared", "-fPIC")
_C_TYPES: dict[type, Any] = {int: ctypes.c_long, bool: ctypes.c_long, float: ctypes.c_double}


def is_supported() -> bool:
    return platform.system() == "Linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def has_bfloat16() -> bool:
    """Returns whether the kernels are the fastest way to bfloat16 here. With AMX, oneDNN is."""
    has_avx512 = is_supported() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and "avx512_bf16" in _features() and "amx_bf16" not in _features()


@cache
def _features() -> list[str]:
    return next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("flags")).split()


def call(name: str, *arguments: Any) -> None:
    """Calls a kernel. A tensor goes as its address, and must be contiguous. The kernel checks no sizes."""
    getattr(library(), name)(*map(_in_c, arguments))


def address(tensor: Tensor | None, floats: torch.dtype = torch.float32) -> ctypes.c_void_p:
    if tensor is None:
        return ctypes.c_void_p()
    if not (tensor.is_cpu and tensor.is_contiguous() and tensor.dtype in (floats, torch.int64)):
        raise TypeError(f"the CPU kernels take contiguous {floats}, not {tensor.dtype} with strides {tensor.stride()}")
    return ctypes.c_void_p(tensor.data_ptr())


def _in_c(value: Any) -> Any:
    if (kind := _C_TYPES.get(type(value))) is not None:
        return kind(value)
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    return value if isinstance(value, ctypes.c_void_p) else address(value)


@cache
def library() -> ctypes.CDLL:
    """Returns the kernels, from the user's cache if they are whole there. It raises if they cannot be built."""
    # torch's own ATEN_CPU_CAPABILITY can rule out AVX-512.
    narrowing = ["-mno-avx512f"] * (torch.backends.cpu.get_cpu_capability() == "AVX2")
    command, files = [*shlex.split(os.environ.get("CXX") or "g++"), *_FLAGS, *narrowing], sorted(_SOURCES.glob("*.cpp"))
    sources = [file.read_text() for file in (*files, *sorted(_SOURCES.glob("*.h")))]
    key = _checksum(repr((command, _features(), platform.libc_ver(), sources)).encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "groupwise")

    def place_for(file: Path) -> Path:  # named for its bytes, since loading a damaged one would kill the process
        return folder / f"kernels-{key}-{_checksum(file.read_bytes())}.so"

    try:
        if not (path := next((each for each in folder.glob(f"kernels-{key}-*.so") if each == place_for(each)), None)):
            folder.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=folder) as scratch:  # so that another process never finds half a file
                _build([*command, *files, "-o", built := Path(scratch, "kernels.so")])
                path = built.replace(place_for(built))
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise GroupwiseError(f"{folder} cannot hold them: {error}. Set XDG_CACHE_HOME to another folder") from error


def _checksum(content: bytes) -> str:
    return sha256(content).hexdigest()[:16]


def _build(command: list[Any]) -> None:
    fix = "Install g++, or name it in CXX"
    if not shutil.which(command[0]):
        raise GroupwiseError(f"there is no compiler {command[0]}. {fix}")
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        said = " ".join(result.stderr.split())[:160] or f"exit code {result.returncode}"
        raise GroupwiseError(f"{command[0]} could not build them ({said}). {fix}")
