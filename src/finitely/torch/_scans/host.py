"""Scans of torch tensors. A dense CPU tensor is read in place, and no torch op is dispatched."""

import ctypes
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from finitely._core.formats import INF, NAN, NEG_INF, NON_FINITE, POS_INF, negated
from finitely._core.summary import Summary
from finitely._kernels.backends import cpu_kernels_chosen
from finitely._kernels.cpu.scan import (
    PATTERNS,
    Span,
    dense_span,
    scan_dense,
    scan_spans,
    strided_span,
)
from finitely._numpy import scans as numpy_scans
from finitely._numpy.views import dtype_named, view_of
from finitely.torch import _internals
from finitely.torch._scans import device as device_scans
from finitely.torch._scans.storage import data_address, is_freed
from finitely.torch._threads import share_threads

share_threads()

_PATTERNS = {getattr(torch, name): PATTERNS[name] for name in PATTERNS if hasattr(torch, name)}
PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter}
_SPARSE_LAYOUTS = {
    torch.sparse_coo,
    torch.sparse_csr,
    torch.sparse_csc,
    torch.sparse_bsr,
    torch.sparse_bsc,
}


def kinds(tensor: torch.Tensor, enough: int = 0) -> int:
    """A mask of the kinds of non-finite value in a tensor: `NAN`, `POS_INF` and `NEG_INF`.

    The scan may stop at the first kind in `enough`, and then the mask may lack others.
    """
    pattern = _PATTERNS.get(tensor.dtype)
    if pattern is None:
        return 0
    if address := dense_address(tensor):
        found = scan_dense(pattern, address, tensor.nbytes, enough)
        if not (found & INF and (tensor.is_neg() or tensor.is_conj())):
            return found
    return kinds_of_all([tensor], enough)


def is_plainly_clean(result: torch.Tensor) -> bool:
    """Whether a plain tensor that an op has just written is a float on the CPU, and finite.

    The guard asks after every op, so this leaves out the checks that such a tensor cannot fail.
    """
    pattern = _PATTERNS.get(result.dtype)
    if pattern is None or not result.is_cpu:
        return False
    try:
        is_dense = result.is_contiguous() or _is_permuted(result)
        if is_dense and (address := _internals.address(result)):
            return not scan_dense(pattern, address, result.nbytes, NON_FINITE)
    except RuntimeError:  # sparse and nested tensors lack one of these
        pass
    return not kinds_of_all([result], NON_FINITE)


def _is_permuted(tensor: torch.Tensor) -> bool:
    """Whether some order of its axes is contiguous."""
    run = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length != 1 and stride != run:
            return False
        run *= length
    return True


def kinds_of_all(tensors: Iterable[torch.Tensor], enough: int = 0) -> int:
    """The kinds in many tensors. Those in CPU memory are scanned in one launch."""
    found, spans, alive, elsewhere = 0, [], [], []
    for tensor in tensors:
        pattern = _PATTERNS.get(tensor.dtype)
        if pattern is None:
            continue
        if (address := dense_address(tensor)) and not (tensor.is_neg() or tensor.is_conj()):
            spans.append(dense_span(pattern, address, tensor.nbytes))
            alive.append(tensor)
            continue
        for part in _parts(tensor):
            if _internals.overrides_dispatch(type(part)):
                found |= _kinds_of_subclass(part)
            elif not part.is_cpu:
                elsewhere.append(part)
            elif part.is_neg() or part.is_conj():
                found |= _kinds_with_lazy_signs(part)
            else:
                spans.append(_span(part))
                alive.append(part)
    if elsewhere:
        found |= device_scans.kinds(elsewhere)
    return found | scan_spans(spans, enough)


def any_bad(tensors: Iterable[torch.Tensor]) -> bool:
    return kinds_of_all(tensors, NON_FINITE) != 0


def kinds_by_back_end(tensors: Iterable[torch.Tensor]) -> int:
    """With Triton or the portable back end, also for tensors in CPU memory."""
    floats = (tensor for tensor in tensors if tensor.dtype in _PATTERNS)
    found, plain = 0, []
    for part in (part for tensor in floats for part in _parts(tensor)):
        if _internals.overrides_dispatch(type(part)):
            found |= _kinds_of_subclass(part)
        else:
            plain.append(part)
    return found | device_scans.kinds(plain)


