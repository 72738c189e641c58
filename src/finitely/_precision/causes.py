"""Says why digits were lost, and what to do about it."""

from __future__ import annotations

from finitely._core.limits import LIMITS, is_narrow, wider
from finitely._guard.explanation import Explanation
from finitely._guard.families import names
from finitely._precision.drifts import Movement
from finitely._precision.errors import CANCELLING, SUBTRACTING, Error, Event, Output
from finitely._report import words
from finitely._report.finding import Fix

_SOLVERS = names("""
    linalg_solve_ex linalg_solve linalg_inv_ex linalg_inv linalg_cholesky_ex linalg_cholesky
    cholesky_solve cholesky_inverse linalg_solve_triangular linalg_det linalg_slogdet
""")
_FLUSHED = 0.05
_SCALE_LOSS = (
    "Scale the loss before the backward pass, as torch.amp.GradScaler does. Or use bfloat16, which "
    "has the range of float32."
)
KEEP_WEIGHTS = (
    "Keep the parameters in float32, and run the forward pass under torch.autocast. Or use an "
    "optimizer with Kahan summation or stochastic rounding."
)


def origin_of(error: Error) -> Event:
    """The op whose line a fix changes.

    That is the op that rounded. But in float32 the usual cure for a cancellation or an
    ill-conditioned system is another formula.
    """
    loss, amplifier = error.loss, error.amplifier
    assert loss is not None
    if amplifier is None or loss.kind != "rounding" or is_narrow(loss.dtype):
        return loss
    is_entry = not loss.operand.elements and loss.family in ("to", "tensor")
    return amplifier if amplifier.family in SUBTRACTING | _SOLVERS and not is_entry else loss


def explain(error: Error) -> Explanation:
    loss, amplifier = error.loss, error.amplifier
    assert loss is not None
    origin = origin_of(error)
    cause, reason, advice = _rounding(loss, amplifier) if origin is loss else _formula(loss, origin)
    if amplifier is not None and origin is loss:
        reason += f" {_op_at(amplifier)} {amplification(amplifier)}."
    return Explanation(cause, reason, Fix(advice))


def amplification(event: Event) -> str:
    before, after = event.operand, event.result
    grown = f"an error of {words.error(before.relative)} into one of {words.error(after.relative)}"
    if event.family in CANCELLING and after.size * 2 < before.size:
        sizes = f"{words.magnitude(before.size)} down to {words.magnitude(after.size)}"
        return f"cancels values of about {sizes}, and so turns {grown}"
    return f"turns {grown}"


def merged(output: Output, distinct: int, left: int, peak: float) -> Explanation:
    reason = f"{distinct:,} distinct integers become {left:,}. They {_reach(peak, output.dtype)}."
    advice = _keep_integers(output.dtype, output.in_autocast)
    return Explanation("merged-values", reason, Fix(advice))


def lost_updates(dtype: str, movement: Movement, updates: int, is_weight: bool) -> Explanation:
    size, each = words.magnitude(movement.size), words.magnitude(movement.wanted / updates)
    apart = words.magnitude(LIMITS[dtype].spacing(movement.size))
    reason = (
        f"An update is about {each}, and the values are about {size}, where {dtype} values are "
        f"{apart} apart."
    )
    if movement.unmoved:
        unmoved = words.percent(movement.unmoved)
        reason += f" After {updates:,} updates, {unmoved} of them have not moved at all."
    advice = KEEP_WEIGHTS if is_weight and is_narrow(dtype) else _keep_sum(dtype)
    return Explanation("lost-updates", reason, Fix(advice))


def lost_decay(dtype: str, share: float, updates: int) -> Explanation:
    reason = (
        f"Each decay is {words.error(share / updates)}, and {dtype} rounds away a change of up to "
        f"{words.error(LIMITS[dtype].unit)}. So {updates:,} of them have done next to nothing."
    )
    advice = f"Keep the parameters in {wider(dtype)}. Or round them once, after the whole update."
    return Explanation("lost-decay", reason, Fix(advice))


def wrong_kernel(op: str, dtype: str, real: float, exact: float, judge: str) -> Explanation:
    reason = (
        f"It gives {words.number(real)} where {judge} gives {words.number(exact)} for the same "
        "operands. Their rounding does not explain that."
    )
    advice = (
        f"Give {words.familiar(op)} its operands in {wider(dtype)}. If it is still wrong, the "
        "fault is within the kernel: use another implementation."
    )
    return Explanation("wrong-kernel", reason, Fix(advice))


