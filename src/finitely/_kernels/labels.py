"""The check of class indices, and its error."""

from collections.abc import Sequence

import numpy as np

from finitely._kernels.backends import Array, Objective
from finitely._kernels.namespace import Namespace


def target_error(
    value: int, position: Sequence[int], classes: int, ignore_index: int, op: str = "cross_entropy"
) -> IndexError:
    return IndexError(
        f"{op}: a target must be from 0 to {classes - 1}, or ignore_index "
        f"({ignore_index}), got {value} at {list(position)}"
    )


def check_labels(xp: Namespace, objective: Objective, op: str = "cross_entropy") -> None:
    """Raise for the first label that is out of range. This reads one flag from the device."""
    target: Array = objective.target
    labels, classes, ignored = target.reshape([-1]), objective.class_count, objective.ignore_index
    bad = (labels != ignored) & ((labels < 0) | (labels >= classes))
    if xp.any(bad, 0).tolist()[0]:
        row = bad.tolist().index(True)
        position = [int(i) for i in np.unravel_index(row, tuple(target.shape))]
        raise target_error(labels[row].tolist(), position, classes, ignored, op)
