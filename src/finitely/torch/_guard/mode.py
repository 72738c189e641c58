"""The dispatch mode. It sees every op, so a clean op must cost one scan and little else."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, strided

from finitely._guard.events import GuardedThread
from finitely._guard.provenance.writers import FOR_BATCHES
from finitely.torch import _internals
from finitely.torch._guard import (
    collectives,
    forwards,
    inner_ops,
    positions,
    reinterpreting,
    torchscript,
    writes,
)
from finitely.torch._guard.framework import PLAIN_TYPES, is_float, parts
from finitely.torch._guard.ops import Op, arrival, is_out_of_memory
from finitely.torch._guard.partial_writes import MIN_ELEMENTS, written_elements
from finitely.torch._guard.plans import PLANS, Kind, Plan, plan_for
from finitely.torch._guard.reinterpreting import viewed
from finitely.torch._guard.threads import OwnMode, thread_state, unobserved
from finitely.torch._internals import mode_count, next_sequence_number, storage_key
from finitely.torch._scans.host import any_bad, is_plainly_clean, kinds

PASS, FRESH, WRITES, READS = Kind.PASS, Kind.FRESH, Kind.WRITES, Kind.READS
# An op's own node, and those made since the last op: a custom Function's, a rebased view's.
_NODES_PER_OP = 4


class GuardMode(OwnMode):
    def __init__(self, thread: GuardedThread) -> None:
        super().__init__()
        self.guarded_thread = thread
        self._writes = thread.log.writers.table
        self.is_clean: Callable[[Tensor], bool] = is_plainly_clean

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        thread, forward, write = self.guarded_thread, None, None
        try:
            plan = PLANS.get(id(func)) or plan_for(func)
            kind, is_usual = plan.kind, thread.live
            if is_usual and (number := next_sequence_number()) != thread_state.sequence_number:
                nodes = _NODES_PER_OP + (plan.length(args) if plan.is_foreach else 0)
                caller = sys._getframe().f_back  # autograd's thread for a device has none
                if plan.name != "detach":  # a hook on saved tensors runs it before the node's op
                    forward = forwards.remember(thread, plan.name, number, nodes, caller)
            is_noted = is_usual and plan.makes_values and not thread.in_step
            if is_noted and thread.backward is None:
                try:
                    caller = sys._getframe(1)
                except ValueError:  # a thread of TorchScript's has none
                    caller = None
                scope = thread_state.scope
                linking = plan.linking
                if linking > FOR_BATCHES or (linking and scope is None and thread.log.has_batches):
                    write = writes.begin_linked(thread, plan, args, caller)
                else:
                    write = thread.log.op_begins(plan, caller, scope, None)
            if kind is WRITES:
                is_usual = is_usual and self._overwrites_clean(plan, args)
            elif kind is FRESH and plan.may_assert:
                is_usual = is_usual and getattr(args[0], "is_cpu", True)
            elif kind is not FRESH and kind is not READS:
                is_usual = False
        except Exception as error:
            thread.fault(error)
            return func(*args, **kwargs or {})
        if types and _is_for_a_subclass(kind, types):
            return NotImplemented  # the subclass runs, and its plain ops come back here
        if kind is not PASS and plan is thread.failing_plan:
            is_usual = False
        try:
            if is_usual or kind is PASS:
                result = plan.run(*args, **kwargs) if kwargs else plan.run(*args)
            else:
                result = self._run_unusual(plan, args, kwargs or {})
        except BaseException as error:
            if (again := self._failed(plan, args, kwargs or {}, error, is_usual)) is None:
                raise
            result, args = _AGAIN, again
        if result is _AGAIN:
            return GuardMode.__torch_dispatch__(self, func, types, args, kwargs)
        if forward is not None and kind is not PASS and not forward.is_in_main_thread:
            forwards.made(forward, args[0] if kind is WRITES else result)
        if is_noted:
            try:
                if type(result) is Tensor:
                    self._writes[storage_key(result)] = write
                else:
                    writes.end(thread, plan, args, result, write)
            except RuntimeError:  # it has no storage of its own
                pass
        if not is_usual:
            return result

        try:
            if plan.selects and type(result) is Tensor and not result.numel():
                thread.selected_nothing(plan.name, args)
            if thread.in_step and plan.stays_finite and not kwargs and plan.stays_finite(args):
                is_clean = True  # as its operand was
            elif type(result) is Tensor and plan.is_simple and not thread.defers_host:
                is_clean = self.is_clean(result) and not (
                    plan.passes_zeros and any(thread.tables) and self._may_pass_zeros(plan, args)
                )
            else:
                is_clean = self._needs_no_report(plan, args, result)
            if is_clean:
                thread.checked.ops += 1
            elif type(result) is bool and kind is not READS:  # as from torch.equal
                thread.tested(plan.name, args)
            elif kind is READS:
                thread.read(
                    args[0], "bool" if thread_state.testing or plan.name == "is_nonzero" else "item"
                )
            else:
                op = Op(plan, args, kwargs or {}, result)
                op.position = forward.position if forward else None
                if op.position is None and (thread.defers_host or not _is_on_host(result)):
                    op.position = positions.position_of(sys._getframe().f_back, thread)
                unobserved(thread.happened, op) if mode_count() else thread.happened(op)
        except BaseException as error:
            torchscript.op_raised(thread, error)
            if not isinstance(error, Exception):
                raise
            thread.fault(error)
        return result

    def _failed(
        self,
        plan: Plan,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        error: BaseException,
        is_usual: bool,
    ) -> tuple[Any, ...] | None:
        """Returns the arguments for another try, if the error may be the guard's doing."""
        thread = self.guarded_thread
        can_retry = plan.can_retry and isinstance(error, Exception) and is_out_of_memory(error)
        if can_retry and thread.release_memory():
            return args
        if not isinstance(error, torch.OutOfMemoryError):
            if isinstance(error, RuntimeError) and (mended := plan.with_tensors(args)):
                return mended
            if is_usual and isinstance(error, Exception):
                thread.op_raised(Op(plan, args, kwargs), error)
        torchscript.op_raised(thread, error)
        return None

    def _needs_no_report(self, plan: Plan, args: tuple[Any, ...], result: Any) -> bool:
        if type(result) is float:
            return result - result == 0
        if self.guarded_thread.defers_host or plan.is_nan_aware:
            return False
        if plan.passes_zeros and self._may_pass_zeros(plan, args):
            return False
        if type(result) in PLAIN_TYPES:
            if plan.gather and result.numel() > MIN_ELEMENTS and _writes_clean(plan, args):
                return True
            return not (plan.may_cross and _has_device_source(args)) and self.is_clean(result)
        return type(result) is tuple and all(map(self._is_clean_part, result))

    def _may_pass_zeros(self, plan: Plan, args: tuple[Any, ...]) -> bool:
        thread = self.guarded_thread
        return thread.may_pass_zeros(plan) and any(
            thread.tracks_storage(storage_key(part)) for part in unobserved(parts, args)
        )

    def _overwrites_clean(self, plan: Plan, args: tuple[Any, ...]) -> bool:
        """Whether the op writes just its first operand, and nothing of interest is lost there."""
        thread = self.guarded_thread
        if not (plan.writes_self_only and type(target := args[0]) in PLAIN_TYPES and target.is_cpu):
            return False
        if thread.defers_host or plan.destroys_operand:
            return False
        if viewed and target.layout == strided and storage_key(target) in viewed:
            return False
        if thread.tracks_any_storage() and (
            target.layout != strided or thread.tracks_storage(storage_key(target))
        ):
            return False
        if plan.overwrites_self:
            return not thread.has_bad_gradients()
        if thread.in_step:  # its tensors were scanned at their first use, and after each write
            return True
        if plan.gather and target.numel() > MIN_ELEMENTS and _writes_clean(plan, args):
            return not any_bad(unobserved(parts, args[1:]))
        return not kinds(target)

    def _run_unusual(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        thread, kind = self.guarded_thread, plan.kind
        result: Any
        if kind is Kind.EXCHANGES:
            return collectives.run_collective(thread, plan, args, kwargs)
        if kind is Kind.SCALER_UPDATE:
            thread.scaler_updated()
        if kind is Kind.SCALER_UPDATE or not thread.live:
            return plan.run(*args, **kwargs)
        if kind is not Kind.ARRIVES:
            notify = unobserved if mode_count() else operator.call
            result = thread.run_op(Op(plan, args, kwargs), notify)
            if plan.selects and type(result) is Tensor and not result.numel():
                thread.selected_nothing(plan.name, args)
            if viewed and plan.writes_self_only:
                self._arrived(reinterpreting.written, plan.name, args[0])
            return result
        result = plan.run(*args, **kwargs)
        if plan.family == "view":
            self._arrived(reinterpreting.view_made, args[0], result)
        elif type(result) in PLAIN_TYPES and (not is_float(result) or is_plainly_clean(result)):
            thread.checked.ops += 1
        else:
            self._arrived(lambda: (found := parts(result)) and arrival(plan, found))
        return result

    def _arrived(self, make_entry: Callable[..., Any], *arguments: Any) -> None:
        if entry := self.guarded_thread.run_hook(make_entry, *arguments):
            unobserved(self.guarded_thread.happened, entry)

    def _is_clean_part(self, output: object) -> bool:
        return self.is_clean(output) if type(output) is Tensor else output is None


_AGAIN = object()  # in place of a result: the op gets another try


def _is_for_a_subclass(kind: Kind, types: Any) -> bool:
    if not any(map(_internals.is_wrapper, types)):
        return False
    inner_ops.passing_to_a_subclass()
    return kind is not PASS and kind is not Kind.BRANCHES


def _writes_clean(plan: Plan, args: tuple[Any, ...]) -> bool:
    """Whether the op writes only a few elements, and those are finite now."""
    elements = plan.gather and written_elements(plan.gather, args)
    return elements is not None and not kinds(elements)


def _is_on_host(result: object) -> bool:
    return getattr(result, "is_cpu", True)


def _has_device_source(args: tuple[Any, ...]) -> bool:
    """Whether it copies from a device. Such a copy may not have finished."""
    return any(isinstance(value, Tensor) and not value.is_cpu for value in args[:2])
