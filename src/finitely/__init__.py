"""Numerical safety for tensor programs. Importing this loads no framework and no Numba."""

from finitely.errors import NonFiniteError
from finitely.scans import all_finite, check, has_inf, has_nan, summarize

__all__ = ["NonFiniteError", "all_finite", "check", "has_inf", "has_nan", "summarize"]
