"""The ranks that skip and replay together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import paddle
import paddle.distributed as dist
from paddle import Tensor

from finitely._core.formats import NON_FINITE
from finitely.paddle import _collectives as collectives
from finitely.paddle import _scans as scans
from finitely.paddle._watch import norms

Value = TypeVar("Value")


class Ranks:
    """Those of `group`, or else those that a `DataParallel` model is spread over."""

    def __init__(self, models: Sequence[paddle.nn.Layer], group: Any) -> None:
        if group is not None:
            collectives.check_group("watch", group)
        wrappers = (model for model in models if isinstance(model, paddle.DataParallel))
        groups = (wrapper.group for wrapper in wrappers if dist.get_world_size() > 1)
        self._group = next(groups, None) if group is None else group
        self.rank: int = dist.get_rank()
        self.size: int = 1 if self._group is None else self._group.nranks
        self.is_first: bool = self._group is None or self._group.rank == 0

    def any_bad(self, tensors: Sequence[Tensor], known: bool) -> bool:
        is_bad = known or scans.kinds_of_all(tensors, NON_FINITE) != 0
        return is_bad if self.size == 1 else collectives.on_any_rank(is_bad, self._group)

    def measure(
        self,
        gradients: Sequence[Tensor],
        scanned: Sequence[Tensor],
        known: bool,
        numbers: Sequence[Tensor | float],
    ) -> tuple[list[float], list[list[float]]]:
        squares, means = norms.squares_and_means(gradients, numbers)
        row = [float(known or scans.kinds_of_all(scanned, NON_FINITE) != 0), sum(squares), *means]
        if self.size == 1:
            return squares, [row]
        return squares, collectives.gather(paddle.to_tensor(row, "float64"), self._group).tolist()

    def gather(self, value: Value) -> list[Value]:
        if self.size == 1:
            return [value]
        values: list[Value] = []
        dist.all_gather_object(values, value, self._group)
        return values
