"""The sum of squares of each gradient: by the CPU kernel, or by Paddle's ops on a device."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from finitely._kernels.cpu.squares import STORAGES, sums_of_squares
from finitely.paddle import _buffers as buffers
from finitely.paddle import _internals
from finitely.paddle import _scans as scans


def squares_and_means(
    gradients: Sequence[Tensor], numbers: Sequence[Tensor | float]
) -> tuple[list[float], list[float]]:
    """Those on the device are read together."""
    found = [0.0] * (len(gradients) + len(numbers))
    on_host: dict[str, dict[int, Tensor]] = {}
    queued: dict[int, Tensor] = {}
    with _internals.without_auto_cast():
        for slot, value in enumerate((*gradients, *numbers)):
            if not isinstance(value, Tensor):
                found[slot] = value
                continue
            for part in map(_real, scans.dense_parts(value)):
                if slot >= len(gradients) and buffers.on_host(part):
                    found[slot] = float(buffers.as_array(part).astype("float64").mean())
                elif slot >= len(gradients):
                    queued[slot] = part.astype("float32").mean()
                elif buffers.on_host(part):
                    on_host.setdefault(buffers.dtype_name(part), {})[slot] = part
                else:
                    wide = part.astype(buffers.working_type(part))
                    queued[slot] = wide.square().sum().astype("float32")
        read = dict(
            zip(queued, paddle.stack([*queued.values()]).tolist() if queued else (), strict=True)
        )
    for storage, parts in on_host.items():
        runs = [(part.data_ptr(), buffers.size(part)) for part in parts.values()]
        read.update(zip(parts, sums_of_squares(storage, runs), strict=True))
    found = [read.get(slot, value) for slot, value in enumerate(found)]
    return found[: len(gradients)], found[len(gradients) :]


def _real(tensor: Tensor) -> Tensor:
    tensor = buffers.plain(tensor)
    tensor = paddle.as_real(tensor) if tensor.is_complex() else tensor
    return tensor if buffers.dtype_name(tensor) in STORAGES else tensor.astype("float32")
