"""The rule for an op that is wrong even for its own operands."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from finitely._core.limits import LIMITS, is_narrow
from finitely._guard.context import OpContext
from finitely._guard.session import Session
from finitely._precision import causes, findings
from finitely._precision.differences import Sample, unmasked
from finitely._report import words

# A value is wrong if it is off by this share of the largest,
_WRONG, _WRONG_IN_HALF = 0.01, 0.05
# and by this many times what a rounding of the operands would change.
_UNEXPLAINED = 32
_DRAWS = 4  # in one, the changes may cancel by chance
_NEW_PEAK = 1.25
_MAX_KINDS = 1 << 14


class KernelRule:
    def __init__(self, session: Session) -> None:
        self._session, self._reporter = session, session.checker.reporter
        self._calls: dict[object, tuple[int, float]] = {}

    def is_due(self, kind: object, peak: float) -> bool:
        """True for the 1st, 2nd, 4th, 8th... call of a kind, and whenever its values grow."""
        if len(self._calls) > _MAX_KINDS:
            self._calls.clear()
        calls, checked = self._calls.get(kind, (0, 0.0))
        is_due = not calls & (calls + 1) or peak > checked * _NEW_PEAK
        self._calls[kind] = calls + 1, max(peak, checked) if is_due else checked
        return is_due

    def check(
        self,
        real: Sample,
        exact: Callable[[float], Sample | None],
        operands: Iterable[Sample],
        dtype: str,
        unit: float,
        judge: str,
        context: Callable[[], OpContext],
    ) -> None:
        """`exact(unit)` is the result in float64, with the operands moved by that much."""
        is_in_range = np.abs(real) < LIMITS[dtype].largest
        if (true := exact(0)) is None or not (kept := unmasked(true) & is_in_range).any():
            return
        real, true, limits = real[kept], true[kept], LIMITS[dtype]
        errors, peak = np.abs(real - true), np.abs(true).max()
        worst = int(errors.argmax())
        share = max(_WRONG_IN_HALF if is_narrow(dtype) else _WRONG, _UNEXPLAINED / 4 * limits.unit)
        if errors[worst] <= max(share * peak, limits.least_normal):
            return
        # The true result may be 0, and the real one its noise. A count may lie on a bin's edge.
        if peak < 1e-6 * errors[worst] or (errors[worst] == 1 and true[worst].is_integer()):
            return
        largest = max((np.abs(one[unmasked(one)]).max(initial=0) for one in operands), default=0)
        if errors[worst] <= _UNEXPLAINED / 4 * unit * largest:
            return
        for _ in range(_DRAWS):
            if (moved := exact(unit)) is None:
                return
            if not errors[worst] > _UNEXPLAINED * np.abs(moved[kept] - true).max():
                return
        at, error = context(), float(errors[worst] / max(abs(true[worst]), abs(real[worst])))
        backward = "The backward pass of " if at.phase == "backward" else ""
        summary = f"{backward}{words.familiar(at.op)} is wrong for its own operands"
        summary += self._reporter.when(at)
        damage = findings.Damage("kernel", at, summary, f"off by {words.error(error)}", error)
        explanation = causes.wrong_kernel(at.op, dtype, real[worst], true[worst], judge)
        self._reporter.deliver(findings.of_op(self._session, at, dtype, explanation, damage))
