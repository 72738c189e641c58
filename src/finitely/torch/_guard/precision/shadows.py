"""The shadow of each storage: the values that it would hold in a wider type."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor

from finitely._core import limits
from finitely._kernels.strides import sample_stride
from finitely._precision.differences import Sample, compare
from finitely._precision.drifts import Drift
from finitely._precision.errors import Error
from finitely.torch import _internals
from finitely.torch._internals import storage_key

Value = TypeVar("Value")

SAMPLED = 1 << 13  # elements of each result
_LARGE, _MAX_SIZES = 1 << 24, 1 << 12
_REAL = {getattr(torch, name): name for name in limits.LIMITS}
# A complex number counts as two of its parts.
DTYPE_NAMES = _REAL | {torch.complex64: "float32", torch.complex128: "float64"}
WIDER = {dtype: getattr(torch, limits.wider(name)) for dtype, name in DTYPE_NAMES.items()}


class ByStorage(Generic[Value]):
    """A value for each storage, which is dropped when the storage is."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Value, object]] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def get(self, tensor: Tensor) -> Value | None:
        entry = self._entries.get(storage_key(tensor))
        return entry and entry[0]

    def set(self, tensor: Tensor, value: Value) -> Value:
        entries, key = self._entries, storage_key(tensor)
        entries[key] = value, weakref.ref(tensor.untyped_storage(), lambda _: entries.pop(key, 0))
        return value

    def drop(self, tensor: Tensor) -> None:
        self._entries.pop(storage_key(tensor), None)

    def clear(self) -> list[Value]:
        entries = list(self._entries.values())
        self._entries.clear()
        return [value for value, _ in entries]


@dataclass(eq=False, slots=True)
class Shadow:
    """`values` is None if they could not be computed, and so the real values stand in."""

    values: Tensor | None  # flat, in the order of the storage
    dtype: str  # of the real values
    error: Error
    signature: float = 0.0  # the error of a sample, which a write that was not seen would change
    # By view. None until its second write.
    drifts: dict[object, Drift | None] = field(default_factory=dict)


