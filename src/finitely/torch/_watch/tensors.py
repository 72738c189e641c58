"""Torch's `finitely._watch.adapter.Tensors`. Of a DTensor, only this rank's shard is used."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finitely._guard.framework import Array
from finitely._watch.movement import stride_for
from finitely.torch import _internals
from finitely.torch._scans import host as scans
from finitely.torch._scans.device import PIECE

_NOT_DATA = (torch.nn.Parameter, torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler)


def local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _tensor_of(array: Array) -> Tensor:
    """Through bytes, since torch takes no bfloat16 or float8 from NumPy."""
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    return torch.from_numpy(array.flatten().view(np.uint8)).view(dtype).reshape(array.shape)


def overwrite(tensor: Tensor, source: Tensor) -> None:
    """The tensor stays the same object, so that compiled code and the optimizer still know it."""
    target = local(tensor)
    is_expanded = target.layout == torch.strided and 0 in target.stride() and target.numel() > 1
    if target.shape != source.shape or target.is_inference() or is_expanded:
        tensor.data = source.to(target.device, copy=True)
    else:
        target.copy_(source)


class Tensors:
    version = staticmethod(_internals.version)

    def __init__(self, devices: Callable[[], list[torch.device]]) -> None:
        self._devices = devices

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def is_data(self, value: object) -> bool:
        return not isinstance(value, _NOT_DATA)

    def is_generator(self, value: object) -> bool:
        return isinstance(value, torch.Generator)

    def copy(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor.clone()
        leaf = tensor.detach().clone().requires_grad_()
        return leaf if tensor.is_leaf else leaf.clone()  # a leaf could not be changed in place

    def kinds(self, tensors: Sequence[Tensor]) -> int:
        return scans.kinds_of_all(tensors)

    def zero(self, tensor: Tensor) -> None:
        part = local(tensor)
        (part if part.layout == torch.strided else tensor).zero_()

    def element(self, tensor: Tensor, end: int) -> float | None:
        part = local(tensor)
        if part.layout != torch.strided or not part.numel():
            return None
        return float(part[(end,) * part.ndim].item().real)

    def set_element(self, tensor: Tensor, end: int, value: float) -> None:
        part = local(tensor)
        part[(end,) * part.ndim].fill_(value)

    def to_numpy(self, tensor: Tensor) -> Array:
        return scans.as_array(local(tensor).to_dense())

    def samples(self, tensors: Sequence[Tensor]) -> list[Array]:
        flat = (local(tensor).reshape(-1) for tensor in tensors)
        # Copied at once: a strided view would keep the whole of a reshaped copy alive.
        picked = [row[:: stride_for(len(row))].to(torch.float32, copy=True) for row in flat]
        found: dict[int, Array] = {}
        for device in {sample.device for sample in picked}:  # one wait for each
            here = {n: sample for n, sample in enumerate(picked) if sample.device == device}
            joined = scans.as_array(torch.cat(list(here.values())))
            ends = np.cumsum([len(sample) for sample in here.values()])
            found.update(zip(here, np.split(joined, ends[:-1]), strict=True))
        return [found[n] for n in range(len(picked))]

    def is_dense_float(self, value: object) -> bool:
        if not isinstance(value, Tensor) or type(value) not in scans.PLAIN_TYPES or value.is_nested:
            return False
        return value.layout == torch.strided and value.is_floating_point() and value.numel() > 0

    def dots(self, a: Tensor, b: Tensor) -> Array:
        # In pieces, since these may be the logits of a language model.
        count = max(PIECE * len(a) // a.numel(), 1)
        pairs = zip(a.detach().split(count), b.detach().split(count), strict=True)
        sums = []
        for left, right in pairs:
            products = left.float() * right.float()
            rows = products.sum(-1) if products.ndim > 1 else products
            sums.append(rows.abs().reshape(len(rows), -1).sum(1))
        return scans.as_array(torch.cat(sums)).astype(np.float64)

    def on_gradient(self, tensor: Tensor, hook: Callable[[Tensor], None]) -> bool:
        if tensor.grad_fn is None:  # a hook on a leaf would outlive the replay
            return False
        tensor.register_hook(lambda g: hook(g) if self.is_dense_float(g) else None)
        return True

    def metadata(self, tensor: Tensor) -> dict[str, Any]:
        return {
            "device": tensor.device.type,
            "index": tensor.device.index,
            "requires_grad": tensor.requires_grad,
            "sparse": tensor.layout != torch.strided,
        }

    def from_numpy(self, array: Array, metadata: Mapping[str, Any]) -> Tensor:
        tensor = _tensor_of(array)
        if metadata["device"] != "cpu":
            # The model may now be on another device, or on the CPU.
            devices = self._devices()
            same = (device for device in devices if device.index == metadata.get("index"))
            tensor = tensor.to(next(same, devices[0]) if devices else "cpu")
        tensor = tensor.to_sparse() if metadata["sparse"] else tensor
        return tensor.requires_grad_(metadata["requires_grad"])

    def assign(self, tensor: Tensor, array: Array) -> None:
        source = _tensor_of(array)
        is_dense = tensor.layout == torch.strided
        overwrite(tensor, source if is_dense else source.to_sparse(layout=tensor.layout))
