"""The exception that finitely raises for a harmful value."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from finitely.report.finding import Finding


class NonFiniteError(ArithmeticError):
    """A NaN or Inf did harm. Under the guard, `finding` says where it was born."""

    __module__ = "finitely"

    def __init__(self, message: str, finding: Finding | None = None) -> None:
        super().__init__(message)
        self.finding = finding
