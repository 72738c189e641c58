"""Causes in plain arithmetic: a function outside its domain, and the indeterminate forms."""

from __future__ import annotations

import ast
import cmath
import math

from finitely.report.finding import Fix
from finitely.report.words import number
from finitely.tracing import expressions
from finitely.tracing.calls import Flow
from finitely.tracing.causes.scene import Explanation, Scene

LOGS = ("log", "log2", "log10")
DIVISIONS = ("div", "divide", "true_divide")

# The lowest and highest operand of each function.
DOMAINS = {
    **dict.fromkeys((*LOGS, "sqrt", "rsqrt"), (0.0, math.inf)),
    **dict.fromkeys(
        ("acos", "asin", "atanh", "arccos", "arcsin", "arctanh", "erfinv"), (-1.0, 1.0)
    ),
    **dict.fromkeys(("logit", "ndtri"), (0.0, 1.0)),
    "log1p": (-1.0, math.inf),
    "acosh": (1.0, math.inf),
}
# The position of the divisor among the operands.
_DIVISORS = {
    **dict.fromkeys((*DIVISIONS, "floor_divide", "remainder", "fmod"), 1),
    "reciprocal": 0,
    "addcdiv": 2,
}
# Further out than this is not rounding or noise, and a clamp would hide a real fault.
_NEAR = 0.05


def clamp_into_domain(scene: Scene, name: str) -> Fix:
    low, high = DOMAINS[name]
    margin = {"float16": "1e-3", "bfloat16": "1e-2"}.get(scene.dtype, "1e-6")
    lowest = f"{low:g} + {margin}" if low else scene.epsilon
    bounds = f"min={lowest}" if high == math.inf else f"{lowest}, {high:g} - {margin}"
    advice = f"Keep the operand of {name} inside its domain, where its slope is finite too."
    return scene.rewrite([name], 0, f"{{}}.clamp({bounds})", advice)


def log_of_zero(scene: Scene) -> Explanation | None:
    name = scene.call.family
    if name not in LOGS or scene.met[0] != 0:
        return None
    reason = f"{name}(0) is -Inf, and the operand is 0{scene.extent()}."
    fix = clamp_into_domain(scene, name)
    whole = scene.expression("log")
    inner = whole and expressions.parse(whole.operand(0))
    if whole and inner and inner.name == "softmax" and isinstance(inner.tree, ast.Call):
        before, _, after = inner.text.rpartition("softmax(")
        advice = "softmax rounds a small probability to 0; log_softmax keeps its logarithm."
        fix = Fix(advice, whole.text, f"{before}log_softmax({after}")
    return Explanation("log-of-zero", reason, fix, fix)


def outside_domain(scene: Scene) -> Explanation | None:
    name = scene.call.family
    if name not in DOMAINS or not isinstance(value := scene.met[0], float):
        return None
    low, high = DOMAINS[name]
    if low < value < high:
        return None
    if value in (low, high):
        rule = f"{name} is infinite at {number(value)}"
    elif high == math.inf:
        rule = f"{name} is not defined below {low:g}"
    else:
        rule = f"{name} is defined only from {low:g} to {high:g}"
    if scene.born.size == 1:
        reason = f"{rule}, and the operand is {number(value)}."
    else:
        reason = f"{rule}. That fails{scene.extent()}, where the operand is {number(value)}."
    clamp = clamp_into_domain(scene, name)
    return Explanation(
        "domain", reason, clamp if low - _NEAR <= value <= high + _NEAR else None, clamp
    )


def fractional_power(scene: Scene) -> Explanation | None:
    if scene.call.family not in ("pow", "float_power") or len(scene.met) < 2:
        return None
    base, power = scene.met[:2]
    if not (isinstance(base, float) and isinstance(power, float)):
        return None
    if base == 0 and power < 0:
        cause, rule = "division-by-zero", "A negative power of 0 is infinite"
    elif base < 0 and not power.is_integer():
        cause, rule = "domain", "A negative number has no fractional power"
    else:
        return None
    reason = f"{rule}: ({number(base)}) ** {number(power)}{scene.extent()}."
    clamp = scene.rewrite(["pow"], 0, f"{{}}.clamp(min={scene.epsilon})", "Keep the base above 0.")
    return Explanation(cause, reason, clamp if base >= -_NEAR else None, clamp)


