"""Gives each op to the shadows that it belongs to, and each event to the rules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch import Tensor

from finitely._guard.context import OpContext, Scope
from finitely._guard.events import GuardedThread
from finitely._guard.listeners import Listener
from finitely._guard.phases import Update
from finitely._precision.errors import Error
from finitely._precision.judge import Judge
from finitely.torch import _internals
from finitely.torch._guard.bound import Call, tensors_in
from finitely.torch._guard.framework import is_dense, parts
from finitely.torch._guard.ops import is_out_of_memory
from finitely.torch._guard.plans import Kind
from finitely.torch._guard.precision.ops import OpShadows
from finitely.torch._guard.precision.shadows import DTYPE_NAMES, SAMPLED, ByStorage, Shadows
from finitely.torch._guard.precision.updates import UpdateShadows

Method = TypeVar("Method", bound=Callable[..., Any])
Prepared = list[tuple[bool, Any]]  # for each item: whether it is an update, and its old values

_READ = 1 << 16  # elements of a result or a gradient that are compared
_MAX_RESULTS = 8  # of one call of a model
_SENT = "Errors were not followed from rank to rank."
_COMPILED = (
    "Code that was compiled, traced or replayed had no shadow. For torch.compile, set "
    "TORCH_COMPILE_DISABLE=1."
)
_NOT_CHOSEN = "No module matched --modules, so no op had a shadow."
_OUT_OF_MEMORY = (
    "The shadow ran out of memory, so precision was not checked from there on. Limit it with "
    "--steps or --modules, or use a smaller batch."
)


def _shadowing(method: Method) -> Method:
    """Shadows are made without autograd or autocast, and are given up if memory runs out."""

    @functools.wraps(method)
    def run(self: ShadowRun, *arguments: Any) -> Any:
        if self.has_given_up:
            return None
        try:
            with _internals.inference_mode(True), _internals.without_autocast():
                return method(self, *arguments)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.release_memory()
            return None

    return run  # type: ignore[return-value]


class ShadowRun(Listener):
    def __init__(self, session: Any, thread: GuardedThread) -> None:
        self._judge = judge = thread.listener(Judge)
        self._settings, self._checked = thread.settings, thread.checked
        self._shadows = Shadows()
        self._weights: ByStorage[bool] = ByStorage()
        self._ops = OpShadows(judge, self._shadows)
        self._updates = UpdateShadows(judge, self._weights.get)
        self.has_given_up = self._has_chosen = False

    @_shadowing
    def op_begins(self, call: Call, in_step: bool) -> Prepared:
        """For an op that writes in place, and for every op of an optimizer."""
        prepared: Prepared = []
        for item in call.items():
            if not _is_plain(item):
                prepared.append((False, {}))
            elif in_step or any(map(self._weights.get, item.targets())):
                prepared.append(
                    (True, self._updates.prepare(item) if self._is_chosen(item) else None)
                )
            else:
                prepared.append((False, self._ops.prepare(item) if self._is_chosen(item) else {}))
        return prepared

    @_shadowing
    def op_ran(self, call: Call, prepared: Prepared | None, in_step: bool, records: bool) -> None:
        """`records` says whether autograd does."""
        context = self._judge.context(call.plan.name)
        for position, item in enumerate(call.items()):
            is_update, old = prepared[position] if prepared else (False, {})
            if not _is_plain(item):
                self.kernel_ran(call.plan.name, (), item.outputs())
            elif is_update:
                self._updated(item, old, in_step, context)
            elif self._is_chosen(item):
                for operand in item.operands() if records else ():
                    if operand.requires_grad and _internals.base_of(operand).is_leaf:
                        self._weights.get(operand) or self._weights.set(operand, True)
                self._ops.ran(item, old, context)
                is_recorded = records and any(one.requires_grad for one in item.operands())
                if not is_recorded and self._updates.may_replace_a_weight(item):
                    self._updates.ran(item, self._updates.prepare(item), context)
                    self._weight_written(item.result, context)
            else:
                for target in item.targets():
                    self._shadows.cut(target)

    def _updated(
        self, call: Call, old: Any, in_step: bool, context: Callable[[], OpContext]
    ) -> None:
        self._updates.ran(call, old, context)
        for target in call.targets():
            self._shadows.leaving(target)
            self._shadows.entries.drop(target)
            if in_step or not self._weight_written(target, context):
                continue
            for operand in call.operands() if call.plan.family != "copy" else ():
                if operand.shape == target.shape and (error := self._error(operand, context)):
                    name = self._judge.name_of(target)
                    self._judge.results.gradient(error, context(), f"The update of {name}")

    def _weight_written(self, weight: Tensor, context: Callable[[], OpContext]) -> bool:
        """Outside an optimizer. Returns whether the write was followed."""
        if (history := self._updates.history(weight)) is not None:
            self._judge.written(history.drift, weight, context, is_weight=True)
        return history is not None

    @_shadowing
    def foreign_op_ran(self, call: Call, made: Collection[int]) -> None:
        if not _is_plain(call):
            self.kernel_ran(call.plan.name, (), call.outputs())
        elif self._is_chosen(call):
            self._ops.foreign_op_ran(call, made, self._judge.context(call.plan.name))

    def _is_chosen(self, call: Call) -> bool:
        if self._settings.modules is None:
            return True
        at = self._judge.context(call.plan.name)()
        if at.scope is None and at.phase != "forward":  # gradients are summed and applied there
            return at.phase == "optimizer" or any(map(self._shadows.view_exists, call.operands()))
        is_chosen = self._settings.chooses_module(at.scope)
        self._has_chosen |= is_chosen
        return is_chosen

    def _error(self, tensor: Tensor, context: Callable[[], OpContext]) -> Error | None:
        return self._ops.measured(tensor, context, _READ) if tensor.numel() else None

    @_shadowing
    def entered(self, tensor: Tensor, make_exact: Callable[[], Tensor]) -> None:
        context = self._judge.context("tensor")
        if is_dense(tensor) and self._settings.chooses_module(context().scope):
            self._ops.entered(tensor, make_exact(), context)

    @_shadowing
    def read(self, nest: object, way: str) -> None:
        context = self._judge.context(way)
        verb = {"print": "printed", "save": "saved"}.get(way, "read out")
        for position, tensor in enumerate(parts(nest)):
            if error := self._error(tensor, context):
                noun = "number" if tensor.numel() == 1 else "tensor"
                self._judge.results.result(error, context(), f"A {noun} that is {verb}", position)
            if tensor.numel() > 1:
                self._shadows.leaving(tensor)
            # The array may write to it, where no sample would show that.
            if (
                way == "numpy"
                and error
                and tensor.untyped_storage().nbytes() > SAMPLED * tensor.itemsize
            ):
                self._shadows.cut(tensor)

    @_shadowing
    def module_returned(self, scope: Scope, outputs: object) -> None:
        settings = self._settings
        floats = [one for one in parts(outputs) if one.dtype in DTYPE_NAMES]
        if not floats or not settings.chooses_module(scope):
            return
        shadow = self._shadows.find(floats[0])
        if shadow is None or shadow.values is not None:
            self._judge.returned(
                scope, DTYPE_NAMES[floats[0].dtype], shadow.error if shadow else None
            )
        # Outside the chosen modules nothing is followed, so what leaves them is their result.
        is_result = scope.outer is None or not settings.chooses_module(scope.outer)
        context = self._judge.context("return")
        for position, tensor in enumerate(floats[:_MAX_RESULTS] if is_result else ()):
            if error := self._error(tensor, context):
                self._judge.results.result(
                    error, context(), f"The output of {scope.name}", position
                )

    @_shadowing
    def sending(self, op: str, nest: object) -> None:
        context = self._judge.context(op)
        for position, tensor in enumerate(parts(nest)):
            if (error := self._error(tensor, context)) is None:
                continue
            self._checked.missed(_SENT)
            if context().phase == "backward":  # DDP and FSDP keep no other copy
                subject = f"A bucket of {tensor.numel():,} gradients"
                self._judge.results.gradient(error, context(), subject)
            else:
                self._judge.results.result(error, context(), f"What {op} sends", position)

    def received(self, op: str, nest: object) -> None:
        for tensor in parts(nest):
            self._shadows.cut(tensor)

    def kernel_ran(self, name: str, given: object, written: object) -> None:
        if floats := [one for one in parts(written) if one.dtype in DTYPE_NAMES]:
            self._judge.unshadowed(name)
            self.received(name, floats)

    def region_ran(self, given: object, written: object) -> None:
        self._checked.missed(_COMPILED, complete=False)
        self.paused() if written is None else self.received("", written)

    @_shadowing
    def update_begins(self, update: Update) -> None:
        context = self._judge.context(update.op)
        for parameter in self._judge.state_of(update.optimizer):
            for gradient in parts(parameter.tensor.grad) if parameter.is_weight else ():
                if error := self._error(gradient, context):
                    self._judge.applying(parameter, error, context())

    @_shadowing
    def update_ended(self, update: Update) -> None:
        histories = [
            (state, history)
            for state in self._judge.state_of(update.optimizer)
            for part in parts(state.tensor)
            if (history := self._updates.history(part))
        ]
        self._judge.stepped(update, histories)

    def finish(self, error: BaseException | None) -> None:
        if isinstance(error, Exception) and is_out_of_memory(error) and self._shadows.entries:
            self._checked.missed(_OUT_OF_MEMORY, complete=False)
        elif self._settings.modules is not None and not self._has_chosen and self._checked.ops:
            self._checked.missed(_NOT_CHOSEN, complete=False)

    def paused(self) -> None:
        self.abandon()

    def release_memory(self) -> bool:
        self.has_given_up = True
        self._checked.missed(_OUT_OF_MEMORY, complete=False)
        return bool(self.abandon())

    def abandon(self) -> object:
        self._updates.tracked.clear()
        return self._shadows.entries.clear()


def _is_plain(call: Call) -> bool:
    if call.plan.kind is Kind.BRANCHES:
        return False
    for tensor in tensors_in([*call.args, *call.kwargs.values(), call.result]):
        if not is_dense(tensor) and not _is_dense_subclass_or_empty(tensor):
            return False
    return True


def _is_dense_subclass_or_empty(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    return any(part is tensor for part in parts(tensor)) or not (tensor.numel() or tensor.is_meta)
