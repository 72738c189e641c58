"""The dispatch mode. It sees every op, so a clean op must cost one scan and little else."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from finitely.torch import private
from finitely.torch.guard import inspection
from finitely.torch.guard.calls import Evidence
from finitely.torch.guard.framework import PLAIN_TYPES
from finitely.torch.guard.plans import PLANS, Kind, Plan, plan_for
from finitely.torch.guard.situations import remember_forward
from finitely.torch.guard.threads import here
from finitely.torch.private import next_sequence_number, storage_key
from finitely.torch.scans import kinds
from finitely.tracing.session import Session

PASS, FRESH, WRITES = Kind.PASS, Kind.FRESH, Kind.WRITES
# An op's own node, and those made since the last op: a custom Function's, a rebased view's.
_NODES_PER_OP = 4


class GuardMode(private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.shadows = session.tracer.ledger.shadows
        self.refusing: Plan | None = None  # the op that last raised on a bad operand

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # compilation is off while guarded, and the wrapper would import it

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        session = self.session
        kwargs = kwargs or {}
        try:
            plan = PLANS.get(id(func)) or plan_for(func)
            if session.live and (number := next_sequence_number()) != here.sequence_number:
                nodes = _NODES_PER_OP + (len(args[0]) if plan.is_foreach else 0)
                remember_forward(plan.name, number, nodes, sys._getframe(1))
        except Exception as error:
            session.fault(error)
            return func(*args, **kwargs)
        kind = plan.kind
        if kind is Kind.SCALER_UPDATE:
            session.clock.scaler_updated()
            session.refresh()
            kind = PASS
        if kind is PASS or not session.live:
            return plan.run(*args, **kwargs)
        if kind is Kind.BRANCHES:
            args = inspection.with_guarded_branches(self, args)
        elif types and any(map(private.overrides_dispatch, types)):
            return NotImplemented  # the subclass runs, and its plain ops come back here

        evidence: Evidence | None = None
        if kind is WRITES and not self._needs_no_evidence(plan, args):
            evidence = session.attend(inspection.gather_evidence, session, plan, args, kwargs)
        try:
            result = plan.run(*args, **kwargs)
        except Exception as error:
            if session.attend(inspection.op_raised, session, plan, args, kwargs, error):
                self.refusing = plan
            raise
        if plan is self.refusing:
            self.refusing = None
            session.stalls.op_succeeded()
        try:
            if evidence is None and self._is_clean(plan, args, result):
                return result
        except Exception as error:
            session.fault(error)
        session.attend(inspection.op_returned, session, plan, args, kwargs, result, evidence)
        return result

    def _needs_no_evidence(self, plan: Plan, args: tuple[Any, ...]) -> bool:
        """Whether the op writes just its first operand, and that is known to be clean."""
        if not plan.writes_self_only:
            return False
        try:
            target = args[0]
            if type(target) not in PLAIN_TYPES or (
                self.shadows and storage_key(target) in self.shadows
            ):
                return False
            if plan.is_blind:
                return not self.session.steps.marks
            # An optimizer's tensors were scanned when it came into use, and whenever written since.
            return self.session.training.in_step or not kinds(target)
        except Exception:  # no storage of its own, for one; the full path knows what to do
            return False

    def _is_clean(self, plan: Plan, args: tuple[Any, ...], result: Any) -> bool:
        kind = plan.kind
        if kind is FRESH or kind is WRITES:
            if type(result) in PLAIN_TYPES:
                if result.is_floating_point():
                    return not (kinds(result) or plan.is_nan_aware)
            elif type(result) is tuple and all(
                type(t) is Tensor and t.is_floating_point() for t in result
            ):
                return not any(map(kinds, result))
        elif kind is Kind.READS and type(result) is float:
            return result - result == 0
        return False
