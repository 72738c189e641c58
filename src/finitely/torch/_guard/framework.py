"""Torch's tensors, modules and optimizers, as tracing asks about them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from finitely._core.nests import parts_finder
from finitely._guard.framework import Array, Region, Survey
from finitely._guard.module_trees import walk
from finitely._guard.values import MAX_COPIED
from finitely.torch import _internals, _optimizers
from finitely.torch._guard import forwards, positions, streams
from finitely.torch._guard.spelling import SPELLING
from finitely.torch._guard.threads import guarded_thread, thread_state
from finitely.torch._scans import host as scans
from finitely.torch._scans.storage import data_address

PLAIN_TYPES, values = scans.PLAIN_TYPES, scans.as_array
_FLOATS = frozenset(
    dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)
)
_INTEGERS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


def is_dense(tensor: Any) -> bool:
    """Whether it is an ordinary strided tensor with memory, on any device."""
    if type(tensor) not in PLAIN_TYPES:
        return False
    try:
        return data_address(tensor) != 0 and not (tensor.is_nested or tensor.is_quantized)
    except RuntimeError:  # sparse and functorch tensors have no memory of their own
        return False


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    if is_dense(tensor):
        return [tensor]
    tensor = torch.func.debug_unwrap(tensor)
    if type(tensor) not in PLAIN_TYPES:
        if _internals.overrides_dispatch(type(tensor)):
            flatten = getattr(tensor, "__tensor_flatten__", None)
            return parts([getattr(tensor, name) for name in flatten()[0]]) if flatten else []
        if torch.nn.parameter.is_lazy(tensor):
            return []
    if tensor.is_meta or tensor.is_mkldnn or tensor.is_quantized:
        return []
    if tensor.is_sparse:
        return parts(_internals.sparse_coo_values(tensor))
    if tensor.is_nested or tensor.layout != torch.strided:
        return parts(tensor.detach().values())
    # FSDP frees the storage of a parameter and keeps its shape; a zero tensor never had one.
    try:
        return [tensor] if _internals.storage_address(tensor) else []
    except RuntimeError:
        return []


parts = parts_finder(Tensor, _dense_parts, torch.dtype, torch.device)


def is_float(tensor: Tensor) -> bool:
    return tensor.dtype in _FLOATS


def address(tensor: Tensor) -> tuple[int, int]:
    return _internals.storage_key(tensor), int(tensor.storage_offset()) * tensor.itemsize


def _bad_elements(tensor: Tensor, nan_only: bool) -> Tensor:
    tensor = tensor.detach() if tensor.itemsize > 1 else tensor.detach().bfloat16()
    mask = tensor.isnan()
    if not nan_only and tensor.is_complex():
        mask |= tensor.isinf()
    elif not nan_only:  # `isinf` would make a copy of the floats
        mask |= tensor == torch.inf
        mask |= tensor == -torch.inf
    return mask


def _whole_storage(tensor: Tensor) -> Tensor:
    """As the widest integers that fill it."""
    storage = tensor.untyped_storage()
    size = next(size for size in _INTEGERS if storage.nbytes() % size == 0)
    words = tensor.new_empty(0, dtype=_INTEGERS[size])
    return words.set_(storage, 0, (storage.nbytes() // size,), (1,))


class WeakView:
    """A weak reference to the tensor itself would make `swap_tensors` refuse it."""

    __slots__ = ("_storage", "_view")

    def __init__(self, tensor: Tensor) -> None:
        self._storage = weakref.ref(tensor.untyped_storage())
        self._view = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()

    def __call__(self) -> Tensor | None:
        dtype, offset, shape, strides = self._view
        last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        if (memory := self._storage()) is None or (last + 1) * dtype.itemsize > memory.nbytes():
            return None
        return torch.empty(0, dtype=dtype, device=memory.device).set_(
            memory, offset, shape, strides
        )


class _Unobserved(_internals.Unobserved):
    """Also turns off the guard's hooks outside the dispatcher."""

    def __enter__(self) -> None:
        self._was_busy, thread_state.is_busy = thread_state.is_busy, True
        super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        thread_state.is_busy = self._was_busy


