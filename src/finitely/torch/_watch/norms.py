"""The sum of squares of each gradient: by the CPU kernel, or queued on the device."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from finitely._kernels.cpu.squares import STORAGES, sums_of_squares
from finitely.torch import _internals
from finitely.torch._guard.framework import parts
from finitely.torch._scans.host import dense_address

_STORAGES = {getattr(torch, name): name for name in STORAGES}


def squares_on_host(tensors: Sequence[Tensor]) -> list[float]:
    """0 for a tensor that is on a device."""
    sums, alive = [0.0] * len(tensors), []
    groups: dict[str, tuple[list[int], list[tuple[int, int]]]] = {}
    for slot, tensor in enumerate(tensors):
        if tensor.dtype in _STORAGES and (address := dense_address(tensor)):
            pieces = [(tensor, address)]
        else:
            copies = [part.contiguous() for part in _real_parts(tensor) if part.is_cpu]
            pieces = [(copy, _internals.address(copy)) for copy in copies]
            alive += copies
        for piece, address in pieces:
            slots, runs = groups.setdefault(_STORAGES[piece.dtype], ([], []))
            slots.append(slot)
            runs.append((address, piece.numel()))
    for storage, (slots, runs) in groups.items():
        for slot, square in zip(slots, sums_of_squares(storage, runs), strict=True):
            sums[slot] += square
    return sums


def queue_norms(tensors: Sequence[Tensor], device: torch.device) -> tuple[list[int], list[Tensor]]:
    """The norms of those on any device, in float32 vectors on `device`, and whose each one is."""
    groups: dict[tuple[torch.device, torch.dtype], list[tuple[int, Tensor]]] = {}
    for slot, tensor in enumerate(tensors):
        for part in () if tensor.is_cpu else _real_parts(tensor):
            groups.setdefault((part.device, part.dtype), []).append((slot, part))
    slots, vectors = [], []
    for (_, dtype), members in groups.items():
        slots += [slot for slot, _ in members]
        wide = torch.promote_types(dtype, torch.float32)
        norms = _internals.norms([part for _, part in members], wide)
        vectors.append(torch.stack(norms).to(device, torch.float32))
    return slots, vectors


def _real_parts(tensor: Tensor) -> list[Tensor]:
    found = [part.detach() for part in parts(tensor) if part.numel()]
    real = (torch.view_as_real(p.resolve_conj()) if p.is_complex() else p for p in found)
    return [part if part.dtype in _STORAGES else part.float() for part in real]
