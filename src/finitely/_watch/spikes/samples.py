"""Estimates each sample's part in the loss and in the gradients, from hooks on one replay."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from finitely._guard.framework import Array, Tensor
from finitely._watch import nests
from finitely._watch.adapter import Adapter
from finitely._watch.snapshots import Inputs

_STANDS_OUT = 4  # times the median sample


class Culprits(NamedTuple):
    """The samples that stand out on one rank."""

    samples: list[int]  # the largest first
    size: int  # of the batch, or 0 if its samples could not be told apart
    subject: str = ""  # what they stand out in
    share: float = 0.0  # of that, together
    weight: float = 0.0  # to compare ranks by


class SampleMeter:
    """Samples lie along the first axis, in the arguments and in the modules' outputs.

    A sample's part in the loss is the output nearest to the loss times its gradient. For
    cross-entropy that is the sample's loss less its entropy. If these fall short of the loss, a
    target is far off, and the squared gradient is used, which a squared error is proportional to.

    Its part in a module's gradient is the norm of its input times the norm of its output's
    gradient, as it is in a linear layer.
    """

    def __init__(self, adapter: Adapter, inputs: Inputs) -> None:
        self._adapter, self._tensors = adapter, adapter.tensors
        leaves = nests.leaves(inputs, "", adapter.tensors, set())
        sizes = Counter(leaf.shape[0] for _, leaf in leaves if len(getattr(leaf, "shape", ())))
        self._size: int = max(sizes, key=sizes.__getitem__, default=0)
        self._in_output, self._in_error, self._in_gradients = np.zeros((3, self._size))
        self._latest: tuple[object, Tensor] | None = None  # a token, and the last output's values
        self._followed_forward = False

    @contextmanager
    def measuring(self) -> Iterator[None]:
        owners = {name.rpartition(".")[0] for name in self._adapter.parameters()}
        with ExitStack() as stack:
            for prefix, module in self._adapter.modules() if self._size else ():
                hook = self._weighted if prefix[:-1] in owners else self._unweighted
                stack.callback(self._adapter.after_forward(module, hook))
            yield
        self._latest = None

    def culprits(self, loss: float | None) -> Culprits:
        """`loss` is that of the backward pass, or None if only the gradients jumped."""
        scores = {}
        if loss is not None:
            scores["loss"] = self._in_output if self._in_output.sum() > loss / 2 else self._in_error
        scores["gradients"] = np.sqrt(self._in_gradients)
        for subject, score in scores.items():
            if self._size > 1 and np.isfinite(score).all():
                middle = np.sort(score)[(self._size - 1) // 2]
                least = max(_STANDS_OUT * middle, score.max() / 10)
                found = [int(n) for n in np.argsort(-score) if score[n] > least]
                if (weight := float(score[found].sum())) > score.sum() / 2:
                    return Culprits(found, self._size, subject, float(weight / score.sum()), weight)
        was_seen = self._size == 1 or any(score.any() for score in scores.values())
        return Culprits([], self._size * was_seen)

    def _weighted(self, module: Any, args: Any, output: Any) -> None:
        if (output := self._batch_in(output)) is not None:
            given = self._batch_in(args)
            self._follow(output, 1.0 if given is None else self._tensors.dots(given, given))

    def _unweighted(self, module: Any, args: Any, output: Any) -> None:
        if (output := self._batch_in(output)) is not None:
            self._follow(output, None)

    def _follow(self, output: Tensor, input_squares: Array | float | None) -> None:
        token = object()

        def arrived(gradient: Tensor) -> None:
            if input_squares is not None:
                self._in_gradients += input_squares * self._tensors.dots(gradient, gradient)
            if self._latest is not None and self._latest[0] is token:
                self._in_output += self._tensors.dots(gradient, self._latest[1])
                self._in_error += self._tensors.dots(gradient, gradient)

        if self._tensors.on_gradient(output, arrived):
            # Checkpointing runs modules again in the backward pass, and those are not the last.
            is_again = self._adapter.is_in_backward()
            self._followed_forward |= not is_again
            if not (is_again and self._followed_forward):
                self._latest = token, output

    def _batch_in(self, value: Any) -> Tensor | None:
        if isinstance(value, tuple | list) and value:
            value = value[0]
        is_batch = self._tensors.is_dense_float(value) and tuple(value.shape[:1]) == (self._size,)
        return value if is_batch else None
