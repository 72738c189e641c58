"""The launch of a Triton kernel is an op, which writes to some of its arguments."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from types import FunctionType
from typing import Any

from torch import Tensor

from finitely._core.patching import Function, once_imported, patched
from finitely._guard.entries.ops import OldValues
from finitely._guard.explanation import Explanation
from finitely._guard.provenance.calls import Call, Flow
from finitely._guard.sites import OWN_FILES, PLUMBING, roles
from finitely._report import words
from finitely.torch import _internals
from finitely.torch._guard import forwards, triton_source
from finitely.torch._guard.framework import parts
from finitely.torch._guard.ops import Op
from finitely.torch._guard.plans import Kind, Plan
from finitely.torch._guard.threads import SteppedAside, live_thread, unobserved


def install(stack: ExitStack) -> None:
    def hook() -> None:
        triton = sys.modules["triton"]
        roles.declare(os.path.dirname(triton.__file__ or "") + os.sep, PLUMBING)
        if interface := getattr(triton, "KernelInterface", None):
            stack.enter_context(patched(interface, "__getitem__", _binding_grid))

    stack.enter_context(once_imported("triton", hook))


class KernelPlan(Plan):
    def __init__(self, function: FunctionType) -> None:
        self.name, self.family, self.kind = function.__name__, "kernel", Kind.WRITES
        self.flow, self.arguments = Flow.ALL, []
        self.parameters = triton_source.parameters_of(function)
        written = triton_source.written_by(function)
        self.written = [(n, name) for n, name in enumerate(self.parameters) if name in written]
        self.place = words.where(function.__code__.co_filename, function.__code__.co_firstlineno)
        self.writes_masks = bool(re.search(r"\binf\b", triton_source.source_of(function)))

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = dict(zip(self.parameters, args, strict=False)) | kwargs
        return {name: given.get(name) for name in self.parameters}


class Launch(Op):
    plan: KernelPlan

    def __init__(self, plan: KernelPlan, launch: Function, args: Any, kwargs: Any) -> None:
        tensors = {name: _tensors_of(value) for name, value in plan.bind(args, kwargs).items()}
        super().__init__(plan, tuple(tensors.values()), {})
        self._launch: Function | None = functools.partial(launch, *args, **kwargs)

    def run(self) -> object:
        launch, self._launch = self._launch, None
        assert launch is not None
        with SteppedAside():  # the autotuner and the interpreter run ops of their own
            return launch()

    def fails_on_good_values(self, error: Exception, look: object) -> bool:
        return True  # a launch raises when it cannot compile, whatever the values

    def describe(self, bound: dict[str, Any], old: OldValues, outputs: Sequence[Tensor]) -> Call:
        call, plan = super().describe(bound, old, outputs), self.plan
        call.may_write_masks = plan.writes_masks
        call.explain = lambda outcome, operands: Explanation(
            "kernel", f"The Triton kernel {plan.name}, at {plan.place}, wrote {outcome}.{operands}"
        )
        return call


def _tensors_of(argument: Any) -> Any:
    """A descriptor and a reinterpreted tensor have theirs as `base`."""
    if isinstance(argument, Tensor):
        return argument.detach() if type(argument) is not Tensor else argument
    found = parts(getattr(argument, "base", argument))
    return found[0] if len(found) == 1 else found or None


@functools.lru_cache(maxsize=1024)
def _plan_for(function: FunctionType | None) -> KernelPlan | None:
    is_users = function is not None and not function.__code__.co_filename.startswith(OWN_FILES)
    return KernelPlan(function) if function and is_users else None


def _binding_grid(bind: Function) -> Function:
    def with_grid(kernel: Any, grid: Any) -> Function:
        launch = bind(kernel, grid)

        def launch_as_op(*args: Any, **kwargs: Any) -> Any:
            if (thread := live_thread()) is None:
                return launch(*args, **kwargs)
            plan = thread.run_hook(lambda: _plan_for(triton_source.function_of(kernel)))
            op = plan and thread.run_hook(Launch, plan, launch, args, kwargs)
            if not (plan and op):
                return launch(*args, **kwargs)
            # A custom Function may run nothing but this kernel.
            number = _internals.next_sequence_number()
            thread.run_hook(forwards.remember, thread, plan.name, number, 1, sys._getframe(1))
            result = thread.run_op(op, unobserved)
            thread.kernel_ran(plan.name, op.args, [op.args[n] for n, _ in plan.written])
            return result

        return launch_as_op

    return with_grid
