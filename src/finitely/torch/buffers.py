"""Allocates the outputs of kernels."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch

# Smaller blocks are mostly recycled by malloc, with their pages already in place.
_LARGE = 1 << 22

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def empty(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An ordinary contiguous tensor on the device of `like`.

    A large one asks for huge pages, as NumPy's arrays do: faulting in small pages would take
    several times as long as the kernel that fills them.
    """
    tensor = like.new_empty(shape, dtype=dtype)
    if sys.platform == "linux" and tensor.nbytes >= _LARGE and tensor.is_cpu:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skip, tensor.nbytes - skip, mmap.MADV_HUGEPAGE)
    return tensor


def working_type(tensor: torch.Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32