def kinds_of_each(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The kinds in each tensor. They are plain and strided, of any dtype, strides and device.

    Each device is read once, which waits for its current stream and for no other.
    """
    found = [0] * len(tensors)
    spans, on_host = [], []
    on_devices: dict[torch.device, dict[int, torch.Tensor]] = {}
    for slot, tensor in enumerate(tensors):
        pattern = _PATTERNS.get(tensor.dtype)
        if pattern is None:
            continue
        if not tensor.is_cpu:
            on_devices.setdefault(tensor.device, {})[slot] = tensor
        elif address := data_address(tensor):
            dense = tensor.is_contiguous()
            spans.append(dense_span(pattern, address, tensor.nbytes) if dense else _span(tensor))
            on_host.append(slot)
    if scan_spans(spans, NON_FINITE):
        for slot, span in zip(on_host, spans, strict=True):
            found[slot] = scan_spans([span], 0)
            if found[slot] & INF and (tensors[slot].is_neg() or tensors[slot].is_conj()):
                found[slot] = _kinds_with_lazy_signs(tensors[slot])
    for device, members in on_devices.items():
        if device.type != "meta":
            for slot, mask in device_scans.kinds_of_each(members, device).items():
                found[slot] = mask
    return found


def log_kinds(tensors: Sequence[torch.Tensor], log: torch.Tensor) -> None:
    """Write the kinds of `tensors[i]` to `log[i]`, and do not wait for the device.

    The tensors are plain and strided, of any dtype and strides. `log` is zeroed, on their device.
    """
    if log.dtype != torch.int32 or log.shape != (len(tensors),) or not log.is_contiguous():
        raise ValueError(
            f"log_kinds: log must be contiguous int32 of shape ({len(tensors)},), "
            f"got {log.dtype} of shape {tuple(log.shape)} with strides {log.stride()}"
        )
    device = log.device
    for tensor in tensors:
        if tensor.device != device:
            raise ValueError(f"log_kinds: tensors must be on {device}, got one on {tensor.device}")
    if log.is_cpu and cpu_kernels_chosen():
        entries = (ctypes.c_int32 * len(tensors)).from_address(log.data_ptr())
        entries[:] = [*kinds_of_each(tensors)]
    else:
        device_scans.log_kinds(tensors, log)


def summarize(tensor: torch.Tensor, cpu_kernel: bool = True) -> Summary:
    if tensor.is_nested:
        total = Summary()
        for row, component in enumerate(tensor.unbind()):
            part = summarize(component, cpu_kernel)
            index = None if part.first_bad is None else (row, *part.first_bad)
            total += dataclasses.replace(part, first_bad=index)
        return total
    if tensor.layout in _SPARSE_LAYOUTS and not tensor.is_meta:
        entries = tensor.detach().to_sparse_coo().coalesce()
        parts = 1 + tensor.is_complex()
        indices = entries.indices().unbind()
        of_values = summarize(entries.values(), cpu_kernel)
        return numpy_scans.of_sparse(of_values, indices, tensor.shape, parts)
    return sum((_summarize_part(part, cpu_kernel) for part in _parts(tensor)), Summary())


def _summarize_part(tensor: torch.Tensor, cpu_kernel: bool) -> Summary:
    # Integers go to the host: their extremes need float64, which a device may lack.
    needs_host = tensor.dtype not in _PATTERNS or _internals.overrides_dispatch(type(tensor))
    if needs_host or (tensor.is_cpu and cpu_kernel):
        return numpy_scans.summarize(as_array(tensor))
    return device_scans.summarize(tensor)


def dense_address(tensor: torch.Tensor) -> int:
    """The address of an ordinary contiguous CPU tensor, and 0 for any other."""
    try:
        if type(tensor) in PLAIN_TYPES and tensor.is_cpu and tensor.is_contiguous():
            return 0 if tensor.is_nested else data_address(tensor)
    except RuntimeError:  # sparse and functorch tensors have no memory of their own
        pass
    return 0


def _parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The strided tensors, none empty, that hold the values of `tensor`."""
    tensor = torch.func.debug_unwrap(tensor)
    if tensor.is_meta or _internals.is_fake(tensor) or torch.nn.parameter.is_lazy(tensor):
        return
    if tensor.is_nested:
        inner = list(tensor.detach().unbind())
    elif tensor.layout == torch.sparse_coo:
        inner = [_internals.sparse_coo_values(tensor)]
    elif tensor.layout in _SPARSE_LAYOUTS:
        inner = [tensor.detach().values()]
    elif tensor.is_mkldnn:
        inner = [tensor.detach().to_dense()]
    elif tensor.is_quantized:
        inner = [tensor.dequantize()]
    elif hasattr(tensor, "to_local"):  # a DTensor: this rank's shard, without communication
        inner = [tensor.detach().to_local()]  # type: ignore[attr-defined]
    else:
        has_memory = not _internals.overrides_dispatch(type(tensor))
        if tensor.numel() and not (has_memory and is_freed(tensor)):
            yield tensor
        return
    for component in inner:
        yield from _parts(component)


def _span(tensor: torch.Tensor) -> Span:
    size = tensor.itemsize
    strides = [stride * size for stride in tensor.stride()]
    address = _internals.address(tensor)
    return strided_span(_PATTERNS[tensor.dtype], address, size, tensor.shape, strides)


def _kinds_of_subclass(tensor: torch.Tensor) -> int:
    """Uses only a few common ops, because a subclass may lack others, even `tolist`."""
    values = tensor.detach()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if values.sum().isfinite().item():
        return 0
    masks = {NAN: values.isnan(), POS_INF: values.isposinf(), NEG_INF: values.isneginf()}
    return sum(kind for kind, mask in masks.items() if mask.any().item())


def _kinds_with_lazy_signs(tensor: torch.Tensor) -> int:
    """A lazy negation or conjugate changes signs only when it is read."""
    if tensor.is_conj():
        return kinds_of_all([tensor.real, tensor.imag])
    return negated(scan_spans([_span(tensor)], 0))


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """A strided tensor's values, without a copy if they are in CPU memory.

    `tensor.numpy()` would forbid any later resize of the storage.
    """
    if tensor.is_neg() or tensor.is_conj() or not tensor.is_cpu:
        tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    if _internals.overrides_dispatch(type(tensor)):
        plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        tensor = plain.copy_(tensor.detach())
    if tensor.dtype == torch.complex32:
        tensor = tensor.detach().to(torch.complex64)
    dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return view_of(_internals.address(tensor), tensor.shape, strides, dtype, owner=tensor)


# `torch.compile` must break its graph at a scan, and not trace into it.
for _entry in (kinds, kinds_of_all, kinds_of_each, summarize):
    _internals.hide_from_compiler(_entry)
