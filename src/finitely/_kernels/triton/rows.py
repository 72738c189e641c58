"""The online pass that all the ops share: a row's maximum, and the sum of the other terms.

Its state is the maximum so far, the total of the terms below it, and the number of ties with it.
The maximum's own 1 stays out of the total, where it would round the small terms away.
"""

import triton
import triton.language as tl

from finitely._kernels.triton.numbers import INF, add, exp_of

# Terms are added at 2**40 times their size: many subnormal ones can make a normal sum, and the
# GPU's exp flushes each of them to 0. So a term is made as the square of its root.
_BOOST = tl.constexpr(2.0**40)


@triton.jit
def no_columns(zero):
    return zero - INF, (zero, zero), zero


@triton.jit
def _root(x, top, scale):
    """Of exp(x - top). A `scale` that is not None multiplies the difference."""
    return exp_of(x - top if scale is None else (x - top) * scale, 0.5)


@triton.jit
def relative(x, top):
    """exp(x - top), and 1 where both are -Inf, as at the masked start of a row."""
    return tl.where(x == top, 1.0, exp_of(x - top, 1.0))


@triton.jit
def absorb(state, x, scale):
    """The state after one more block. Lanes that hold no class must be -Inf."""
    old_top, others, ties = state
    # A NaN never becomes the maximum, whatever `tl.max` makes of it. It makes `others` NaN.
    block_top = tl.max(x, 1, keep_dims=True)
    rises = block_top > old_top
    top = tl.where(rises, block_top, old_top)

    fall = _root(old_top, top, scale)
    fallen = (others[0] + ties * _BOOST) * fall * fall
    others = tl.where(rises, fallen, others[0]), tl.where(rises, 0.0, others[1])

    tie, root = x == top, _root(x, top, scale)
    others = add(others, tl.sum(tl.where(tie, 0.0, root * _BOOST * root), 1, keep_dims=True))
    ties = tl.where(rises, 0.0, ties) + tl.sum(tie.to(x.dtype), 1, keep_dims=True)
    return top, others, ties


@triton.jit
def partial(state):
    """As three numbers, for `merged`."""
    return state[0], state[1][0], state[2]


@triton.jit
def merged(tops, others, ties, scale):
    """The state of a row as scalars, from the `partial` states of its pieces."""
    top = tl.max(tops)
    is_top, fall = tops == top, _root(tops, top, scale)
    total = tl.sum(tl.where(is_top, others, (others + ties * _BOOST) * fall * fall))
    return top, (total, total * 0.0), tl.sum(tl.where(is_top, ties, 0.0))


@triton.jit
def maximum_and_rest(state):
    top, others, ties = state
    return top, others[0] * (1.0 / _BOOST) + (ties - 1.0)


@triton.jit
def nan_unless_finite(top, value):
    """A row with +Inf, or with only -Inf, has no probabilities: then `top - top` is NaN."""
    return value + (top - top)
