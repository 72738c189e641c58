"""The kernels of kernels.c, built by the `c_library` fixture, as functions of tensors."""

import ctypes
import functools
import os

import torch


def _launch(name, x, axis):
    if x.dtype != torch.float32 or x.dim() != 2 or axis != -1:
        raise ValueError("only float32 matrices, along the last axis")
    x = x.detach().contiguous()
    out = torch.empty_like(x)
    pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, out))
    getattr(ctypes.CDLL(os.environ["C_KERNELS"]), name)(*pointers, *map(ctypes.c_long, x.shape))
    return out


honest, spare_rows, segfaults, hangs = (
    functools.partial(_launch, name) for name in ("honest", "spare_rows", "segfaults", "hangs")
)
