"""What a framework must provide for the ops. All else is written once, in this package."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from finitely._kernels.backends import Array, Objective
from finitely._kernels.namespace import Namespace
from finitely._ops.row_ops import RowOp


class FrontEnd(Protocol):
    """A module with these names. `op` and `name` are for error messages.

    It may also have `mean_cross_entropy`, with the arguments of `cross_entropy`: a quicker way to
    the mean over labels without weights. That returns None for a call that does not suit it.
    """

    xp: Namespace

    def without_autocast(self) -> AbstractContextManager[Any]: ...

    def dense(self, op: str, name: str, x: Array) -> Array:
        """`x`, or an error if it is sparse, masked or the like."""

    def operand(self, op: str, name: str, value: Any, like: Array) -> Array:
        """`value` as an array, or an error if it is of another framework or device than `like`."""

    def check_out(self, op: str, out: Any, x: Array) -> None:
        """Raise if `out` cannot receive a result of `x`. The caller checks its shape and dtype."""

    def name_of_dtype(self, dtype: Any) -> str:
        """For the argument `dtype=`."""

    def autocast_widens(self, x: Array) -> bool:
        """Whether the framework's own softmax would now give a float32 result for a half type."""

    def needs_gradient(self, *arrays: Array) -> bool: ...

    # These run the kernels, with autograd. Their arguments are checked, and `axis` is not negative.

    def row_op(self, op: RowOp, x: Array, axis: int) -> Array:
        """If the op reduces, the result has the working type."""

    def row_op_into(self, op: RowOp, x: Array, axis: int, out: Array) -> None: ...

    def cross_entropy(self, logits: Array, objective: Objective, axis: int) -> tuple[Array, Array]:
        """Each row's loss and logsumexp."""

    def log_prob_and_entropy(
        self, logits: Array, objective: Objective, axis: int, scale: float
    ) -> tuple[Array, Array]:
        """Of `logits * scale`."""
