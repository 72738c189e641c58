"""Works out each result's `Error` from those of its operands."""

from __future__ import annotations

import math
from dataclasses import replace

from finitely._core.limits import LIMITS, is_narrow, wider
from finitely._guard.context import OpContext
from finitely._guard.families import names
from finitely._precision.differences import Difference, Sample, out_of_range
from finitely._precision.errors import (
    CANCELLING,
    CONVERGED,
    FEW,
    JUMP,
    MOSTLY,
    SUBTRACTING,
    Error,
    Event,
    Output,
    place_of,
)

_TYPICAL_ROUNDING = 0.43  # of the largest, as a root mean square
_STALLS, _STALLED_ERROR = 8, 0.02
_MAX_PLACES = 1 << 14
# These add their operands, or put them side by side. So absolute errors carry over.
_ADDITIVE = names("add sub rsub subtract lerp cat stack where copy index_put slice_scatter")
_UPDATING = names("add sub mul lerp addcmul addcdiv")
# With these, a residual or a difference is made into one number to look at.
_SUMMING_UP = names("div add maximum cat stack")


def has_jumped(output: Output, far: bool = False) -> bool:
    """Whether the error is well above both what the operands bring and what rounding adds."""
    expected = _expected(output)
    return output.difference.relative > (max(2 * JUMP * expected, 1e-4) if far else JUMP * expected)


def with_range_loss(output: Output, real: Sample, shadow: Sample) -> Output:
    """Sets `own`, if most of the error is new, and of values beyond the dtype's range."""
    difference, limits = output.difference, LIMITS[output.dtype]
    is_near = difference.peak > limits.largest or difference.size < limits.least_normal
    if not is_near or difference.relative < 2 * _expected(output):
        return output
    kind, error = out_of_range(real, shadow, output.dtype)
    return output._replace(own=(kind, error)) if 2 * error >= difference.error else output


class Blame:
    def __init__(self) -> None:
        self._largest: dict[object, float] = {}  # of the values that each place has made

    def error_of(self, output: Output) -> Error:
        difference = output.difference
        cut = max((one.cut for one in output.operands), default=0)
        parent, weight = _main_operand(output)
        if not difference.error:
            if parent is not None and not difference.size:  # a sample of a sparse tensor
                return replace(parent, cut=cut)
            return Error(difference, cut=cut)
        if difference.elements == 1:  # a loss has no jump until it has converged
            self._has_converged(output.context(), difference)
        error = _blamed(output, parent, weight)
        error.cut = cut
        error.was_ruined |= difference.relative >= MOSTLY
        floor = LIMITS[output.dtype].unit * output.rounds
        jump = difference.relative / max(parent.relative if parent else 0, floor, 1e-300)
        if jump >= JUMP and (output.own is None or output.own[0] == "inner"):
            event = _event(output, parent, "rounding")
            error.is_noise |= self._is_noise(event, output, error)
            if parent is not None and error.loss is parent.loss:
                error.gain *= jump
                if jump > error.jump:
                    error.amplifier, error.jump, error.is_summary = event, jump, True
        return error

    def _is_noise(self, event: Event, output: Output, error: Error) -> bool:
        return (
            self._has_converged(event.at, output.difference)
            or _is_zero(event, output, error)
            # One shadow may lack an error that the other has, though the real values share it.
            or (output.family in SUBTRACTING and len({one.cut for one in output.operands}) > 1)
        )

    def _has_converged(self, at: OpContext, difference: Difference) -> bool:
        if len(self._largest) > _MAX_PLACES:
            self._largest.clear()
        place, size = place_of(at), max(difference.size, difference.real_size)
        largest = self._largest[place] = max(self._largest.get(place, 0), size)
        return size * CONVERGED < largest


