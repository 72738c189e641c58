"""Scans of torch tensors. A dense CPU tensor is read in place, and no torch op is dispatched."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray

from finitely.kernels.cpu.scan import (
    PATTERNS,
    Span,
    dense_span,
    scan_dense,
    scan_spans,
    strided_span,
)
from finitely.kernels.formats import INF, NAN, NEG_INF, NON_FINITE, POS_INF, negated
from finitely.numpy import scans as numpy_scans
from finitely.numpy.views import dtype_named, view_of
from finitely.summary import Summary
from finitely.torch import private
from finitely.torch.threads import share_threads

share_threads()

_PATTERNS = {getattr(torch, name): PATTERNS[name] for name in PATTERNS if hasattr(torch, name)}
_PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter}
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
    if address := _dense_address(tensor):
        found = scan_dense(pattern, address, tensor.nbytes, enough)
        if not (found & INF and (tensor.is_neg() or tensor.is_conj())):
            return found
    return kinds_of_all([tensor], enough)


def kinds_of_all(tensors: Iterable[torch.Tensor], enough: int = 0) -> int:
    """The kinds in many tensors. Those in CPU memory are scanned in one launch."""
    found, spans, alive = 0, [], []
    for tensor in tensors:
        pattern = _PATTERNS.get(tensor.dtype)
        if pattern is None:
            continue
        if (address := _dense_address(tensor)) and not (tensor.is_neg() or tensor.is_conj()):
            spans.append(dense_span(pattern, address, tensor.nbytes))
            alive.append(tensor)
            continue
        for part in _parts(tensor):
            if not _in_cpu_memory(part):
                found |= kinds_by_ops(part)
            elif part.is_neg() or part.is_conj():
                found |= _kinds_with_lazy_signs(part)
            else:
                spans.append(_span(part))
                alive.append(part)
    return found | scan_spans(spans, enough)


def any_bad(tensors: Iterable[torch.Tensor]) -> bool:
    return kinds_of_all(tensors, NON_FINITE) != 0


def kinds_by_ops(tensor: torch.Tensor) -> int:
    """For any device. One sum proves most tensors clean; if it is not finite, look exactly."""
    values = tensor.detach()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if values.element_size() == 1:  # float8 has casts, and little else
        values = values.bfloat16()
    if math.isfinite(values.sum(dtype=torch.promote_types(values.dtype, torch.float32)).item()):
        return 0
    present = torch.stack([values.isnan().any(), values.isposinf().any(), values.isneginf().any()])
    return sum(itertools.compress((NAN, POS_INF, NEG_INF), present.tolist()))


def summarize(tensor: torch.Tensor) -> Summary:
    if tensor.is_nested:
        total = Summary()
        for row, component in enumerate(tensor.unbind()):
            part = summarize(component)
            index = None if part.first_bad is None else (row, *part.first_bad)
            total += dataclasses.replace(part, first_bad=index)
        return total
    if tensor.layout in _SPARSE_LAYOUTS and not tensor.is_meta:
        entries = tensor.detach().to_sparse_coo().coalesce()
        parts = 1 + tensor.is_complex()
        indices = entries.indices().unbind()
        return numpy_scans.of_sparse(summarize(entries.values()), indices, tensor.shape, parts)
    return sum((numpy_scans.summarize(_as_array(part)) for part in _parts(tensor)), Summary())


def _dense_address(tensor: torch.Tensor) -> int:
    """The address of an ordinary contiguous CPU tensor, and 0 for any other."""
    try:
        if type(tensor) in _PLAIN_TYPES and tensor.is_cpu and tensor.is_contiguous():
            # A tensor whose storage was freed, as by FSDP, has its offset for an address.
            address, offset = tensor.data_ptr(), tensor.storage_offset()
            if not tensor.is_nested and (not offset or address != offset * tensor.itemsize):
                return address
    except RuntimeError:  # sparse and functorch tensors have no memory of their own
        pass
    return 0


def _parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The strided tensors, none empty, that hold the values of `tensor`."""
    tensor = torch.func.debug_unwrap(tensor)
    if tensor.is_meta or private.is_fake(tensor) or torch.nn.parameter.is_lazy(tensor):
        return
    if tensor.is_nested:
        inner = list(tensor.detach().unbind())
    elif tensor.layout == torch.sparse_coo:
        inner = [private.sparse_coo_values(tensor)]
    elif tensor.layout in _SPARSE_LAYOUTS:
        inner = [tensor.detach().values()]
    elif tensor.is_mkldnn:
        inner = [tensor.detach().to_dense()]
    elif tensor.is_quantized:
        inner = [tensor.dequantize()]
    elif hasattr(tensor, "to_local"):  # a DTensor: this rank's shard, without communication
        inner = [tensor.detach().to_local()]  # type: ignore[attr-defined]
    else:
        if tensor.numel() and not (_in_cpu_memory(tensor) and _is_unallocated(tensor)):
            yield tensor
        return
    for component in inner:
        yield from _parts(component)


def _in_cpu_memory(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not private.overrides_dispatch(type(tensor))


def _is_unallocated(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() in (0, tensor.storage_offset() * tensor.itemsize)


def _span(tensor: torch.Tensor) -> Span:
    size = tensor.itemsize
    strides = [stride * size for stride in tensor.stride()]
    return strided_span(_PATTERNS[tensor.dtype], tensor.data_ptr(), size, tensor.shape, strides)


def _kinds_with_lazy_signs(tensor: torch.Tensor) -> int:
    """A lazy negation or conjugate changes signs only when it is read."""
    if tensor.is_conj():
        return kinds_of_all([tensor.real, tensor.imag])
    return negated(scan_spans([_span(tensor)], 0))


def _as_array(tensor: torch.Tensor) -> NDArray[Any]:
    if tensor.is_neg() or tensor.is_conj() or not tensor.is_cpu:
        tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    if private.overrides_dispatch(type(tensor)):
        plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        tensor = plain.copy_(tensor.detach())
    if tensor.dtype == torch.complex32:
        tensor = tensor.detach().to(torch.complex64)
    dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return view_of(tensor.data_ptr(), tensor.shape, strides, dtype, owner=tensor)
