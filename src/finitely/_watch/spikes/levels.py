"""The loss and the gradient norm of one call, over all ranks."""

from __future__ import annotations

import math
from typing import NamedTuple

from finitely._watch.adapter import Adapter, Number
from finitely._watch.symptoms import Checker, Loss


class Levels(NamedTuple):
    """Of mean losses, without a loss scale. Only `names` and `squares` differ among ranks."""

    loss: float  # the highest of any rank, or 0 if there is none
    position: int  # of that rank in its group
    norm: float  # of the gradients so far in the accumulation window
    names: tuple[str, ...]
    squares: list[float]  # of this rank's gradients
    unit: float  # what a sum of `squares` over the ranks is multiplied by, to give a squared norm
    share: float  # the weight that this call's loss has in its step


def measure(
    adapter: Adapter,
    checker: Checker,
    loss: Loss,
    share: Number,
    earlier: float,
    with_buffers: bool = True,
) -> Levels | None:
    """In place of `Checker.any_bad`, and None if that is true.

    `earlier` is the sum of the shares of the window's earlier calls.
    """
    gradients = adapter.gradients()
    scanned, known = (
        checker.beside_gradients(loss) if with_buffers else (loss.tensors, bool(loss.kinds))
    )
    numbers = [loss.tensors[0] if loss.tensors else loss.number, share, adapter.scale_in_place()]
    tensors = list(gradients.values())
    squares, rows = adapter.ranks.measure(tensors, scanned, known, numbers)
    flags, totals, losses, shares, scales = zip(*rows, strict=True)
    total = sum(totals)
    # A sum of finite values may overflow, so only the scan can say that one is bad.
    if any(flags) or (not math.isfinite(total) and adapter.ranks.any_bad(tensors, False)):
        return None
    means = [one / part if part > 0 else 0.0 for one, part in zip(losses, shares, strict=True)]
    highest, mean_share = max(means), sum(shares) / len(shares)
    divisor = scales[0] * (earlier + mean_share)
    copies = 1 if len(rows) == 1 or adapter.is_sharded() else len(rows)
    unit = 1 / divisor / divisor / copies if divisor > 0 else 0.0
    norm = math.sqrt(total * unit) if unit else 0.0
    return Levels(highest, means.index(highest), norm, tuple(gradients), squares, unit, mean_share)


def by_module(levels: Levels) -> dict[str, float]:
    """This rank's part of each module's squared gradient norm."""
    found: dict[str, float] = {}
    for name, square in zip(levels.names, levels.squares, strict=True):
        module = name.rpartition(".")[0] or name.removesuffix(" (unreduced)")
        found[module] = found.get(module, 0.0) + square * levels.unit
    return found