def _blamed(output: Output, parent: Error | None, weight: float) -> Error:
    """On this op, or on the one that its main operand's error is blamed on."""
    difference = output.difference
    kind, own = output.own or ("rounding", _own_rounding(output, parent))
    if parent is None or parent.loss is None:
        return Error(difference, _event(output, None, kind), share=1.0)
    stalls = parent.stalls + 1 if _is_stalled(output, parent) else 0
    if stalls >= _STALLS and difference.relative > _STALLED_ERROR and not parent.amplifier:
        kind, own = "stalling", difference.error
    own = min(own / difference.error, 1.0)
    share = parent.share * weight * math.sqrt(1 - own * own)
    is_repeat = parent.loss.family == output.family and (
        place_of(parent.loss.at) == place_of(output.context())
    )
    repeats = parent.repeats + is_repeat
    # Of equal roundings the last is blamed, as it is nearest to what follows.
    if own >= 0.7 * share:
        loss = _event(output, parent, kind)
        return Error(difference, loss, own, repeats=repeats if is_repeat else 1, stalls=stalls)
    error = replace(parent, difference=difference, share=share, repeats=repeats, stalls=stalls)
    if parent.amplifier is not None:  # it counts only for as much of its jump as is left
        left = difference.relative / max(parent.amplifier.operand.relative, 1e-300)
        error.jump, error.gain = min(parent.jump, left), min(parent.gain, left)
        if error.jump < JUMP:
            error.amplifier, error.jump, error.gain = None, 1.0, 1.0
        error.is_summary &= len(output.operands) < 2 or output.family in _SUMMING_UP
    return error


def _event(output: Output, parent: Error | None, kind: str) -> Event:
    operand = parent.difference if parent else Difference()
    facts = output.family, output.dtype, output.difference, operand, kind, output.in_autocast
    return Event(output.context(), *facts)


def _expected(output: Output) -> float:
    parent = _main_operand(output)[0]
    return max(parent.relative if parent else 0, LIMITS[output.dtype].unit)


def _main_operand(output: Output) -> tuple[Error | None, float]:
    """The operand that brings the most error, and its share of what they all bring."""
    operands = [one for one in output.operands if one.loss is not None]
    if len(operands) < 2:
        return (operands[0], 1.0) if operands else (None, 0.0)
    if output.family in _ADDITIVE:
        brought = [(one.difference.error, one) for one in operands]
    else:
        # One with far more error than the result, such as a bias of noise, did not give it.
        near = [one for one in operands if one.relative < 30 * output.difference.relative]
        brought = [(one.relative, one) for one in near or operands]
    most, main = max(brought, key=lambda pair: pair[0])
    return main, most / (math.hypot(*(error for error, _ in brought)) or 1)


def _own_rounding(output: Output, parent: Error | None) -> float:
    difference = output.difference
    is_unchanged = parent and math.isclose(parent.relative, difference.relative, rel_tol=1e-6)
    if is_unchanged or not output.rounds:
        return 0.0
    return _TYPICAL_ROUNDING * LIMITS[output.dtype].unit * difference.size


def _is_stalled(output: Output, parent: Error) -> bool:
    after, before = output.difference, parent.difference
    is_update = output.family in _UPDATING and after.elements == before.elements
    return is_update and 2 * abs(after.real_size - before.real_size) < abs(after.size - before.size)


def _is_zero(event: Event, output: Output, error: Error) -> bool:
    """Whether all that the shadow holds is its own rounding error."""
    difference, dtype = output.difference, error.loss.dtype if error.loss else output.dtype
    unit, wide_unit = LIMITS[dtype].unit, LIMITS[wider(dtype)].unit
    operand = max((one.difference.size for one in output.operands), default=0)
    if output.family not in CANCELLING:  # as in sin(pi), or the least of some distances
        return 1e4 * difference.size < difference.real_size < 0.01 * operand
    if not difference.real_size:
        return difference.size < 100 * wide_unit * operand
    if is_narrow(dtype):  # a gradient is a long sum, which float32 rounds often
        ratio = 0.03 if event.at.phase == "backward" else 1e-3
    else:
        ratio = (30 if difference.elements >= FEW else 300) * wide_unit / unit
    return difference.size < ratio * difference.real_size
