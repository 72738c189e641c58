"""The basic ops of a framework, for the code that is shared by all frameworks.

Beyond these, that code uses only what all frameworks spell alike: arithmetic, comparison and
bitwise operators, `abs`, basic slicing, `shape`, `ndim`, `dtype`, `reshape`, `sum()`, `tolist` and
iteration. Slicing, and reshaping a contiguous array, must give views.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from finitely._core import frameworks
from finitely._kernels.backends import Array


class Namespace(Protocol):
    """A module with these functions. None of them waits for the device.

    NumPy's has only those that `_ops` needs for a forward pass.
    """

    def exp(self, x: Array, /) -> Array: ...
    def expm1(self, x: Array, /) -> Array: ...
    def square(self, x: Array, /) -> Array: ...
    def log1p(self, x: Array, /) -> Array: ...
    def tanh(self, x: Array, /) -> Array: ...
    def isnan(self, x: Array, /) -> Array: ...
    def where(self, condition: Array, x: Array | float, y: Array | float, /) -> Array: ...
    def at_least(self, x: Array, low: int, /) -> Array: ...
    def unsqueeze(self, x: Array, axis: int, /) -> Array: ...
    def size(self, x: Array, /) -> int: ...
    def stack(self, arrays: list[Array] | tuple[Array, ...], /) -> Array: ...
    def concat(self, arrays: list[Array] | tuple[Array, ...], /) -> Array: ...

    # A reduction keeps its axis, with length 1. `max` and `min` are never given a NaN.
    def sum(self, x: Array, axis: int, /) -> Array: ...
    def max(self, x: Array, axis: int, /) -> Array: ...
    def min(self, x: Array, axis: int, /) -> Array: ...
    def any(self, x: Array, axis: int, /) -> Array: ...

    def count(self, mask: Array, like: Array, /) -> Array:
        """How many are true, as a scalar that does not change the dtype of `like` in a division."""

    def masked_sum(self, x: Array, mask: Array, /) -> Array:
        """`x[mask].sum()`."""

    def scale(self, x: Array, factor: float, divisor: Array, /) -> Array:
        """`x * factor / divisor`, for a scalar `divisor`."""

    def take(self, x: Array, indices: Array, /) -> Array:
        """`x[indices]`, for a 1-d `x`. An index out of range is moved to the nearest end."""

    def arange(self, start: int, stop: int, like: Array, /) -> Array:
        """Of int64, on the device of `like`."""

    def full(self, shape: Sequence[int], value: float, dtype: str, like: Array, /) -> Array: ...
    def cast(self, x: Array, dtype: str, /) -> Array: ...

    def as_int32(self, x: Array, /) -> Array:
        """The bits of a contiguous 1-d array. A float64 gives two elements."""

    def write(self, out: Array, values: Array | float, /) -> None:
        """Broadcast and cast `values` into the view `out`."""

    def dtype_name(self, x: Array, /) -> str:
        """As in `formats.FORMATS`, such as "bfloat16"."""

    def on_host(self, x: Array, /) -> bool: ...

    def device_of(self, x: Array, /) -> AbstractContextManager[Any]:
        """Makes the device of `x` the current one."""


def namespace_of(array: Array) -> Namespace:
    kind: type = type(array)
    namespace: Namespace | None = frameworks.load_for_array(kind, "namespace")
    if namespace is None:
        known = " or ".join(frameworks.that_do("namespace"))
        raise TypeError(f"expected a tensor of {known}, got {kind.__name__}")
    return namespace


def working_type(xp: Namespace, x: Array) -> str:
    return "float64" if xp.dtype_name(x) == "float64" else "float32"


def widen(xp: Namespace, x: Array) -> Array:
    return xp.cast(x, working_type(xp, x))
