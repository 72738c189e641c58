"""Stands before an optimizer's `step`, to count the steps and to drop one."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from finitely.patching import Function
from finitely.tracing.sites import Site, site_of
from finitely.watching.adapter import Adapter

_STEP_INSIDE = (
    "watch: the watched function called optimizer.step(), which could be neither skipped nor "
    "replayed; call it after the function returns"
)


class _Dropped(BaseException):
    """Leaves a step whose closure has just met a bad batch."""


class Gate:
    """One for each optimizer, however many functions watch it."""

    def __init__(self, optimizer: Any, adapter: Adapter) -> None:
        self.op = f"{type(optimizer).__name__}.step"
        self.drops_next = False
        self.in_watched_call = False
        self.steps = 0  # dropped ones too
        self.site = Site()  # of the last step that was applied
        self.versions: dict[int, int] = {}  # of the parameters, as that step left them
        self._tensors = adapter.tensors
        self._parameters: list[weakref.ref[Any]] = []
        adapter.wrap_step(optimizer, lambda step: self._gated(step, adapter))

    def follow(self, parameters: list[Any]) -> None:
        self._parameters = list(map(weakref.ref, parameters))

    def _gated(self, step: Function, adapter: Adapter) -> Function:
        is_shut, ended = adapter.uncompiled(self._is_shut), adapter.uncompiled(self._ended)

        def gated_step(*args: Any, **kwargs: Any) -> Any:
            closure = kwargs.get("closure", args[0] if args else None)
            if callable(closure):
                return self._step_with(closure, step, args, kwargs)
            result = None if is_shut() else step(*args, **kwargs)
            ended()
            return result

        return gated_step

    def _step_with(
        self, closure: Function, step: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Whether the batch is bad is known only once the optimizer has called the closure."""

        def checked() -> Any:
            loss = closure()
            if self._is_shut():
                raise _Dropped(loss)
            return loss

        try:
            if "closure" in kwargs:
                result = step(*args, **{**kwargs, "closure": checked})
            else:
                result = step(checked, *args[1:], **kwargs)
        except _Dropped as dropped:
            result = dropped.args[0]
        self._ended()
        return result

    def _is_shut(self) -> bool:
        if self.in_watched_call:
            raise RuntimeError(_STEP_INSIDE)
        return self.drops_next

    def _ended(self) -> None:
        if not self.drops_next:
            self.site = site_of(sys._getframe(1))
            alive = (parameter() for parameter in self._parameters)
            self.versions = {id(p): self._tensors.version(p) for p in alive if p is not None}
        self.drops_next = False
        self.steps += 1


_gates: weakref.WeakKeyDictionary[Any, Gate] = weakref.WeakKeyDictionary()


def gate_of(optimizer: Any, adapter: Adapter) -> Gate:
    if optimizer not in _gates:
        _gates[optimizer] = Gate(optimizer, adapter)
    return _gates[optimizer]
