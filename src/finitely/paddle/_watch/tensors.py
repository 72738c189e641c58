"""Paddle's `finitely._watch.adapter.Tensors`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from finitely._guard.framework import Array
from finitely._watch.movement import stride_for
from finitely.paddle import _buffers as buffers
from finitely.paddle import _internals
from finitely.paddle import _scans as scans

_NOT_DATA = (
    _internals.Parameter,
    paddle.nn.Layer,
    paddle.optimizer.Optimizer,
    paddle.amp.AmpScaler,
)


def overwrite(tensor: Tensor, source: Tensor) -> None:
    """The tensor stays the same object, so that its layer and the optimizer still know it."""
    if tensor.shape == source.shape:
        paddle.assign(source.detach(), tensor.detach())
    else:
        tensor.data = source.detach().clone()


class Tensors:
    kinds = staticmethod(scans.kinds_of_all)
    to_numpy = staticmethod(buffers.as_array)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def is_data(self, value: object) -> bool:
        return not isinstance(value, _NOT_DATA)

    def is_generator(self, value: object) -> bool:
        return False  # Paddle's ops take no generator

    def copy(self, tensor: Tensor) -> Tensor:
        leaf = tensor.detach().clone()
        leaf.stop_gradient = tensor.stop_gradient
        # A leaf could not be changed in place.
        return leaf if tensor.stop_gradient or tensor.is_leaf else leaf.clone()

    def zero(self, tensor: Tensor) -> None:
        for part in scans.dense_parts(tensor):
            overwrite(part, paddle.zeros_like(part))

    def element(self, tensor: Tensor, end: int) -> float | None:
        if not (tensor.is_dense() and scans.dense_parts(tensor)):
            return None
        return float(tensor.item(end % buffers.size(tensor)).real)

    def set_element(self, tensor: Tensor, end: int, value: float) -> None:
        number = paddle.full([], value, tensor.dtype)
        if tensor.ndim:
            tensor.detach()[(end,) * tensor.ndim] = number
        else:  # Paddle cannot assign to an index of it
            overwrite(tensor, number)

    def version(self, tensor: Tensor) -> int:
        return int(tensor.inplace_version)

    def samples(self, tensors: Sequence[Tensor]) -> list[Array]:
        flat = (buffers.plain(tensor).reshape([-1]) for tensor in tensors)
        picked = [buffers.plain(row[:: stride_for(len(row))]).astype("float32") for row in flat]
        ends = np.cumsum([len(sample) for sample in picked])
        return np.split(paddle.concat(picked).numpy(), ends[:-1])

    def is_dense_float(self, value: object) -> bool:
        if not (isinstance(value, Tensor) and value.is_dense() and not value.is_dist()):
            return False
        return bool(paddle.is_floating_point(value)) and buffers.size(value) > 0

    def dots(self, a: Tensor, b: Tensor) -> Array:
        with _internals.without_auto_cast():
            products = buffers.plain(a).astype("float32") * buffers.plain(b).astype("float32")
            rows = products.sum(-1) if products.ndim > 1 else products
            return np.asarray(rows.abs().reshape([len(rows), -1]).sum(1).numpy(), np.float64)

    def on_gradient(self, tensor: Tensor, hook: Callable[[Tensor], None]) -> bool:
        if tensor.stop_gradient or tensor.is_leaf:  # a hook on a leaf would outlive the replay
            return False
        tensor.register_hook(lambda g: hook(g) if self.is_dense_float(g) else None)
        return True

    def metadata(self, tensor: Tensor) -> dict[str, Any]:
        return {"on_host": buffers.on_host(tensor), "stop_gradient": tensor.stop_gradient}

    def from_numpy(self, array: Array, metadata: Mapping[str, Any]) -> Tensor:
        tensor = buffers.from_array(array, paddle.CPUPlace() if metadata["on_host"] else None)
        tensor.stop_gradient = metadata["stop_gradient"]
        return tensor

    def assign(self, tensor: Tensor, array: Array) -> None:
        overwrite(tensor, buffers.from_array(array, tensor.place))