class Shadows:
    """A storage that has no entry is exact."""

    def __init__(self) -> None:
        self.entries: ByStorage[Shadow] = ByStorage()
        self._cuts = itertools.count(1)
        self._sizes_that_left: set[int] = set()

    def find(self, tensor: Tensor) -> Shadow | None:
        shadow = self.entries.get(tensor)
        if shadow is None or shadow.values is None:
            return shadow
        if DTYPE_NAMES.get(tensor.dtype) != shadow.dtype:  # its bits are read as another type
            return None
        return shadow if len(shadow.values) == _capacity(tensor) else self.cut(tensor)

    def view_exists(self, tensor: Tensor) -> bool:
        shadow = self.find(tensor)
        return shadow is not None and shadow.values is not None

    def view(self, tensor: Tensor) -> Tensor | None:
        shadow = self.find(tensor)
        return None if shadow is None or shadow.values is None else _like(tensor, shadow.values)

    def view_or_real(self, tensor: Tensor) -> Tensor:
        return tensor if (view := self.view(tensor)) is None else view

    def make(self, tensor: Tensor) -> Shadow:
        """Its shadow, or a new one with the real values."""
        shadow = self.find(tensor)
        if shadow is not None and shadow.values is not None:
            return shadow
        values = _whole(tensor).to(WIDER[tensor.dtype], copy=True)
        error = shadow.error if shadow else Error()
        return self.entries.set(tensor, Shadow(values, DTYPE_NAMES[tensor.dtype], error))

    def put(self, tensor: Tensor, wide: Tensor, may_keep: bool) -> Shadow:
        """`wide` becomes the shadow of `tensor`. With `may_keep`, its memory may be used."""
        old, dtype = self.find(tensor), WIDER[tensor.dtype]
        if old is None and may_keep and wide.dtype == dtype and _is_laid_out_like(wide, tensor):
            return self.entries.set(
                tensor, Shadow(_whole(wide), DTYPE_NAMES[tensor.dtype], Error())
            )
        if old is None and fills_storage(tensor):
            values = torch.empty(_capacity(tensor), dtype=dtype, device=tensor.device)
            shadow = self.entries.set(tensor, Shadow(values, DTYPE_NAMES[tensor.dtype], Error()))
        else:
            shadow = self.make(tensor)
        assert shadow.values is not None
        if storage_key(wide) != storage_key(shadow.values):
            _like(tensor, shadow.values).copy_(wide)
        return shadow

    def take_real(self, tensor: Tensor, cut: int = 0) -> None:
        """The real values of `tensor` count as the true ones. `cut` is that of its operands."""
        is_part = not fills_storage(tensor)
        if is_part and not overlaps(tensor) and (view := self.view(tensor)) is not None:
            view.copy_(tensor)
            self.sign(tensor)
        elif is_part and self.entries.get(tensor):
            self.cut(tensor)
        elif cut:
            self.entries.set(tensor, Shadow(None, "", Error(cut=cut)))
        else:
            self.entries.drop(tensor)

    def cut(self, tensor: Tensor) -> Shadow:
        return self.entries.set(tensor, Shadow(None, "", Error(cut=next(self._cuts))))

    def leaving(self, tensor: Tensor) -> None:
        """Its real values go on without their shadow, and may come back as if they were exact."""
        if self.view_exists(tensor) and len(self._sizes_that_left) < _MAX_SIZES:
            self._sizes_that_left.add(tensor.numel())

    def error_of(self, tensor: Tensor, may_be_a_copy: bool) -> Error | None:
        """None if it is exact. With `may_be_a_copy`, one like a tensor that left counts as cut."""
        if (shadow := self.find(tensor)) is not None:
            return shadow.error
        is_copy = may_be_a_copy and tensor.numel() in self._sizes_that_left
        return Error(cut=next(self._cuts)) if is_copy and tensor.dtype in DTYPE_NAMES else None

    def is_too_small_a_part(self, tensor: Tensor) -> bool:
        """One row of a replay buffer is not worth a shadow of all the others."""
        capacity = _capacity(tensor)
        return capacity > _LARGE and capacity > 64 * tensor.numel() and not self.view_exists(tensor)

    def samples(self, tensor: Tensor, most: int = SAMPLED) -> tuple[Sample, Sample]:
        """The same elements of a tensor and of its shadow, which it must have."""
        shadow = self.entries.get(tensor)
        assert shadow is not None and shadow.values is not None
        if fills_storage(tensor):
            return sample(_whole(tensor), most), sample(shadow.values, most)
        return sample(tensor, most), sample(_like(tensor, shadow.values), most)

    def sign(self, tensor: Tensor) -> None:
        if (shadow := self.find(tensor)) and shadow.values is not None:
            shadow.signature = compare(*self.samples(_whole(tensor))).error

    def cut_stale(self, tensors: Iterable[Tensor]) -> bool:
        """NumPy, a kernel or another thread may have written to them. Returns whether so."""
        stale = [
            tensor
            for tensor in tensors
            if (shadow := self.find(tensor)) and shadow.values is not None
            if compare(*self.samples(_whole(tensor))).error != shadow.signature
        ]
        for tensor in stale:
            self.cut(tensor)
        return bool(stale)


def fills_storage(tensor: Tensor) -> bool:
    is_as_large = tensor.nbytes == tensor.untyped_storage().nbytes()
    return is_as_large and (tensor.is_contiguous() or 0 not in tensor.stride())


def overlaps(tensor: Tensor) -> bool:
    return any(step == 0 and n > 1 for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def view_key(tensor: Tensor) -> object:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def spaced(tensor: Tensor, most: int) -> Tensor:
    return tensor.reshape(-1)[:: sample_stride(tensor.numel(), most)]


def sample(tensor: Tensor, most: int = SAMPLED) -> Sample:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return _internals.as_numpy(spaced(tensor, most).cpu().to(torch.float64, copy=True))


def _capacity(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize * (1 + tensor.is_complex())


def _whole(tensor: Tensor) -> Tensor:
    """Its storage, as real numbers."""
    tensor = _signed_like(tensor, tensor)
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.as_strided((_capacity(tensor),), (1,), 0)


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    values = torch.view_as_complex(values.view(-1, 2)) if tensor.is_complex() else values
    view = values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return _signed_like(view, tensor)


def _signed_like(view: Tensor, tensor: Tensor) -> Tensor:
    view = view.conj() if tensor.is_conj() else view
    return _internals.negated_lazily(view) if tensor.is_neg() else view


def _is_laid_out_like(wide: Tensor, tensor: Tensor) -> bool:
    same = wide.stride() == tensor.stride() and wide.device == tensor.device
    return same and fills_storage(wide) and fills_storage(tensor) and not wide.is_neg()
