"""Wraps every way into Paddle's ops. A clean op must cost one scan and little else."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

from finitely.kernels.formats import NON_FINITE
from finitely.paddle import derivatives, private, sharded
from finitely.paddle import ops as own_ops
from finitely.paddle.guard import inspection, nodes
from finitely.paddle.guard.calls import Invocation
from finitely.paddle.guard.framework import is_float, key, parts
from finitely.paddle.guard.plans import Plan
from finitely.paddle.guard.threads import attend, here
from finitely.paddle.scans import kinds_in_place as kinds
from finitely.patching import Function
from finitely.scans import all_finite
from finitely.tracing.session import Session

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
    private.GET_ITEM: Plan("getitem", ["x", "index"]),
    private.SET_ITEM: Plan("setitem", ["x", "index", "value"], writes=True),
    private.COPY_TO: Plan("copy_to", ["x"]),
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
    is_plain = not (plan.is_nan_aware or plan.is_blind)

    def run(*args: Any, **kwargs: Any) -> Any:
        session = here.session
        if session is None or not session.live:
            return function(*args, **kwargs)
        evidence: Any = None
        here.session = None
        try:
            if writes or "out" in kwargs:
                evidence = _before_writing(session, Invocation(plan, function, args, kwargs))
            try:
                result = function(*args, **kwargs)
            except Exception as error:
                made = Invocation(plan, function, args, kwargs)
                if attend(session, inspection.op_raised, session, made, error):
                    here.refusing = plan
                raise
            try:
                if here.refusing is plan:
                    here.refusing = None
                    session.stalls.op_succeeded()
                outputs = args[0] if result is None and writes else result
                nodes.remember(plan, args, outputs)
                if evidence is _UNTOUCHED:
                    return result
                if may_view and type(result) is Tensor and args and key(result) == key(args[0]):
                    return result
                if plan.results and type(outputs) is tuple:
                    outputs = outputs[: plan.results]
                if is_plain and not evidence and _is_clean(session, outputs):
                    return result
            except Exception as error:
                session.fault(error)
        finally:
            if here.backward is None or not here.backward.interruption:
                here.session = session
        made = Invocation(plan, function, args, kwargs)
        attend(session, inspection.op_returned, session, made, result, evidence or {})
        return result

    return run


_UNTOUCHED = object()


def _before_writing(session: Session, made: Invocation) -> Any:
    """The evidence, if any is needed, or `_UNTOUCHED` if the op can make nothing bad."""
    plan, shadows = made.plan, session.tracer.ledger.shadows
    try:
        if plan.base == "contiguous" and made.args[0].is_contiguous():
            return _UNTOUCHED
        if plan.writes_several:  # once for each parameter, so not by the search of a nest
            tensors = [a for a in made.args if isinstance(a, Tensor | list)] if shadows else []
            is_flat = all(not isinstance(a, list) and a.is_dense() for a in tensors)
            targets = tensors if is_flat else parts(tensors)
        else:
            targets = inspection.targets_of(made)
        if not any(key(target) in shadows for target in targets):
            # Writing a row of a large buffer must not cost a scan of all of it.
            if plan.base == "setitem" and _is_good(session, made.args[2]):
                return _UNTOUCHED
            # An optimizer's tensors were scanned when it came into use, and when written since.
            is_known = plan.is_blind or plan.writes_several or session.training.in_step
            if not plan.loses_evidence and (is_known or not any(map(kinds, targets))):
                return None
    except Exception as error:
        session.fault(error)
    return attend(session, inspection.gather_evidence, session, made)


def _is_good(session: Session, value: Any) -> bool:
    if isinstance(value, Tensor):
        return not any(
            kinds(part) if is_float(part) else session.tracer.shadow(part) for part in parts(value)
        )
    return isinstance(value, int | float | np.ndarray) and all_finite(value)


def _is_clean(session: Session, output: Any) -> bool:
    if not isinstance(output, Tensor):
        items = output if isinstance(output, tuple | list) else ()  # or None, or a static value
        return all(_is_clean(session, item) for item in items)
    shadows = session.tracer.ledger.shadows
    if shadows and not (output.is_dense() and key(output) not in shadows and is_float(output)):
        return False
    return not kinds(output, NON_FINITE)


def _reflected(plan: Plan, method: Function) -> Function:
    """`2 / x`, with its operands in the order in which they are written."""
    run = observed(plan, lambda left, right: method(right, left))
    return lambda right, left: run(left, right)


def _own_softmax(function: Function, arguments: list[str]) -> Function:
    runs = [observed(Plan(name, arguments), function) for name in ("softmax", "log_softmax")]
    return lambda x, axis, log, **out: runs[log](x, axis, log, **out)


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

    for module in private.OPS, private.LEGACY_OPS:
        for name, op in vars(module).items():
            if isinstance(op, BuiltinFunctionType) and not name.startswith(_UNSEEN):
                known = private.argument_names().get(name) if module is private.OPS else None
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

    add(derivatives, "softmax", _own_softmax(derivatives.softmax, ["x", "axis"]))
    add(own_ops, "softmax_into", _own_softmax(own_ops.softmax_into, ["x", "axis"]))
    for owner, name, plan in (
        (derivatives, "logsumexp", Plan("logsumexp", ["x", "axis"])),
        (derivatives, "cross_entropy", Plan("cross_entropy", ["logits", "target"])),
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


def install(stack: ExitStack) -> None:
    stack.enter_context(_patching())
