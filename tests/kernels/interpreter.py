"""Makes Triton's interpreter quicker, and as inexact as a GPU.

Triton compiles float32 `exp2` to `ex2.approx.ftz` and division to `div.full`. Each may be wrong by
two last places, and the first flushes subnormal results to 0. NumPy does neither.
"""

import dataclasses

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from finitely._kernels.triton import pieces


def _nudged(exact, operand):
    """Up to one more last place than rounding costs, and the same for the same operand."""
    if exact.dtype != np.float32:
        return exact
    noise = (operand.view(np.uint32) * np.uint32(2654435761) >> 16).astype(np.int32) % 3 - 1
    is_inexact = np.isfinite(exact) & (exact != 0) & (exact != 1)
    return np.where(is_inexact, (exact.view(np.int32) + noise).view(np.float32), exact)


def _exp2(x):
    result = _nudged(np.exp2(x), x)
    return np.where(result < np.finfo(x.dtype).smallest_normal, x.dtype.type(0), result)


def approximate_arithmetic(monkeypatch):
    def exp2(x):
        return interpreter_builder.unary_op(x, _exp2)

    def divide(x, y):
        return interpreter_builder.binary_op(x, y, lambda x, y: _nudged(x / y, x / y))

    monkeypatch.setattr(interpreter_builder, "create_exp2", exp2)
    monkeypatch.setattr(interpreter_builder, "create_fdiv", divide)


def skip_needless_work(monkeypatch):
    """A launch patches the language for its kernel. Doing so again at each call of a helper, and
    making overflow checks that only debug mode looks at, is most of the interpreter's time.
    And it runs one program at a time, so a piece of a row would wait in vain for the others."""
    monkeypatch.setattr(pieces, "_PATIENCE", tl.constexpr(1))
    call, seen = InterpretedFunction.__call__, set()

    def call_as_patched(function, *arguments, **options):
        module = function.fn.__module__
        if module.startswith("finitely") or module in seen:
            return function.rewrite()(*arguments, **options)
        seen.add(module)
        return call(function, *arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "__call__", call_as_patched)
    unchecked = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", unchecked)
