"""How large a relative error rounding alone may give a value, from that of its operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from finitely._core.limits import LIMITS
from finitely._diff import families
from finitely._diff.graph import Graph, is_float
from finitely._diff.sketches import HIGH, LOW
from finitely._diff.values import COPY, MARKS, NO_SKETCH, STATE, VIEW, WEIGHT, Value

# A kernel in one of these types sums in it too, in an order of its own.
_WHOLE_OP = {"float32": 5e-7, "complex64": 5e-7, "float64": 1e-14, "complex128": 1e-14}
_TF32 = 4e-4
_OF_STATE = 2e-5  # a kernel may work out 1 - 0.999 in float32
_LEAST_GAIN = 0.1  # of an average; a part of each error is common to all elements


class Expected(NamedTuple):
    brought: float  # by the operands, as it is
    likely: float
    safe: float  # no op is taken to shrink an error
    linear: float  # the same, without the amplification of exponentials
    is_discrete: bool = False  # it may have flipped
    kink: float = 0.0  # what flips within the op may add


def exactly(error: float) -> Expected:
    return Expected(error, error, error, error)


def either(a: Expected, b: Expected) -> Expected:
    return Expected._make(map(max, a, b))


def unit(value: Value, rms: float) -> float:
    """The typical error of one op in the value's type."""
    if value.call.computes_in:
        return _TF32
    if value.dtype in _WHOLE_OP or value.dtype not in LIMITS:
        return _WHOLE_OP.get(value.dtype, 0.0)
    limits = LIMITS[value.dtype]
    return limits.unit / 2 * max(1, limits.least_normal / rms if rms else 1)


def expected(graph: Graph, index: int, noises: Sequence[float]) -> Expected:
    """`noises` are the errors of the value's sources."""
    value, family = graph.values[index], graph.families[index]
    brought, kind = max(noises, default=0.0), value.call.kind
    if kind in MARKS:
        return exactly(brought)
    own = max(unit(value, graph.rms(index)), _OF_STATE * (kind == STATE))
    if kind in (COPY, VIEW, WEIGHT) and value.sources:
        old = graph.values[value.sources[0]]
        if kind == VIEW or is_float(value) or not is_float(old):
            error = math.hypot(brought, own if value.dtype != old.dtype else 0)
            return Expected(brought, error, error, error)
    floats = [n for n, s in zip(noises, value.sources, strict=True) if is_float(graph.values[s])]
    if floats and (family in families.STEPS or not is_float(value)):
        error = max(brought, math.sqrt(max(floats)))
        return Expected(brought, error, error, error, any(floats))
    likely, safe = 0.0, brought
    for noise, source in zip(noises, value.sources, strict=True):
        if noise:
            amplified = noise * _gain(graph, index, source)
            likely, safe = max(likely, amplified), max(safe, amplified / 2)
    linear = brought if family in families.EXPONENTIAL else safe
    likely, safe, linear = (min(math.hypot(one, own), 2.0) for one in (likely, safe, linear))
    return Expected(brought, likely, safe, linear, kink=_kink(graph, index, brought))


def _kink(graph: Graph, index: int, noise: float) -> float:
    """The gradient of relu is all or nothing for an element that rounding has moved past 0."""
    if not (noise and families.has_kink(graph.families[index])):
        return 0.0
    return 3 * max(math.sqrt(noise), 1 / math.sqrt(graph.sizes[index]))


def _gain(graph: Graph, index: int, source: int) -> float:
    """The factor from an operand's relative error to the result's."""
    value, family, rms = graph.values[index], graph.families[index], graph.rms(index) + 1e-300
    shrinks = graph.sizes[source] / max(graph.sizes[index], 1)
    if not (is_float(graph.values[source]) and graph.norms[index]) or value.sketch == NO_SKETCH:
        return 1.0
    if family in families.ADDITIVE:
        alpha = value.call.arguments.get("alpha", 1) if source != value.sources[0] else 1
        return graph.rms(source) / rms * (abs(alpha) if isinstance(alpha, int | float) else 1)
    if family in families.EXPONENTIAL:
        return max(graph.rms(source), 1.0)
    if family in families.LOGARITHMS:
        return 1 / rms
    if family == "matmul" and len(value.sources) >= 2:
        x, y = value.sources[-2:] if value.call.family != "linear" else value.sources[:2]
        length = (graph.values[x].shape or (1,))[-1]
        natural = graph.rms(x) * graph.rms(y) * math.sqrt(length)
        return max(natural / rms, _LEAST_GAIN) if source in (x, y) else 1.0
    is_summed_gradient = value.context.phase == "backward" and source == value.sources[0]
    if shrinks > 1 and (family in families.SUMS | families.MEANS or is_summed_gradient):
        power = -0.5 if family in families.MEANS else 0.5
        return max(graph.rms(source) * math.pow(shrinks, power) / rms, _LEAST_GAIN)
    if "loss" in family and shrinks > 1:
        return max(graph.rms(source) / math.sqrt(rms * shrinks), _LEAST_GAIN)
    subtracts_mean = "norm" in family or family in ("var", "std", "var_mean")
    if subtracts_mean and graph.sketch_of[source] != NO_SKETCH:
        low, high = graph.sketch(source)["measures"][[LOW, HIGH]].tolist()
        return max(4 * graph.rms(source) / (high - low), 1.0) if high > low else 1.0
    return 1.0