def _rounding(loss: Event, amplifier: Event | None) -> tuple[str, str, str]:
    """The cause, the reason and the advice."""
    result, dtype, wide = loss.result, loss.dtype, wider(loss.dtype)
    limits, peak = LIMITS[dtype], words.magnitude(result.peak)
    in_wide = _compute_in(wide, loss, amplifier)
    if loss.kind in ("overflow", "saturation"):
        became = "became Inf" if loss.kind == "overflow" else "were cut to that"
        largest = words.magnitude(limits.largest)
        reason = f"Values reach {peak}. {dtype} holds at most {largest}, so the larger {became}."
        rescale = "Choose the scale from the largest value of each tensor, as it is now."
        return loss.kind, reason, rescale if dtype.startswith("float8") else in_wide
    if loss.kind == "underflow" or (result.flushed > _FLUSHED and loss.family not in CANCELLING):
        reason = (
            f"Values are about {words.magnitude(result.size)}, and {dtype} has nothing between 0 "
            f"and {words.magnitude(limits.spacing(0))}. {words.percent(result.flushed)} became 0."
        )
        if loss.at.phase == "backward" and dtype == "float16":
            return "underflow", reason, _SCALE_LOSS
        return "underflow", reason, f"{in_wide} Or scale the values up, or keep their logarithms."
    reach = _reach(result.peak, dtype)
    if loss.kind == "merging":
        advice = in_wide if loss.family == "cumsum" else _keep_integers(dtype, loss.in_autocast)
        return "merged-values", f"Distinct values become one. They {reach}.", advice
    if loss.kind == "stalling":
        reason = f"The sums {reach}. What is added is too small to change them."
        return "lost-updates", reason, _keep_sum(dtype)
    if loss.kind == "inner":
        reason = f"The op's own arithmetic gives an error of {words.error(result.relative)}."
        if loss.family in _SOLVERS:
            return "ill-conditioned", reason, _solve_in(wide)
        return "rounding", reason, in_wide
    if amplifier is not None and amplifier.family == "log" and loss.family in SUBTRACTING:
        return "rounding", f"Values {reach}.", f"For log(1 + x), use log1p(x). {in_wide}"
    return "rounding", f"Values {reach}.", in_wide


def _formula(loss: Event, amplifier: Event) -> tuple[str, str, str]:
    grown = amplification(amplifier)
    if amplifier.family in _SOLVERS:
        reason = f"The matrix is ill-conditioned: the op {grown}."
        return "ill-conditioned", reason, _solve_in(wider(loss.dtype))
    reason = f"It {grown}."
    advice = (
        "Rearrange the formula, so that it does not subtract values that are nearly equal: centre "
        "the data first, or take a larger step. Or compute both sides in float64."
    )
    return "cancellation", reason, "For exp(x) - 1, use expm1(x)." if _is_exp(loss) else advice


def _is_exp(loss: Event) -> bool:
    return loss.family == "exp" and abs(loss.result.size - 1) < 0.01


def _compute_in(wide: str, loss: Event, amplifier: Event | None) -> str:
    place = loss.at.site.place()
    lines = "this line"
    if amplifier is not None and amplifier.at.site.place() != place:
        lines += f", and its result as far as {_op_at(amplifier)},"
    if loss.in_autocast and is_narrow(loss.dtype):
        return f"Compute {lines} in {wide}, under torch.autocast(..., enabled=False)."
    if loss.family in ("to", "tensor") and loss.at.phase != "backward":
        return f"Keep these values in {wide}."
    return f"Compute {lines} in {wide}, from operands in {wide}."


def _solve_in(wide: str) -> str:
    return (
        f"Build the matrix and solve in {wide}. For least squares, give the design matrix itself "
        "to torch.linalg.lstsq."
    )


def _keep_integers(dtype: str, in_autocast: bool) -> str:
    if in_autocast and is_narrow(dtype):
        return "Compute this line in float32, under torch.autocast(..., enabled=False)."
    return (
        f"Keep these values in integers, or in {wider(dtype)}. For times and positions, subtract "
        "the first one before you convert them."
    )


def _keep_sum(dtype: str) -> str:
    return f"Keep the tensor that is updated in {wider(dtype)}, or if it counts, in an integer."


def _reach(peak: float, dtype: str) -> str:
    apart = words.magnitude(LIMITS[dtype].spacing(peak))
    return f"reach {words.magnitude(peak)}, where {dtype} values are {apart} apart"


def _op_at(event: Event) -> str:
    place = event.at.site.library_place() or event.at.site.place()
    backward = "'s backward" if event.at.phase == "backward" else ""
    return f"{words.familiar(event.at.op)}{backward} at {words.short(place.file, place.line)}"