class Torch:
    spelling = SPELLING
    parts = staticmethod(parts)
    kinds = staticmethod(scans.kinds)
    is_float = staticmethod(is_float)
    values = staticmethod(values)
    key = staticmethod(_internals.storage_key)
    alias = staticmethod(Tensor.detach)
    stream = staticmethod(streams.current_stream)
    is_capturing = staticmethod(streams.is_capturing)
    thread = staticmethod(guarded_thread)
    is_grad_enabled = staticmethod(torch.is_grad_enabled)
    position = staticmethod(positions.position)
    op_context = staticmethod(forwards.op_context)
    parameters_of = staticmethod(_optimizers.parameters_of)
    hyperparameters = staticmethod(_optimizers.hyperparameters)
    optimizer_state = staticmethod(_optimizers.optimizer_state)
    unobserved = _Unobserved

    def is_on_host(self, tensor: Tensor) -> bool:
        return tensor.is_cpu

    def is_scalar(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.numel() == 1

    def kinds_of_each(self, tensors: Sequence[Tensor]) -> list[int]:
        try:
            return scans.kinds_of_each(tensors)
        except torch.OutOfMemoryError:  # the window is being flushed to make room
            return [scans.kinds(tensor.cpu()) if is_dense(tensor) else 0 for tensor in tensors]

    def dtype_name(self, tensor: Tensor) -> str:
        return str(tensor.dtype).removeprefix("torch.")

    weakly = WeakView

    def host_copy(self, value: Any, room: int) -> Tensor | None:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
            return None
        try:
            is_plain = (is_dense(value) or not value.numel()) and value.nbytes <= room
            return value.detach().to("cpu", copy=True) if is_plain else None
        except RuntimeError:  # such as a dtype that cannot be copied
            return None

    def storage_bytes(self, tensor: Tensor) -> int:
        return tensor.untyped_storage().nbytes()

    def bytes_kept_by(self, tensor: Tensor) -> int:
        if type(_internals.base_of(tensor)) is torch.nn.Parameter:
            return 0
        return tensor.untyped_storage().nbytes()

    def copy_storage(self, tensor: Tensor) -> Callable[[Tensor], Tensor] | None:
        try:
            is_all = tensor.is_contiguous() and tensor.nbytes == self.storage_bytes(tensor)
            is_all = is_all and not (tensor.is_conj() or tensor.is_neg())
            copy = (tensor.detach() if is_all else _whole_storage(tensor)).clone()
        except torch.OutOfMemoryError:
            return None

        def view(original: Tensor) -> Tensor:
            layout = original.storage_offset(), original.shape, original.stride()
            same = original.new_empty(0).set_(copy.untyped_storage(), *layout)
            same = _internals.negated_lazily(same) if original.is_neg() else same
            return same.conj() if original.is_conj() else same

        return view

    def fingerprint(self, tensor: Tensor) -> Tensor:
        words = _whole_storage(tensor)
        return words.sum(dtype=words.dtype)  # a wider sum would copy them first

    def bad_along(self, tensor: Tensor, nan_only: bool, axes: Sequence[int]) -> Array:
        mask = _bad_elements(tensor, nan_only)
        for axis in axes:
            mask = mask.any(axis, keepdim=True)
        return values(mask)

    def has_masked_row(self, tensor: Tensor) -> Tensor | bool:
        is_plain = tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() > 0
        return is_plain and tensor.detach().amax(-1).amin() == -torch.inf

    def survey(
        self, tensor: Tensor, nan_only: bool, besides: Sequence[Tensor], height: int, width: int
    ) -> Survey:
        mask = _bad_elements(tensor, nan_only).contiguous()
        for other in besides:
            mask &= _bad_elements(other, nan_only=False).logical_not_().to(mask.device)
        runs = mask.view(-1).split(MAX_COPIED * 16)  # a count makes a copy in int64
        counts = torch.stack([run.sum() for run in runs]).tolist()
        run = next((n for n, count in enumerate(counts) if count), 0)
        first = run * len(runs[0]) + int(runs[run].view(torch.uint8).argmax())
        bands = torch.stack([band.any(0) for band in mask.view(-1, mask.shape[-1]).split(height)])
        cells = torch.stack([cell.any(1) for cell in bands.split(width, 1)], 1)
        samples = mask.view(len(mask), -1)[:MAX_COPIED].any(1)
        return Survey(sum(counts), first, values(samples), values(cells))

    def any_bad(self, tensors: Sequence[Tensor]) -> bool:
        plain = all(type(tensor) in PLAIN_TYPES for tensor in tensors)
        return scans.any_bad(tensors if plain else parts(tensors))

    def region(self, tensor: Tensor) -> Region:
        storage, size = tensor.untyped_storage(), tensor.itemsize
        capacity = storage.nbytes() // size
        shape, strides = tuple(tensor.shape), tensor.stride()
        whole = tensor.numel() >= capacity and (tensor.is_contiguous() or 0 not in strides)
        offset, is_flipped = int(tensor.storage_offset()), tensor.is_conj() or tensor.is_neg()
        key = self.key(tensor)
        return Region(storage, key, capacity, size, offset, shape, strides, whole, is_flipped)

    def gradient(self, parameter: Tensor) -> Tensor | None:
        return parameter.grad if parameter.is_leaf else None

    def is_trainable(self, parameter: Tensor) -> bool:
        return parameter.requires_grad

    def learning_rates(self, optimizer: torch.optim.Optimizer) -> list[float]:
        rates = (group.get("lr") for group in optimizer.param_groups)
        return [rate for rate in rates if isinstance(rate, int | float)]

    def module_state(self, module: torch.nn.Module) -> Iterator[tuple[str, bool, Tensor]]:
        members = walk(module, _internals.children_of)
        for is_parameter in (True, False):
            for path, member, _ in members:
                for name, tensor in _internals.own_tensors(member, is_parameter):
                    whole = f"{path}.{name}" if path else name
                    yield whole.replace("_orig_mod.", ""), is_parameter, tensor

    def peak(self, tensors: Sequence[Tensor]) -> float:
        floats = [part.detach() for part in parts(tensors) if part.is_floating_point()]
        ends: dict[torch.device, list[Tensor]] = {}
        for part in floats:
            if part.numel() and part.itemsize > 1:
                ends.setdefault(part.device, []).extend(part.aminmax())
        sizes = (abs(end) for some in ends.values() for end in torch.stack(some).tolist())
        return max(sizes, default=float("nan"))

    def rank(self) -> int:
        distributed = torch.distributed
        return (
            distributed.get_rank()
            if distributed.is_available() and distributed.is_initialized()
            else 0
        )
