"""Paddle's basic ops, as `_kernels.namespace.Namespace` lists them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle import Tensor

from finitely.paddle import _buffers as buffers

_BLOCK = 32

exp, log1p, tanh, isnan = paddle.exp, paddle.log1p, paddle.tanh, paddle.isnan
expm1, square, unsqueeze = paddle.expm1, paddle.square, paddle.unsqueeze
stack, concat = paddle.stack, paddle.concat
dtype_name, on_host, size = buffers.dtype_name, buffers.on_host, buffers.size


def where(condition: Tensor, x: Tensor | float, y: Tensor | float) -> Tensor:
    """Paddle would round a number to float32."""
    like = x if isinstance(x, Tensor) else y if isinstance(y, Tensor) else condition
    dtype = "int64" if like is condition else dtype_name(like)
    x, y = (v if isinstance(v, Tensor) else full([], v, dtype, like) for v in (x, y))
    return paddle.where(condition, x, y)


def sum(x: Tensor, axis: int) -> Tensor:
    """In blocks: Paddle's CPU kernel adds one by one, and loses three digits in a long row."""
    blocks, rest = divmod(x.shape[axis], _BLOCK) if x.ndim else (0, 0)
    if blocks < 2:
        return x.sum(axis, keepdim=True)
    whole = x.slice([axis], [0], [blocks * _BLOCK]) if rest else x
    shape = [*x.shape[:axis], _BLOCK, blocks, *x.shape[axis + 1 :]]
    total = sum(whole.reshape(shape).sum(axis), axis)
    if rest:
        return total + x.slice([axis], [-rest], [x.shape[axis]]).sum(axis, keepdim=True)
    return total


def max(x: Tensor, axis: int) -> Tensor:
    return x.max(axis, keepdim=True)


def min(x: Tensor, axis: int) -> Tensor:
    return x.min(axis, keepdim=True)


def any(x: Tensor, axis: int) -> Tensor:
    return x.any(axis, keepdim=True)


def at_least(x: Tensor, low: int) -> Tensor:
    return x.clip(min=low)


def count(mask: Tensor, like: Tensor) -> Tensor:
    return mask.sum().astype(like.dtype)


def masked_sum(x: Tensor, mask: Tensor) -> Tensor:
    return where(mask, x, 0.0).sum()


def scale(x: Tensor, factor: float, divisor: Tensor | int) -> Tensor:
    return x * factor / divisor


def take(x: Tensor, indices: Tensor) -> Tensor:
    return x.index_select(indices.reshape([-1]).clip(0, len(x) - 1)).reshape(indices.shape)


def arange(start: int, stop: int, like: Tensor) -> Tensor:
    return paddle.arange(start, stop, dtype="int64", device=like.place)


def full(shape: Sequence[int], value: float, dtype: str, like: Tensor) -> Tensor:
    return paddle.full(list(shape), value, dtype, device=like.place)


def cast(x: Tensor, dtype: str) -> Tensor:
    if dtype == "float16" and x.dtype in (paddle.float32, paddle.float64):
        # On the CPU, Paddle 3.3.1 turns values near 1e-25 into wrong ones as large as 1e-4.
        x = x - where(x.abs() < 2.0**-26, x.detach(), 0.0)
    return x.astype(dtype)


def as_int32(x: Tensor) -> Tensor:
    """Paddle gets the offset of a slice wrong in a view of another width."""
    return x.clone().view("int32")


def write(out: Tensor, values: Tensor | float) -> None:
    if isinstance(values, Tensor):
        values = cast(values.detach().expand(out.shape), dtype_name(out))
    out[...] = values


def device_of(x: Tensor) -> AbstractContextManager[Any]:
    return paddle.device.device_guard(x.place)  # type: ignore[no-any-return]
