"""Torch's tensors, modules and optimizers, as tracing asks about them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finitely.numpy.views import dtype_named, view_of
from finitely.torch import private, scans
from finitely.torch.guard.logs import Log
from finitely.torch.guard.situations import situation
from finitely.torch.guard.threads import here
from finitely.tracing.framework import Array, Region
from finitely.tracing.nests import parts_finder

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    if scans.dense_address(tensor):
        return [tensor]
    tensor = torch.func.debug_unwrap(tensor)
    if type(tensor) not in PLAIN_TYPES:
        if private.overrides_dispatch(type(tensor)):
            flatten = getattr(tensor, "__tensor_flatten__", None)
            return parts([getattr(tensor, name) for name in flatten()[0]]) if flatten else []
        if torch.nn.parameter.is_lazy(tensor):
            return []
    if tensor.is_meta or tensor.is_mkldnn or tensor.is_quantized:
        return []
    if tensor.is_sparse:
        return parts(private.sparse_coo_values(tensor))
    if tensor.is_nested or tensor.layout != torch.strided:
        return parts(tensor.detach().values())
    # FSDP frees the storage of a parameter and keeps its shape; a zero tensor never had one.
    try:
        return [tensor] if tensor.untyped_storage().data_ptr() else []
    except RuntimeError:
        return []


parts = parts_finder(Tensor, _dense_parts, torch.dtype, torch.device)


def is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def values(tensor: Tensor) -> Array:
    """Not `tensor.numpy()`, which forbids the storage ever to be resized."""
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    if tensor.dtype == torch.complex32:
        tensor = tensor.detach().to(torch.complex64)
    if not tensor.numel():
        return np.empty(tensor.shape)
    dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return view_of(tensor.data_ptr(), tensor.shape, strides, dtype, owner=tensor)


class _Unobserved(private.Unobserved):
    """The guard's hooks outside the dispatcher stand aside too."""

    def __enter__(self) -> None:
        self._session, here.session = here.session, None
        super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        here.session = self._session


class Torch:
    parts = staticmethod(parts)
    kinds = staticmethod(scans.kinds)
    is_float = staticmethod(is_float)
    values = staticmethod(values)
    key = staticmethod(private.storage_key)
    situation = staticmethod(situation)
    unobserved = _Unobserved
    new_log = Log

    def is_on_host(self, tensor: Tensor) -> bool:
        return tensor.is_cpu

    def any_bad(self, tensors: Sequence[Tensor]) -> bool:
        plain = all(type(tensor) in PLAIN_TYPES for tensor in tensors)
        return scans.any_bad(tensors if plain else parts(tensors))

    def region(self, tensor: Tensor) -> Region:
        storage, size = tensor.untyped_storage(), tensor.itemsize
        capacity = storage.nbytes() // size
        shape, strides = tuple(tensor.shape), tensor.stride()
        whole = tensor.numel() >= capacity and (tensor.is_contiguous() or 0 not in strides)
        offset = int(tensor.storage_offset())
        return Region(storage, self.key(tensor), capacity, size, offset, shape, strides, whole)

    def gradient(self, parameter: Tensor) -> Tensor | None:
        return parameter.grad if parameter.is_leaf else None

    def module_state(self, module: torch.nn.Module) -> Iterator[tuple[str, bool, Tensor]]:
        for is_parameter, named in ((True, module.named_parameters), (False, module.named_buffers)):
            for name, tensor in named():
                yield name.replace("_orig_mod.", ""), is_parameter, tensor

    def parameters_of(self, optimizer: torch.optim.Optimizer) -> list[Tensor]:
        return [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def optimizer_state(self, optimizer: Any, parameter: Tensor) -> Iterable[tuple[str, Tensor]]:
        state = optimizer.state.get(parameter)
        items = state.items() if isinstance(state, Mapping) else ()
        return [(str(key), value) for key, value in items if isinstance(value, Tensor)]

    def peak(self, tensors: Sequence[Tensor]) -> float:
        floats = [part.detach() for part in parts(tensors) if part.is_floating_point()]
        ends = [
            end for part in floats if part.numel() and part.itemsize > 1 for end in part.aminmax()
        ]
        return max((abs(end.item()) for end in ends), default=float("nan"))

    def rank(self) -> int:
        distributed = torch.distributed
        return (
            distributed.get_rank()
            if distributed.is_available() and distributed.is_initialized()
            else 0
        )
