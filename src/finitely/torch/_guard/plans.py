"""What to do about an op, worked out once from its schema."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable
from typing import Any

import torch

from finitely._guard.families import DESTROYS_OPERAND, MAKES_ZEROS, PASSES_ZEROS
from finitely._guard.provenance import writers
from finitely._guard.provenance.calls import Flow
from finitely.torch import _internals
from finitely.torch._guard import families, inner_ops, partial_writes


class Kind(enum.Enum):
    PASS = enum.auto()  # makes no new values
    FRESH = enum.auto()
    WRITES = enum.auto()
    ARRIVES = enum.auto()  # brings in values that no op computed
    READS = enum.auto()  # hands a number to Python
    BRANCHES = enum.auto()  # runs functions, as `torch.cond` does
    EXCHANGES = enum.auto()  # with other ranks; it may still be running when it returns
    SCALER_UPDATE = enum.auto()


_CONSTANTS = ("zeros", "ones", "zeros_like", "ones_like", "new_zeros", "new_ones")
_KINDS = {
    **dict.fromkeys((*families.UNINITIALISED, "lift_fresh", "set"), Kind.ARRIVES),
    **dict.fromkeys(("local_scalar_dense", "item", "is_nonzero"), Kind.READS),
    **dict.fromkeys(
        ("unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"), Kind.PASS
    ),
    **dict.fromkeys(_CONSTANTS, Kind.PASS),
    # These ask about a tensor, and not about its values.
    **dict.fromkeys(("is_pinned", "is_same_size", "is_set_to", "is_coalesced"), Kind.PASS),
    "has_compatible_shallow_copy_type": Kind.PASS,
    "record_stream": Kind.PASS,
    "amp_update_scale": Kind.SCALER_UPDATE,
}
_UNSEEN_NAMESPACES = ("profiler", "prim", "c10d", "_c10d_functional", "_c10d_functional_autograd")
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def _has_small_number(args: tuple[Any, ...]) -> bool:
    return len(args) == 2 and type(args[1]) is float and abs(args[1]) <= 1


# Decays, and the addition of `eps`. Even float16's largest value does not round up to Inf.
_STAYS_FINITE = {"mul_": _has_small_number, "add_": _has_small_number}


class Plan:
    # What holds for an op that has no schema.
    is_builtin = is_foreach = is_nan_aware = is_assertion = is_loss = False
    fills = selects = may_cross = may_assert = makes_zeros = passes_zeros = False
    overwrites_self = destroys_operand = writes_self_only = False
    first_output_only = returns_its_targets = can_retry = can_repeat = is_simple = False
    stays_finite: Callable[[tuple[Any, ...]], bool] | None = None  # in place, with these arguments
    gather: partial_writes.Gather | None = None  # of the elements that it writes by index

    def __init__(self, op: Any) -> None:
        self.op = op
        self.run = _internals.fastest_call(op)
        self.name: str = op.__name__.partition(".")[0]
        self.family = families.family_of(self.name)
        self.is_builtin = op.namespace == "aten"
        self.is_foreach = self.name.startswith(
            ("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")
        )
        self.is_nan_aware = self.family in families.NAN_AWARE
        self.is_assertion = "assert" in self.name
        self.fills = self.family in ("zero", "fill")
        self.selects = self.family in ("nonzero", "masked_select", "index", "argwhere")
        self.makes_zeros = self.family in MAKES_ZEROS and not self.is_foreach
        self.passes_zeros = self.family in PASSES_ZEROS and not self.is_foreach
        self.may_cross = self.family in families.COPIES
        self.may_assert = self.family in families.CHECK_VALUES | families.CHECK_INDICES
        if isinstance(op, _internals.HigherOrderOperator):
            self.kind, self.flow, self.arguments, self.written = Kind.BRANCHES, Flow.ALL, [], []
            self.makes_values, self.linking = True, writers.NEVER
            return
        self.arguments = _internals.schema(op).arguments
        self.written = self._written()
        self.overwrites_self = self.family in families.OVERWRITES_SELF and (
            self.family in ("copy", "fill") or (0, "self") in self.written
        )
        self.destroys_operand = self.family in DESTROYS_OPERAND and not self.is_foreach
        overwrites_a_list = self.is_foreach and self.overwrites_self
        self.writes_self_only = self.written == [(0, "self")] and not overwrites_a_list
        returns = _internals.schema(op).returns
        self.returns_its_targets = bool(self.written) and all(r.alias_info for r in returns)
        self.is_loss = "backward" not in self.name and any(
            word in self.name for word in ("loss", "cross_entropy", "kl_div")
        )
        # The other outputs are workspaces for backward, full of -Inf or never initialised.
        has_workspaces = self.is_loss or (
            "backward" not in self.name
            and any(word in self.name for word in ("attention", "rnn_layer", "log_sigmoid"))
        )
        self.first_output_only = has_workspaces and op.namespace in ("aten", "finitely")
        self.flow = self._flow()
        self.kind = self._kind()
        is_view = self.kind is Kind.PASS or self.family == "view"
        self.makes_values = self.family in _CONSTANTS or not (is_view or self.kind is Kind.READS)
        is_special = self.writes_self_only or self.family in ("lift_fresh", "set")
        self.linking = writers.linking_of(self.family, self.flow, is_special)
        if self.kind in (Kind.FRESH, Kind.WRITES):
            self.run = inner_ops.as_without_a_mode(op, self.run, bool(self.written))
        if self.is_builtin and self.writes_self_only:
            self.gather = partial_writes.GATHERS.get(self.name)
            self.stays_finite = _STAYS_FINITE.get(self.name)
        self.is_simple = not (self.is_nan_aware or self.may_cross or self.gather)
        # torch's kernels allocate before they write, but a foreach op may be half done.
        self.can_retry = self.kind is not Kind.EXCHANGES and (
            not self.written or (self.is_builtin and not self.is_foreach)
        )
        self.can_repeat = (
            self.is_builtin
            and not self.written
            and torch.Tag.nondeterministic_seeded not in op.tags
            and self.family not in families.GROUPED
        )

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name, defaults included."""
        if not self.arguments:
            return {f"argument {n}": value for n, value in enumerate(args)} | kwargs
        return {
            argument.name: args[n]
            if n < len(args)
            else kwargs.get(argument.name, argument.default_value)
            for n, argument in enumerate(self.arguments)
        }

    def with_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """`args` with a tensor for each number that the op refuses. None if there is no such.

        A mode is given a number in place of a tensor that was made of one, as a traced constant is.
        """
        if _internals.takes_numbers_as_tensors(self.op.namespace, self.name):
            return None
        mended = list(args)
        for position, (argument, value) in enumerate(zip(self.arguments, args, strict=False)):
            items = value if type(value) is list else [value]
            if any(type(item) in _NUMBERS for item in items) and "Tensor" in str(argument.type):
                tensors = list(map(_as_tensor, items))
                mended[position] = tensors if items is value else tensors[0]
        return None if all(map(operator.is_, mended, args)) else tuple(mended)

    def items(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[dict[str, Any]]:
        """The arguments of each item of a foreach op. Any other op is one item."""
        bound = self.bind(args, kwargs)
        if not self.is_foreach:
            return [bound]
        return [
            {name: v[n] if isinstance(v, list | tuple) and v else v for name, v in bound.items()}
            for n in range(self.length(args))
        ]

    def length(self, args: tuple[Any, ...]) -> int:
        """Of a foreach op. Its first argument may be a number, as in `_foreach_pow(0.9, steps)`."""
        return next(len(value) for value in args if isinstance(value, list | tuple))

    def new_values(self, result: Any) -> Any:
        """What the op has returned, less its workspaces and what it has written to."""
        if self.returns_its_targets or (self.is_foreach and self.written):
            return None
        return result[0] if self.first_output_only and isinstance(result, tuple) else result

    def _written(self) -> list[tuple[int, str]]:
        # Batch norm updates its statistics without declaring it.
        undeclared = ("running_mean", "running_var") if "backward" not in self.name else ()
        return [
            (position, argument.name)
            for position, argument in enumerate(self.arguments)
            if argument.name != "found_inf"
            if (argument.alias_info is not None and argument.alias_info.is_write)
            or (self.is_builtin and argument.name in undeclared)
        ]

    def _flow(self) -> Flow:
        if not self.is_builtin:
            return Flow.ROWS if self.family in ("softmax", "log_softmax") else Flow.ALL
        if self.family in ("max", "min") and torch.Tag.pointwise in self.op.tags:
            return Flow.POINTWISE
        for flow, names in families.FLOWS.items():
            if self.family in names:
                return flow
        if "scaled_dot_product" in self.name and "backward" not in self.name:
            return Flow.ATTENTION
        twin = getattr(torch.ops.aten, self.family, None)  # not every overload has the tag
        tags = (
            [tag for name in twin.overloads() for tag in getattr(twin, name).tags] if twin else []
        )
        return Flow.POINTWISE if self.is_foreach or torch.Tag.pointwise in tags else Flow.ALL

    def _kind(self) -> Kind:
        names = {argument.name for argument in self.arguments}
        is_distributed = self.op.namespace in ("c10d", "_c10d_functional", "_dtensor")
        if (
            is_distributed
            and "barrier" not in self.name
            and names & {"process_group", "group_name"}
        ):
            return Kind.EXCHANGES
        if self.op.namespace in _UNSEEN_NAMESPACES:
            return Kind.PASS
        if self.is_builtin and self.family == "view" and "dtype" in names:
            return Kind.ARRIVES
        is_fill = self.written and _KINDS.get(self.family) is Kind.PASS  # as `zeros(out=)` is
        if self.is_builtin and self.family in _KINDS and not is_fill:
            return _KINDS[self.family]
        if torch.Tag.inplace_view in self.op.tags:
            return Kind.PASS
        if self.written:
            return Kind.WRITES
        # Under inference_mode a composite op such as `to` is seen whole. It may or may not copy.
        is_view = any(argument.alias_info is not None for argument in self.arguments)
        return Kind.PASS if is_view and not _internals.is_composite(self.op) else Kind.FRESH


def _as_tensor(value: Any) -> Any:
    if type(value) not in _NUMBERS:
        return value
    with _internals.Unobserved():
        return torch.tensor(value, dtype=_NUMBERS[type(value)], device="cpu")


# By identity, because an op hashes in Python. A plan keeps its op alive.
PLANS: dict[int, Plan] = {}


def plan_for(op: Any) -> Plan:
    return PLANS.setdefault(id(op), Plan(op))
