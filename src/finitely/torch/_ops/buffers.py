"""The memory that kernels use: allocates their outputs, and checks their inputs."""

from collections.abc import Sequence
from typing import Any

import torch

from finitely._kernels import pages
from finitely._ops.arguments import freed_error
from finitely.torch import _internals

_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter


def empty(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An ordinary contiguous tensor on the device of `like`."""
    return _in_huge_pages(like.new_empty(shape, dtype=dtype))


def empty_like(x: torch.Tensor) -> torch.Tensor:
    """`empty` of the shape and type of `x`, which torch makes sooner this way."""
    return _in_huge_pages(torch.empty_like(x, memory_format=torch.contiguous_format))


def _in_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.nbytes >= pages.LARGE and tensor.is_cpu:
        pages.ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def check_memory(op: str, name: str, tensor: Any) -> None:
    """A storage can be resized, as FSDP does to free it, while its tensor keeps its shape."""
    if type(tensor) not in _PLAIN_TYPES or (size := _internals.storage_bytes(tensor)) is None:
        return
    if not (span := tensor.numel()):
        return
    if not tensor.is_contiguous():
        span = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    if (tensor.storage_offset() + span) * tensor.itemsize > size:
        raise freed_error(op, name, tensor.shape)


def working_type(tensor: torch.Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32
