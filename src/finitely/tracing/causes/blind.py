"""What can be said of a birth from the op alone, when its operands are gone."""

from __future__ import annotations

from finitely.kernels.formats import NAN
from finitely.report import words
from finitely.tracing.calls import Call, Flow
from finitely.tracing.causes.arithmetic import DIVISIONS, DOMAINS
from finitely.tracing.causes.gradients import POLES
from finitely.tracing.causes.scene import Explanation
from finitely.tracing.trails import Situation

_LOOK_CLOSER = (
    "The operands were not kept. To see them, run this step again with --immediate, or with "
    "deferred=False."
)


def explain_blind(
    call: Call, at: Situation, kinds: int, dtype: str, from_mask: bool
) -> Explanation:
    op, usually = words.familiar(at.op), ""
    if from_mask:
        usually = (
            "a row is masked from end to end" if "softmax" in op else "it meets 0 or another Inf"
        )
    elif at.phase == "backward" and op in POLES:
        usually = "the slope is not finite at an operand"
    elif call.family in DOMAINS:
        usually = "an operand is at the edge of its domain, or beyond"
    elif call.family in (*DIVISIONS, "reciprocal", "addcdiv"):
        usually = "a divisor is 0"
    elif not kinds & NAN:
        usually = f"a value does not fit in {dtype}"
    elif call.flow is Flow.REDUCE or call.is_loss:
        usually = "there are too few elements to average"
    operands = "an operand with a written Inf" if from_mask else "finite operands"
    subject = f"The gradient of {op}" if at.phase == "backward" else op
    made = f"{subject} made {words.kinds(kinds)} from {operands}"
    return Explanation(
        "other", f"{made}{usually and f', as it does when {usually}'}. {_LOOK_CLOSER}"
    )
