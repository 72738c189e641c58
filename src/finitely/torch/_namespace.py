"""torch's basic ops, as `_kernels.namespace.Namespace` lists them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

exp, log1p, tanh, isnan = torch.exp, torch.log1p, torch.tanh, torch.isnan
expm1, square, unsqueeze = torch.expm1, torch.square, torch.unsqueeze
where, stack, concat = torch.where, torch.stack, torch.cat


def sum(x: Tensor, axis: int) -> Tensor:
    return x.sum(axis, keepdim=True)


def max(x: Tensor, axis: int) -> Tensor:
    return x.amax(axis, keepdim=True)


def min(x: Tensor, axis: int) -> Tensor:
    return x.amin(axis, keepdim=True)


def any(x: Tensor, axis: int) -> Tensor:
    return x.any(axis, keepdim=True)


def at_least(x: Tensor, low: int) -> Tensor:
    return x.clamp(min=low)


def size(x: Tensor) -> int:
    return x.numel()


def count(mask: Tensor, like: Tensor) -> Tensor:
    return mask.sum()


def masked_sum(x: Tensor, mask: Tensor) -> Tensor:
    return x.where(mask, 0.0).sum()


def scale(x: Tensor, factor: float, divisor: Tensor | int) -> Tensor:
    return x * factor / divisor


def take(x: Tensor, indices: Tensor) -> Tensor:
    return x[indices.flatten().clamp(0, len(x) - 1)].view(indices.shape)


def arange(start: int, stop: int, like: Tensor) -> Tensor:
    return torch.arange(start, stop, device=like.device)


def full(shape: Sequence[int], value: float, dtype: str, like: Tensor) -> Tensor:
    return torch.full(shape, value, dtype=getattr(torch, dtype), device=like.device)


def cast(x: Tensor, dtype: str) -> Tensor:
    return x.to(dtype=getattr(torch, dtype))


def as_int32(x: Tensor) -> Tensor:
    return x.view(torch.int32)


def write(out: Tensor, values: Tensor | float) -> None:
    if isinstance(values, Tensor):
        out.copy_(values.detach())
    else:
        out.fill_(values)


def dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def on_host(x: Tensor) -> bool:
    return x.is_cpu


def device_of(x: Tensor) -> AbstractContextManager[Any]:
    return nullcontext() if x.is_cpu else torch.accelerator.device_index(x.get_device())
