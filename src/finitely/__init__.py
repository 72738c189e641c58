"""Numerical safety for tensor programs. Importing this loads no NumPy, Numba or framework."""

from finitely._audit import audit
from finitely._core.errors import NonFiniteError
from finitely._core.summary import Summary
from finitely._diff import Diff, diff, record
from finitely._guard import notebooks as _notebooks
from finitely._guard.api import Guard, guard
from finitely._guard.magic import load_ipython_extension as load_ipython_extension
from finitely._ops.api import cross_entropy, log_prob_and_entropy, log_softmax, logsumexp, softmax
from finitely._ops.scans import all_finite, check, has_inf, has_nan, summarize
from finitely._ops.sharding import parallel_cross_entropy
from finitely._report.audits import AuditReport
from finitely._report.finding import Finding
from finitely._watch import watch

__all__ = [
    "AuditReport",
    "Diff",
    "Finding",
    "Guard",
    "NonFiniteError",
    "Summary",
    "all_finite",
    "audit",
    "check",
    "cross_entropy",
    "diff",
    "guard",
    "has_inf",
    "has_nan",
    "log_prob_and_entropy",
    "log_softmax",
    "logsumexp",
    "parallel_cross_entropy",
    "record",
    "softmax",
    "summarize",
    "watch",
]

# Tracebacks, `help` and pickles then use the public names, which stay valid when files move.
for _type in (AuditReport, Diff, Finding, Guard, NonFiniteError, Summary):
    _type.__module__ = __name__

if (_shell := _notebooks.shell()) is not None:
    load_ipython_extension(_shell)
