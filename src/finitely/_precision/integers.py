"""The rules for integers: distinct ones that become one, and those that rounding error decides."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from finitely._core.limits import LIMITS, wider
from finitely._guard.context import OpContext
from finitely._guard.families import names
from finitely._guard.session import Session
from finitely._precision import causes, findings
from finitely._precision.differences import Sample, compare
from finitely._precision.errors import FEW, MOSTLY, Error, Output
from finitely._report import words

# These give floats, but in steps. A near tie that flips would look like a large error.
STEPPING = names("""
    round floor ceil trunc fix floor_divide sign sgn heaviside
    fake_quantize_per_tensor_affine_cachemask
    fake_quantize_per_tensor_affine_cachemask_tensor_qparams fused_moving_avg_obs_fq_helper
    fake_quantize_per_channel_affine_cachemask fake_quantize_learnable_per_tensor_affine
    fake_quantize_learnable_per_channel_affine
""")
RANKING = names("argmax argmin max min topk sort argsort kthvalue")
COMPARING = names("eq ne gt ge lt le isin bucketize searchsorted")
_MERGED, _FLIPPED, _MISPLACED = 0.1, 0.25, 0.01


def may_be_labels(values: Sample) -> bool:
    """Whether a first sample looks like ids, times or positions."""
    return are_integers(values) or _is_ordered(values)


def are_integers(values: Sample) -> bool:
    return bool((values == np.rint(values)).all())


def _is_ordered(values: Sample) -> bool:
    steps = np.diff(values)
    against = min(np.count_nonzero(steps > 0), np.count_nonzero(steps < 0))
    return bool(against * 2 * FEW < np.count_nonzero(steps))


class IntegerRule:
    def __init__(self, session: Session) -> None:
        self._session, self._reporter = session, session.checker.reporter

    def entered(self, real: Sample, exact: Sample, output: Output) -> bool:
        """Values have entered a float type. Returns whether they may be told apart no more.

        The samples are neighbours, in order. Measurements, such as sound, may merge without harm.
        Times and positions are told from them by their order, and ids by their large offset.
        """
        if not np.isfinite(real).all() or (real == exact).all():
            return False
        distinct, left = len(np.unique(exact)), len(np.unique(real))
        have_merged = distinct >= FEW and left <= distinct * (1 - _MERGED)
        if not are_integers(exact):
            return have_merged and _is_ordered(exact)
        difference = compare(real, exact)
        if have_merged and (_is_ordered(exact) or difference.error > 0.1 * difference.spread):
            share, dtype, at = 1 - left / distinct, output.dtype, output.context()
            summary = f"Distinct values become one as they enter {dtype}{self._reporter.when(at)}"
            damage = findings.Damage("merged", at, summary, f"{words.percent(share)} merged", share)
            explanation = causes.merged(output, distinct, left, difference.peak)
            self._reporter.deliver(findings.of_op(self._session, at, dtype, explanation, damage))
        return True

    def decided(
        self,
        family: str,
        operand: Error,
        is_index: bool,
        is_whole: bool,
        samples: Callable[[], tuple[Sample, Sample] | None],
        context: Callable[[], OpContext],
    ) -> None:
        """An op has made integers or booleans of `operand`. `samples` also decides by the shadow.

        Near ties flip in any run, so a flip counts only if the operand is ruined, or if its true
        values are integers, as `is_whole` says.
        """
        loss, difference = operand.loss, operand.difference
        if loss is None or operand.is_noise or not difference.is_finite:
            return
        is_merged, is_ruined = is_whole or loss.kind == "merging", operand.relative >= MOSTLY
        if family in RANKING:  # a common offset does not change the order
            noise = 1e3 * LIMITS[wider(loss.dtype)].unit * difference.size
            is_ruined = difference.error >= MOSTLY * difference.spread > noise
        is_index &= family == "to"
        if not (is_ruined or is_merged or is_index) or (pair := samples()) is None:
            return
        real, true = pair
        flips = np.count_nonzero(real != true)
        share = flips / max(int(np.logical_or(real, true).sum()), 1)
        outside = np.count_nonzero((real > true.max()) | (real < true.min()))
        at, op = context(), words.familiar(context().op)
        if flips >= FEW and (is_ruined or is_merged) and share >= _FLIPPED:
            summary = f"Rounding error decides {words.percent(share)} of the results of {op}"
            detail = f"{flips:,} differ from those in higher precision"
        elif is_index and outside >= max(FEW, _MISPLACED * real.size):
            share, ends = outside / real.size, f"{true.min():.0f} to {true.max():.0f}"
            summary = f"Rounding error takes {words.percent(share)} of the indices out of range"
            detail = f"they reach {np.abs(real).max():.0f}, and in higher precision are {ends}"
        else:
            return
        damage = findings.Damage("result", at, summary + self._reporter.when(at), detail, share)
        self._reporter.deliver(findings.of_error(self._session, operand, damage))
