"""One call of a Paddle op, as the guard asks about it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from finitely._core import nests
from finitely._core.patching import Function
from finitely._guard.entries import ops
from finitely._guard.entries.base import Keep
from finitely._guard.provenance.bad_elements import BadElements
from finitely.paddle import _buffers as buffers
from finitely.paddle._guard import nodes
from finitely.paddle._guard.calls import describe, mapped
from finitely.paddle._guard.framework import is_float, key, parts
from finitely.paddle._guard.plans import Plan


class Op(ops.Op):
    plan: Plan
    result: Any = None
    node: nodes.Node | None = None  # that it has made
    _targets: list[Tensor] | None = None

    def __init__(
        self, plan: Plan, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.plan, self.function, self.args, self.kwargs = plan, function, args, kwargs
        self.always = plan.is_nan_aware

    def run(self) -> object:
        result = self.function(*self.args, **self.kwargs)
        written = self.args[0] if result is None and self.plan.writes else result
        self.returned(result, nodes.remember(self.plan, self.args, written))
        return result

    def returned(self, result: Any, node: nodes.Node | None) -> None:
        is_several = isinstance(result, tuple | list)
        self.result, self.node = result[: self.plan.results] if is_several else result, node

    def hold(self, keep: Keep) -> bool:
        """NumPy may change an array at any time, and `old_values` is keyed by a target's id."""
        if self.old_values or any(isinstance(value, np.ndarray) for value in self.args):
            return False
        leaves = nests.leaves([self.args, self.result], nests.children_of_builtin)
        if not all(t.is_dense() and not t.is_dist() for t in leaves if isinstance(t, Tensor)):
            return False
        self.is_differentiable = self._needs_gradient()
        self.args, self.kwargs, self.result = mapped((self.args, self.kwargs, self.result), keep)
        self._targets = None
        self.inputs, self.results = self.operands(), self.outputs()
        return True

    def operands(self) -> list[Tensor]:
        return parts([self.args, self.kwargs])

    def targets(self) -> list[Tensor]:
        if self._targets is None:
            self._targets = parts(self.plan.written(self.args, self.kwargs))
        return self._targets

    def targets_read(self) -> list[Tensor]:
        read = set(map(id, parts(self.args[self.plan.overwrites_self :])))
        return [target for target in self.targets() if id(target) in read]

    def outputs(self) -> list[Tensor]:
        """A view of an operand is not one."""
        if self.targets():
            return parts(self.result) or self.targets()
        shared = set(map(key, self.operands()))
        return [tensor for tensor in parts(self.result) if key(tensor) not in shared]

    def items(self) -> Iterator[ops.Item]:
        if outputs := self.outputs():
            is_differentiable = self.is_differentiable
            if is_differentiable is None:
                is_differentiable = self._needs_gradient()
            arguments = self.plan, self.function, self.args, self.kwargs, is_differentiable
            yield ops.Item(self.operands(), outputs, functools.partial(describe, *arguments))

    def asserts_on(self) -> list[Tensor]:
        operands = self.operands() if self.plan.may_assert else []
        return [tensor for tensor in operands if is_float(tensor) == self.plan.checks_values]

    def fails_on_good_values(
        self, error: Exception, look: Callable[[Tensor], BadElements | None]
    ) -> bool:
        state = paddle.get_rng_state()
        args, kwargs = mapped(
            (self.args, self.kwargs), functools.partial(_with_finite_values, look)
        )
        try:
            self.function(*args, **kwargs)
        except Exception as again:
            return str(again) == str(error)
        finally:
            paddle.set_rng_state(state)
        return False

    def traced(self, has_origin: Callable[[Tensor, bool], bool]) -> None:
        if self.node is not None:
            floats = filter(is_float, self.outputs())
            nodes.keep_bad_values(self.node, [*self.operands(), *floats], has_origin)

    def _needs_gradient(self) -> bool:
        return any(not part.stop_gradient for part in self.operands())


def _with_finite_values(look: Callable[[Tensor], BadElements | None], tensor: Tensor) -> Tensor:
    if not tensor.is_dense():
        return tensor
    if (bad := look(tensor)) is None:
        return tensor.detach().clone()
    if bad.is_unlabelled:
        return tensor.detach().nan_to_num(0.5, 0.5, 0.5)
    values = np.where(bad.mask, 0.5 if bad.kinds else 0, buffers.as_array(tensor))
    return paddle.to_tensor(values, place=tensor.place).astype(tensor.dtype)
