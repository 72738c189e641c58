"""The rule for results and gradients that are mostly error."""

from __future__ import annotations

from dataclasses import dataclass

from finitely._core.limits import LIMITS, is_narrow
from finitely._guard.context import OpContext
from finitely._guard.session import Session
from finitely._precision import findings
from finitely._precision.errors import CANCELLING, CONVERGED, FEW, MOSTLY, Error, place_of
from finitely._report import words
from finitely._report.finding import Finding

# A result with this much error is harm if it was made from ruined values, or if one op made it all.
VISIBLE = 0.1
# What may be chance is reported only once it has happened this often, and more often than not.
_TIMES = 3
# What is left of a cancellation is taken for 0 below this, as a residual or a tolerance would be.
_NEGLIGIBLE, _NEGLIGIBLE_IN_HALF = 1e-4, 0.03
# A line is to blame if its roundings, once amplified, come to this share of the error.
_EXPLAINED = 1 / 8
_STEEP = 1000  # a jump that explains its result, whatever came before it
_MAX_TALLIES = 1 << 14


@dataclass
class _Tally:
    seen: int = 0
    ruined: int = 0
    largest: float = 0.0
    finding: Finding | None = None  # waits until it is known to be no chance
    is_chance: bool = False  # so it needs repeats even if the run is short


class ResultRule:
    def __init__(self, session: Session) -> None:
        self._session, self._reporter = session, session.checker.reporter
        self._tallies: dict[object, _Tally] = {}
        self._has_remarked = False

    def result(self, error: Error, at: OpContext, subject: str, index: int = 0) -> None:
        """The script has read a value, or a model has returned it."""
        is_own = error.loss and error.loss.kind in ("stalling", "inner") and not error.amplifier
        limit = VISIBLE if error.was_ruined or is_own else MOSTLY
        tally = self._tally((place_of(at), index), error)
        if tally is None or error.relative < limit or _is_negligible(error):
            return
        self._ruined(tally, error, at, "result", subject, _may_be_chance(error))

    def gradient(self, error: Error, at: OpContext, subject: str) -> bool:
        """It is about to be applied. Returns whether its error means anything."""
        if (tally := self._tally(subject, error)) is None:
            return False
        if error.relative >= MOSTLY:
            tally.is_chance = _may_be_chance(error)
            self._ruined(tally, error, at, "gradient", subject, must_repeat=True)
        return True

    def finish(self) -> None:
        tallies, self._tallies = self._tallies, {}
        for tally in tallies.values():
            if tally.finding and 2 * tally.ruined > tally.seen and not tally.is_chance:
                self._reporter.deliver(tally.finding)

    def _tally(self, key: object, error: Error) -> _Tally | None:
        """None if a relative error says nothing of this value."""
        difference = error.difference
        if not difference.is_finite:  # it is for the rules on NaN and Inf
            return None
        if len(self._tallies) > _MAX_TALLIES:
            self._tallies = {key: one for key, one in self._tallies.items() if one.finding}
        tally, size = self._tallies.setdefault(key, _Tally()), difference.size
        tally.seen += 1
        tally.largest = max(tally.largest, size)
        has_converged = max(size, difference.real_size) * CONVERGED < tally.largest
        return None if error.is_noise or has_converged else tally

    def _ruined(
        self, tally: _Tally, error: Error, at: OpContext, rule: str, subject: str, must_repeat: bool
    ) -> None:
        if error.loss is None:
            return
        if not _has_culprit(error):
            return self._remark_on_growth(error, subject)
        tally.ruined += 1
        summary = f"{subject} {_amount(error.relative)}{self._reporter.when(at)}"
        damage = findings.Damage(rule, at, summary, _compared(error), error.relative)
        tally.finding = tally.finding or findings.of_error(self._session, error, damage)
        is_settled = tally.ruined >= _TIMES and 2 * tally.ruined > tally.seen
        if tally.finding and (is_settled or not must_repeat):
            finding, tally.finding = tally.finding, None
            self._reporter.deliver(finding)

    def _remark_on_growth(self, error: Error, subject: str) -> None:
        if error.relative >= MOSTLY and not self._has_remarked:
            self._has_remarked = True
            remark = (
                f"{subject} {_amount(error.relative)}, but no line is to blame. The error grew a "
                "little at each op, as it does in a chaotic system or a very deep model."
            )
            self._reporter.remarks[remark] = None


def _amount(error: float) -> str:
    if error < 1.5:
        return f"is {words.error(min(error, 1))} rounding error"
    return "is mostly rounding error"


def _compared(error: Error) -> str:
    difference = error.difference
    if difference.elements == 1:
        real, true = map(words.magnitude, (difference.real_size, difference.size))
        if real != true:
            return f"error {words.error(error.relative)}: a magnitude of {real}, not {true}"
    return f"error {words.error(error.relative)}"


def _may_be_chance(error: Error) -> bool:
    return error.amplifier is not None and error.amplifier.result.elements < FEW


def _is_negligible(error: Error) -> bool:
    difference, loss, amplifier = error.difference, error.loss, error.amplifier
    if loss is None or (amplifier is None and loss.kind not in ("rounding", "inner")):
        return False
    is_residual = (amplifier or loss).family in CANCELLING and error.is_summary
    if not (is_residual or _may_be_chance(error)):
        return False
    limit = _NEGLIGIBLE_IN_HALF if is_narrow(loss.dtype) else _NEGLIGIBLE
    return max(difference.size, difference.real_size) < limit


def _has_culprit(error: Error) -> bool:
    assert error.loss is not None
    loss = error.loss
    each = max(LIMITS[loss.dtype].unit, loss.result.relative * (loss.kind != "rounding"))
    explained = each * error.repeats * error.gain
    if error.amplifier and error.jump >= _STEEP:
        explained = max(explained, error.amplifier.result.relative)
    return explained >= _EXPLAINED * min(error.relative, 1)
