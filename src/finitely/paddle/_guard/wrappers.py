"""Wraps every way into Paddle's ops. A clean op must cost one scan and little else."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from finitely._core.formats import NON_FINITE
from finitely._core.patching import Function, patched
from finitely._guard.entries.arrivals import Arrival
from finitely._guard.events import GuardedThread
from finitely._guard.sites import FRAMEWORK, roles
from finitely._ops.row_ops import ROW_OPS
from finitely._ops.scans import all_finite
from finitely.paddle import _buffers as buffers
from finitely.paddle import _internals
from finitely.paddle._guard import nodes
from finitely.paddle._guard import writes as writes_of
from finitely.paddle._guard.framework import is_float, key, parts
from finitely.paddle._guard.ops import Op
from finitely.paddle._guard.plans import Plan
from finitely.paddle._guard.threads import report, thread_state
from finitely.paddle._ops import api as own_ops
from finitely.paddle._ops import derivatives, sharded
from finitely.paddle._scans import kinds_in_place as kinds

_OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "matmul": "matmul",
}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_METHODS = {
    _internals.GET_ITEM: Plan("getitem", ["x", "index"]),
    _internals.SET_ITEM: Plan("setitem", ["x", "index", "value"], writes=True),
    _internals.COPY_TO: Plan("copy_to", ["x"]),
    "clone": Plan("clone", ["x"]),
    "contiguous": Plan("contiguous", ["x"], writes=True),  # it gives a view new memory, in place
    "copy_": Plan("copy_", ["x", "value"]),
    "set_value": Plan("set_value", ["x", "value"], writes=True),
}
# A scaler divides the gradients in place. Each keeps its kind, and so its origin.
_UNSEEN = ("get_core_ops", "check_finite_and_unscale")


def observed(plan: Plan, function: Function) -> Function:
    """`function` as one op. Whatever it calls is not observed."""
    may_view, writes = plan.may_view, plan.writes
    is_plain = not (plan.is_nan_aware or plan.overwrites_self)

    def run(*args: Any, **kwargs: Any) -> Any:
        thread = thread_state.thread
        if thread is None or not thread.live or not paddle.in_dynamic_mode():
            return function(*args, **kwargs)
        recorder = thread_state.recorder
        if recorder is not None and recorder.is_on and not thread_state.is_recording:
            return recorder.run(thread, plan, run, args, kwargs)
        thread_state.thread = None
        try:
            path, write = _USUAL, writes_of.begin(thread, plan, args, kwargs)
            if writes or plan.may_assert or "out" in kwargs or plan is thread.failing_plan:
                path = _path(thread, Op(plan, function, args, kwargs))
            if path is _PREPARED:
                result = thread.run_op(Op(plan, function, args, kwargs), report)
                writes_of.end(thread, plan, args, result, write)
                return result
            try:
                result = function(*args, **kwargs)
            except Exception as error:
                report(thread.op_raised, Op(plan, function, args, kwargs), error)
                raise
            try:
                outputs = args[0] if result is None and writes else result
                node = nodes.remember(plan, args, outputs)
                if may_view and type(result) is Tensor and args and key(result) == key(args[0]):
                    return result
                writes_of.end(thread, plan, args, result, write)
                if plan.results and type(outputs) is tuple:
                    outputs = outputs[: plan.results]
                is_clean = is_plain and _needs_no_report(thread, outputs)
                if is_clean and plan.passes_zeros and thread.may_pass_zeros(plan):
                    is_clean = not any(thread.tracks_storage(key(part)) for part in parts(args))
                if path is _HARMLESS or is_clean:
                    thread.checked.ops += 1
                    return result
                op = Op(plan, function, args, kwargs)
                op.returned(result, node)
                fresh = plan.is_uninitialised and Arrival(
                    parts(result), plan.name, "uninitialised", ""
                )
            except Exception as error:
                thread.fault(error)
                return result
            report(thread.happened, fresh or op)
            return result
        finally:
            if thread_state.graph is None or not thread_state.graph.interruption:
                thread_state.thread = thread

    return run


# An op may need the guard to look before it runs, or be unable to make anything bad.
_USUAL, _PREPARED, _HARMLESS = object(), object(), object()


def _path(thread: GuardedThread, op: Op) -> object:
    plan = op.plan
    try:
        if plan.base == "contiguous" and op.args[0].is_contiguous():
            return _HARMLESS
        first = op.args[0] if op.args else None
        if plan is thread.failing_plan or thread.defers_host:
            return _PREPARED
        if isinstance(first, Tensor) and not buffers.on_host(first):
            return _PREPARED
        # An optimizer's op runs once for each parameter, so list its targets only if needed.
        is_known = plan.overwrites_self or plan.writes_several or thread.in_step
        targets = op.targets() if thread.tracks_any_storage() or not is_known else []
        if any(thread.tracks_storage(key(target)) for target in targets):
            return _PREPARED
        # Writing a row of a large buffer must not cost a scan of all of it.
        if plan.base == "setitem" and _is_good(thread, op.args[2], first):
            return _HARMLESS
        # An optimizer's tensors were scanned when it came into use, and when written since.
        if not plan.destroys_operand and (is_known or not any(map(kinds, targets))):
            return _USUAL
    except Exception as error:
        thread.fault(error)
    return _PREPARED


def _is_good(thread: GuardedThread, value: Any, target: Any) -> bool:
    """Whether `value` is good, and will still be finite in the dtype of `target`."""
    if isinstance(value, Tensor):
        return value.dtype == target.dtype and not any(
            kinds(part) if is_float(part) else thread.tracks_storage(key(part))
            for part in parts(value)
        )
    if not isinstance(value, int | float | np.ndarray) or not all_finite(value):
        return False
    return not target.is_floating_point() or bool(
        np.all(np.abs(value) <= np.float64(paddle.finfo(target.dtype).max))
    )


def _needs_no_report(thread: GuardedThread, output: Any) -> bool:
    if not isinstance(output, Tensor):
        items = output if isinstance(output, tuple | list) else ()  # or None, or a static value
        return all(_needs_no_report(thread, item) for item in items)
    if thread.defers_host or not buffers.on_host(output):
        return not _internals.has_memory(output)
    if thread.tracks_any_storage() and not (
        output.is_dense() and is_float(output) and not thread.tracks_storage(key(output))
    ):
        return False
    return not kinds(output, NON_FINITE)


def _reflected(plan: Plan, method: Function) -> Function:
    """`2 / x`, with its operands in the order in which they are written."""
    run = observed(plan, lambda left, right: method(right, left))
    return lambda right, left: run(left, right)


def _own_row_ops(function: Function) -> Function:
    """Its first argument says which op it is."""
    runs = {
        op: observed(Plan(op.name, ["x", "axis"]), functools.partial(function, op))
        for op in ROW_OPS
    }
    return lambda op, x, axis, **out: runs[op](x, axis, **out)


class _Patch(NamedTuple):
    owner: Any
    name: str
    original: Function
    wrapper: Function


@functools.cache
def _patches() -> list[_Patch]:
    """Made once: there are two thousand, and a guard may be entered for every step."""
    patches: list[_Patch] = []

    def add(owner: Any, name: str, wrapper: Function) -> None:
        original = vars(owner)[name]
        patches.append(_Patch(owner, name, original, functools.wraps(original)(wrapper)))

    for module in _internals.OPS, _internals.LEGACY_OPS:
        for name, op in vars(module).items():
            if isinstance(op, BuiltinFunctionType) and not name.startswith(_UNSEEN):
                known = _internals.argument_names().get(name) if module is _internals.OPS else None
                add(module, name, observed(Plan(name, known or ()), op))
    # Paddle's own modules have imported some of the ops by name.
    wrappers = {id(patch.original): patch.wrapper for patch in patches}
    for name, module in list(sys.modules.items()):
        if name.startswith("paddle.") and "libpaddle" not in name and "_C_ops" not in name:
            for alias, op in getattr(module, "__dict__", {}).items():
                if id(op) in wrappers:
                    patches.append(_Patch(module, alias, op, wrappers[id(op)]))

    methods = vars(Tensor)
    for operator, op in _OPERATORS.items():
        plan = Plan(op, ["x", "y"])
        add(Tensor, f"__{operator}__", observed(plan, methods[f"__{operator}__"]))
        add(Tensor, f"__r{operator}__", _reflected(plan, methods[f"__r{operator}__"]))
    plans = _METHODS | {f"__{name}__": Plan(name, ["x", "y"]) for name in _COMPARISONS}
    for name, plan in plans.items():
        add(Tensor, name, observed(plan, methods[name]))

    add(derivatives, "row_op", _own_row_ops(derivatives.row_op))
    add(own_ops, "write_row_op", _own_row_ops(own_ops.write_row_op))
    for owner, name, plan in (
        (derivatives, "cross_entropy", Plan("cross_entropy", ["logits", "target"])),
        (derivatives, "log_prob_and_entropy", Plan("log_prob_and_entropy", ["logits"])),
        (sharded, "rows", Plan("parallel_cross_entropy", ["logits"])),
        (sharded, "softmax", Plan("parallel_softmax", ["logits"])),
    ):
        add(owner, name, observed(plan, vars(owner)[name]))
    return patches


@contextmanager
def _patching() -> Iterator[None]:
    # If someone else has patched an op, theirs stays; outside a guard ours only pass calls on.
    for owner, name, original, wrapper in _patches():
        if vars(owner).get(name) is original:
            setattr(owner, name, wrapper)
    try:
        yield
    finally:
        for owner, name, original, wrapper in _patches():
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, original)


def _running_a_graph(run: Function) -> Function:
    def run_unseen(*args: Any, **kwargs: Any) -> Any:
        # Paddle runs small programs itself, as when it saves a model.
        thread, caller = thread_state.thread, sys._getframe(1).f_code.co_filename
        if thread is not None and thread.live and roles[caller] < FRAMEWORK:
            thread.checked.missed("Paddle's static graph was not checked.", complete=False)
        return run(*args, **kwargs)

    return run_unseen


def install(stack: ExitStack) -> None:
    stack.enter_context(patched(paddle.static.Executor, "run", _running_a_graph))
    stack.enter_context(_patching())
