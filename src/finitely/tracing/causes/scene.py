"""What is known at a birth, in the form that causes ask about it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from finitely.report import words
from finitely.report.finding import Fix
from finitely.tracing import expressions
from finitely.tracing.calls import Call
from finitely.tracing.expressions import Expression
from finitely.tracing.framework import Array
from finitely.tracing.trails import Birth, Situation


class Explanation(NamedTuple):
    cause: str
    reason: str
    fix: Fix | None = None
    safe_rewrite: Fix | None = None


@dataclass
class Scene:
    call: Call
    at: Situation
    operands: Sequence[Array | None]  # None where the op overwrote the values
    result: Array
    born: Array
    parents: Sequence[Birth]

    @property
    def op(self) -> str:
        return words.familiar(self.at.op)

    @cached_property
    def first(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(np.argmax(self.born), self.born.shape)))

    @cached_property
    def outcome(self) -> complex:
        return scalar(self.result[self.first])

    @cached_property
    def met(self) -> list[complex | None]:
        """Each operand's value at the first new element, where it has one there."""
        return [self._at_first(values) for values in self.operands]

    @property
    def dtype(self) -> str:
        return self.result.dtype.name

    @property
    def limit(self) -> float:
        import ml_dtypes  # slow to import, and few runs get here

        return float(ml_dtypes.finfo(self.result.dtype).max)

    @property
    def epsilon(self) -> str:
        """A small number that this dtype can tell from 0, and whose reciprocal it can hold."""
        return "1e-4" if self.dtype == "float16" else "1e-6"

    def extent(self, noun: str = "element") -> str:
        """Such as ` in 3 of 512 elements, first at [7, 12]`; nothing for a scalar."""
        return extent(self.born, noun)

    def expression(self, *names: str, operands: int = 1) -> Expression | None:
        """The user's expression, if it calls one of `names` itself."""
        if self.at.phase == "backward" and self.op not in names:
            return None
        found = expressions.parse(expressions.source_at(self.at.site.user))
        return found if found and found.name in names and len(found.operands) >= operands else None

    def rewrite(self, names: Sequence[str], position: int, template: str, advice: str) -> Fix:
        """`advice`, with the code for it if the user's line calls the op."""
        found = self.expression(*names, operands=position + 1)
        return found.with_operand(position, template, advice) if found else Fix(advice)

    def _at_first(self, values: Array | None) -> complex | None:
        if values is None:
            return None
        try:
            return scalar(np.broadcast_to(values, self.born.shape)[self.first])
        except ValueError:
            return None


def scalar(value: np.generic | Array) -> complex:
    return complex(value) if np.iscomplexobj(value) else float(value)


def extent(mask: Array, noun: str = "element") -> str:
    if mask.size <= 1:
        return ""
    count = int(np.count_nonzero(mask))
    first = words.index(np.unravel_index(np.argmax(mask), mask.shape))
    share = f"{count:,} of {words.counted(mask.size, noun)}"
    return f" in {share}, {'at' if count == 1 else 'first at'} {first}"


def largest(values: Array) -> str:
    """The finite value of greatest magnitude, and its index."""
    if not values.size:
        return "nothing"
    magnitudes = np.abs(values if values.itemsize > 2 else values.astype(np.float32))
    position = np.unravel_index(
        np.argmax(np.where(np.isfinite(magnitudes), magnitudes, 0)), values.shape
    )
    at = f" at {words.index(position)}" if values.size > 1 else ""
    return words.number(scalar(values[position])) + at
