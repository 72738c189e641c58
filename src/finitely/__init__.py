"""Numerical safety for tensor programs. Importing this loads no framework and no Numba."""

from finitely.errors import NonFiniteError

__all__ = ["NonFiniteError"]
