"""Compares the arguments of two calls."""

from __future__ import annotations

from typing import Any, NamedTuple

from finitely._diff.values import Call

# Paddle keeps a number such as the learning rate in float32.
SAME = 2e-7


class Differing(NamedTuple):
    name: str
    a: Any
    b: Any
    gap: float  # relative; 1 unless both are numbers


def differing(a: Call, b: Call, tolerance: float = 0.0) -> list[Differing]:
    """Of those that both have. None leaves the value to the op, so it differs from nothing."""
    if a.arguments == b.arguments:
        return []
    found = []
    for name, theirs in a.arguments.items():
        ours = b.arguments.get(name)
        if name == "decoupled_weight_decay" and not a.arguments.get("weight_decay"):
            continue
        if name.startswith("argument ") and a.op != b.op:  # known only by its position
            continue
        if None not in (theirs, ours) and (gap := _gap(theirs, ours, max(tolerance, SAME))):
            found.append(Differing(name, theirs, ours, gap))
    return found


def _gap(a: Any, b: Any, tolerance: float) -> float:
    if type(a) is type(b) is tuple and len(a) == len(b):
        return max((_gap(x, y, tolerance) for x, y in zip(a, b, strict=True)), default=0.0)
    if a == b:
        return 0.0
    if float in (type(a), type(b)) and isinstance(a, int | float) and isinstance(b, int | float):
        gap = abs(a - b) / max(abs(a), abs(b))
        return gap if gap > tolerance else 0.0
    return 1.0
