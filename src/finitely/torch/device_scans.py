"""Scans by the Triton or the portable back end: turns strided tensors into what those take."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from finitely.kernels import backends
from finitely.kernels.backends import DeviceBackend
from finitely.kernels.formats import FORMATS
from finitely.summary import Summary

# A view with gaps is copied, this many elements at a time.
PIECE = 1 << 24

FLOAT_TYPES = {getattr(torch, name) for name in FORMATS if hasattr(torch, name)}


def kinds(tensors: Sequence[Tensor]) -> int:
    """The kinds in tensors of `FLOAT_TYPES`. Each device is read once, and once per copy made."""
    found = 0
    together: dict[tuple[DeviceBackend, torch.device], list[Tensor]] = {}
    for tensor in tensors:
        backend, values = _backend(tensor), _in_memory_order(tensor)
        if _is_ready(values):
            together.setdefault((backend, tensor.device), []).append(values)
        else:
            for piece in _pieces(values):
                found |= backend.kinds([piece])
    for (backend, _), arrays in together.items():
        found |= backend.kinds(arrays)
    return found


def log_kinds(tensors: Sequence[Tensor], log: Tensor) -> None:
    backend, ready = _backend(log), {}
    for slot, tensor in enumerate(tensors):
        if tensor.dtype not in FLOAT_TYPES or not tensor.numel() or is_unallocated(tensor):
            continue
        values = tensor if _is_ready(tensor) else _in_memory_order(tensor)
        if _is_ready(values):
            ready[slot] = values
        else:
            for piece in _pieces(values):
                backend.log_kinds({0: piece}, log[slot : slot + 1])
    if ready:
        backend.log_kinds(ready, log)


def summarize(tensor: Tensor) -> Summary:
    backend, total, parts = _backend(tensor), Summary(), 1 + tensor.is_complex()
    values = tensor.detach()
    for piece in [values] if _is_ready(values) and values.itemsize > 1 else _pieces(values):
        # bfloat16 holds every value of every float8 type.
        part = backend.summarize(piece if piece.itemsize > 1 else piece.bfloat16())
        if part.first_bad is not None:
            index = np.unravel_index((total.size + part.first_bad[0]) // parts, tensor.shape)
            part = dataclasses.replace(part, first_bad=tuple(map(int, index)))
        total += part
    return total


def is_unallocated(tensor: Tensor) -> bool:
    """A tensor whose storage was freed, as by FSDP, has its offset for an address."""
    if tensor.device.type not in ("cpu", *backends.TRITON_DEVICES):
        return not tensor.untyped_storage().nbytes()  # elsewhere an address may mean nothing
    return tensor.data_ptr() in (0, tensor.storage_offset() * tensor.itemsize)


def _backend(tensor: Tensor) -> DeviceBackend:
    return backends.select_for_scans(tensor.device.type)


def _is_ready(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_complex() or tensor.is_neg())


def _in_memory_order(tensor: Tensor) -> Tensor:
    """A view of the same values, without repeats, that is contiguous if they have no gaps."""
    tensor = tensor.detach()
    if tensor.is_complex() and not (tensor.is_conj() or tensor.is_neg()):
        tensor = torch.view_as_real(tensor)
    if tensor.is_contiguous():
        return tensor
    strides = tensor.stride()
    tensor = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    return tensor.permute(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Contiguous real tensors that hold the values in row-major order."""
    if tensor.numel() <= PIECE:
        piece = tensor.resolve_conj().resolve_neg().contiguous()
        yield torch.view_as_real(piece) if piece.is_complex() else piece
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        for part in tensor.split(max(PIECE * len(tensor) // tensor.numel(), 1)):
            yield from _pieces(part)