def offset_divisor(scene: Scene) -> Fix:
    advice = "Keep the divisor away from 0, or leave out the cases where it is 0."
    if scene.call.operands[-1].tensor is None and scene.at.phase != "backward":
        return Fix(advice)
    if scene.expression("reciprocal"):
        return scene.rewrite(["reciprocal"], 0, f"{{}} + {scene.epsilon}", advice)
    return scene.rewrite(DIVISIONS, 1, f"{{}} + {scene.epsilon}", advice)


def division_by_zero(scene: Scene) -> Explanation | None:
    position = _DIVISORS.get(scene.call.family)
    if position is None or position >= len(scene.met) or scene.met[position] != 0:
        return None
    written = scene.expression(*DIVISIONS, operands=2)
    divisor = f"`{written.operand(1)}`" if written else "the divisor"
    dividend = scene.met[position - 1] if position else 1.0
    fix = offset_divisor(scene)
    if dividend == 0 or (dividend is None and cmath.isnan(scene.outcome)):
        both = f"`{written.operand(0)}` and {divisor} are both" if written else "both operands are"
        return Explanation(
            "zero-over-zero", f"0 / 0 is NaN, and {both} 0{scene.extent()}.", fix, fix
        )
    top = "x" if dividend is None or not position else number(dividend)
    reason = f"{top} / 0 is {number(scene.outcome)}, and {divisor} is 0{scene.extent()}."
    return Explanation("division-by-zero", reason, fix, fix)


def zero_times_infinity(scene: Scene) -> Explanation | None:
    if scene.call.flow is Flow.MATMUL and scene.parents:
        reason = (
            f"An operand of {scene.op} holds Inf. A matrix product multiplies it by 0 or adds it "
            f"to its opposite, which gives NaN{scene.extent()}."
        )
        return Explanation("zero-times-infinity", reason)
    factors = scene.met[-2:]
    if scene.call.family not in ("mul", "addcmul") or not cmath.isnan(scene.outcome):
        return None
    infinite = [n for n, value in enumerate(factors) if value is not None and cmath.isinf(value)]
    if not infinite:
        return None
    position = infinite[0]
    reason = f"0 × {number(factors[position] or 0)} is NaN, and the two meet{scene.extent()}."
    written = scene.expression("mul", operands=2)
    if scene.call.operands[-2:][position].tensor is not None:
        advice = "Take the infinities out before the product; they should count for nothing."
        fix = scene.rewrite(["mul"], position, "{}.nan_to_num(posinf=0, neginf=0)", advice)
    else:
        fix = Fix("Write the infinities with masked_fill or where, not by multiplying a mask.")
        if written:
            mask = 1 if "inf" in written.operand(0).lower() else 0
            fix = written.replaced(
                f"{{{mask}}}.masked_fill({{{mask}}} != 0, {{{1 - mask}}})", fix.advice
            )
    return Explanation("zero-times-infinity", reason, fix)


def infinity_minus_infinity(scene: Scene) -> Explanation | None:
    if not scene.parents or not cmath.isnan(scene.outcome):
        return None
    infinite = [value for value in scene.met if value is not None and cmath.isinf(value)]
    signs = {"add": "+", "sub": "-", "rsub": "-", "div": "/"}
    if scene.call.family in signs and len(infinite) == 2:
        left, right = map(number, infinite)
        form = f"{left} {signs[scene.call.family]} {f'({right})' if right[0] == '-' else right}"
        reason = f"{form} is NaN, and the two meet{scene.extent()}."
    elif scene.call.flow in (Flow.REDUCE, Flow.ROWS):
        reason = f"The operand holds Inf, so {scene.op} computes Inf - Inf{scene.extent()}."
    else:
        return None
    advice = "Mask with a large finite number, such as finfo(dtype).min, in place of Inf."
    return Explanation("infinity-minus-infinity", reason, Fix(advice))
