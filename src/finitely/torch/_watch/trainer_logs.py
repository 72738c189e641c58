"""Keeps skipped steps out of the losses that the Trainer of `transformers` logs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

PREFIX = "finitely/"


def counts_to_log(before: Mapping[str, int], counts: Mapping[str, int]) -> dict[str, int]:
    """With those from `before` a resume. A run that had nothing to count logs nothing."""
    totals = {PREFIX + name: before.get(PREFIX + name, 0) + n for name, n in counts.items()}
    return totals if any(totals.values()) else {}


class TrainerLogs:
    """The Trainer adds up what `training_step` returns, and divides by the number of steps.

    So a skipped step is made to add up to zero, and the quotient is corrected when it is logged.
    """

    def __init__(self, history: Sequence[Mapping[str, Any]]) -> None:
        counted = (entry for entry in reversed(history) if f"{PREFIX}spikes" in entry)
        self._before: Mapping[str, Any] = next(counted, {})
        self._added: list[Tensor] = []  # by the calls of this step
        self._last_was_skipped = False
        # The numbers of steps, by whether they were skipped.
        self._since_log: Counter[bool] = Counter()
        self._in_all: Counter[bool] = Counter()

    def to_add(self, loss: Tensor, skipped: bool) -> Tensor:
        if not skipped:
            self._added.append(loss)
            return loss
        added, self._added = self._added, []
        return torch.zeros_like(loss) - sum(added)

    def step_ended(self, skipped: bool) -> None:
        self._added, self._last_was_skipped = [], skipped
        self._since_log[skipped] += 1
        self._in_all[skipped] += 1

    def correct(self, logs: dict[str, Any], counts: Mapping[str, int]) -> None:
        """In place: the Trainer returns the last of these dicts as its metrics."""
        if "loss" in logs and "learning_rate" in logs:
            steps, self._since_log = self._since_log, Counter()
            if steps[True]:
                logs["loss"] = _mean_of_applied(logs["loss"], steps)
                if not steps[False]:
                    del logs["loss"]
            if self._last_was_skipped:  # it is the norm of the last step alone
                logs.pop("grad_norm", None)
        elif "train_loss" in logs:
            if self._in_all[True]:
                logs["train_loss"] = _mean_of_applied(logs["train_loss"], self._in_all)
        else:
            return
        logs.update(counts_to_log(self._before, counts))


def _mean_of_applied(mean: float, steps: Counter[bool]) -> float:
    return mean * steps.total() / steps[False] if steps[False] else math.nan
