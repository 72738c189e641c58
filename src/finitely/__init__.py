"""Numerical safety for tensor programs. Importing this loads no framework and no Numba."""

from finitely.auditing import audit
from finitely.errors import NonFiniteError
from finitely.guarding import guard
from finitely.ops import cross_entropy, log_softmax, logsumexp, softmax
from finitely.scans import all_finite, check, has_inf, has_nan, summarize
from finitely.sharding import parallel_cross_entropy
from finitely.watching import watch

__all__ = [
    "NonFiniteError",
    "all_finite",
    "audit",
    "check",
    "cross_entropy",
    "guard",
    "has_inf",
    "has_nan",
    "log_softmax",
    "logsumexp",
    "parallel_cross_entropy",
    "softmax",
    "summarize",
    "watch",
]
