"""The dispatch mode of `--record`. It shows each op to the recorder."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from finitely._diff import values
from finitely._diff.journal import Action, plain_arguments
from finitely._diff.recorder import Recorder, Started
from finitely._diff.sketching import Flat
from finitely._guard.events import GuardedThread
from finitely._guard.families import names
from finitely._kernels.backends import cpu_kernels_chosen
from finitely.torch import _internals
from finitely.torch._guard import families
from finitely.torch._guard.bound import Call
from finitely.torch._guard.framework import is_dense, is_float, parts
from finitely.torch._guard.mode import GuardMode
from finitely.torch._guard.plans import PLANS, Kind, Plan, plan_for
from finitely.torch._guard.threads import thread_state
from finitely.torch._scans.host import is_plainly_clean
from finitely.torch._scans.storage import data_address

# These arguments choose where and how an op runs, and not what it computes.
_UNRELATED = names("""
    dtype layout device pin_memory memory_format non_blocking generator copy half_to_float
    input_dtype out_dtype output_mask benchmark deterministic cudnn_enabled allow_tf32
""")
_LARGE = 1 << 16
_MATMULS = names("mm bmm addmm baddbmm matmul linear")
_RANDOM_ONLY_IF = "dropout_p", "dropout", "train", "training"


class RecordMode(GuardMode):
    def __init__(self, thread: GuardedThread) -> None:
        super().__init__(thread)
        self._recorder = thread.listener(Recorder, "torch", _flatten, True)
        self._scan = self.is_clean
        if self._scan is is_plainly_clean and thread.settings.modules is None:
            self.is_clean = self._is_clean

    def _is_clean(self, result: Tensor) -> bool:
        """The sketch tells, so a large result is read only once."""
        thread, recorder = self.guarded_thread, self._recorder
        is_large = result.is_cpu and result.layout == torch.strided and result.numel() > _LARGE
        if is_large and is_float(result) and recorder.is_on and not thread.in_step:
            is_ordinary = recorder.journal.sketcher.is_ordinary
            if (
                cpu_kernels_chosen()
                and is_dense(result)
                and thread.run_quick_hook(is_ordinary, result)
            ):
                return True
        return self._scan(result)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        thread, recorder = self.guarded_thread, self._recorder
        run_op = functools.partial(super().__torch_dispatch__, func, types, args, kwargs)
        if not (thread.live and recorder.is_on):
            return run_op()
        plan = PLANS.get(id(func)) or thread.run_quick_hook(plan_for, func)
        if plan is None or plan.kind is Kind.EXCHANGES or any(map(_internals.is_wrapper, types)):
            return run_op()
        call = Call(plan, args, kwargs or {})
        if thread.in_step and thread.update is not None and thread.update.can_stop:
            return run_op()  # the update as a whole is recorded
        try:
            if plan.kind is Kind.WRITES:
                started = thread.run_quick_hook(_begin, recorder, call)
                call = call._replace(result=run_op())
                thread.run_quick_hook(_end, recorder, call, started or [])
            else:
                call = call._replace(result=run_op())
                thread.run_quick_hook(_ran, recorder, call)
        finally:
            recorder.journal.sketcher.forget_ahead()
        return call.result


def _begin(recorder: Recorder, call: Call) -> list[Started | None]:
    at = recorder.context(call.plan.name)
    return [recorder.begin(at, item.operands(), item.targets()) for item in call.items()]


def _end(recorder: Recorder, call: Call, started: list[Started | None]) -> None:
    plan = call.plan
    for item, own in zip(call.items(), started, strict=False):
        if own is not None:
            outputs = item.outputs()
            fresh = len(outputs) - len(item.targets())
            results = 1 if plan.first_output_only else None
            is_partial = plan.gather is not None
            recorder.end(own, _action(item), outputs, fresh, results, is_partial)


def _ran(recorder: Recorder, call: Call) -> None:
    """An op that writes to none of its operands."""
    plan, args = call.plan, call.args
    if plan.kind is Kind.READS:
        is_a_test = thread_state.testing or plan.name == "is_nonzero"
        recorder.read(args[0], "bool" if is_a_test else "item")
    elif plan.family == "lift_fresh":
        recorder.arrived("tensor", call.result)
    elif plan.family in families.UNINITIALISED:
        recorder.allocated(call.result)
    elif plan.family == "set" or not (made := parts(call.result)):
        return
    elif (bases := parts(args[:1])) and _shares_memory(made[0], bases[0]):
        recorder.viewed(recorder.context(plan.name), _action(call, values.VIEW), bases[0], made)
    else:
        _end(recorder, call, _begin(recorder, call))


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return bool(_internals.storage_key(a) == _internals.storage_key(b))


def _action(call: Call, kind: str = values.OP) -> Action:
    plan = call.plan
    args, given = call.args, len(call.args)
    named = {
        name: args[position] if position < given else call.kwargs.get(name, default)
        for position, name, default in _options_of(plan)
    }
    if plan.is_foreach:  # an item has a list of one for each of its scalars
        named = {name: v[0] if type(v) is list and v else v for name, v in named.items()}
    arguments = plain_arguments(named)
    if kind == values.OP and plan.family in families.COPIES:
        kind = values.COPY
    elif _is_seeded(plan) and all(named.get(name, True) for name in _RANDOM_ONLY_IF):
        kind = values.RANDOM
    computes_in = "tf32" if _uses_tf32(plan, call.args) else ""
    return Action(kind, plan.name, plan.family, arguments, computes_in=computes_in)


@functools.cache
def _options_of(plan: Plan) -> list[tuple[int, str, Any]]:
    """The position, name and default of each argument that may be something other than a tensor."""
    return [
        (position, argument.name, argument.default_value)
        for position, argument in enumerate(plan.arguments)
        if argument.name not in _UNRELATED
    ]


@functools.cache
def _is_seeded(plan: Plan) -> bool:
    return plan.is_builtin and torch.Tag.nondeterministic_seeded in plan.op.tags


def _uses_tf32(plan: Plan, args: tuple[Any, ...]) -> bool:
    is_matmul = plan.family in _MATMULS
    if not (is_matmul or "conv" in plan.family or "cudnn" in plan.family):
        return False
    first = args[0]
    is_eligible = isinstance(first, Tensor) and first.is_cuda and first.dtype == torch.float32
    return is_eligible and _internals.allows_tf32(is_matmul)


def _flatten(tensor: Tensor, dtype: str | None) -> Flat:
    if dtype is not None:
        is_refused = dtype == "float64" and not (tensor.is_cpu or tensor.is_cuda)
        tensor = (tensor.cpu() if is_refused else tensor).to(getattr(torch, dtype))
    elif tensor.is_complex():
        tensor = torch.view_as_real(tensor.detach().resolve_conj())
    if tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.detach().resolve_neg().contiguous()
    if tensor.is_cpu:
        return Flat(tensor, "cpu", data_address(tensor))
    return Flat(tensor.detach(), tensor.device.type, 0)
