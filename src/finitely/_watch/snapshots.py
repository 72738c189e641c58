"""What a call may change, and a replay must start from: inputs, buffers and random state."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from finitely._guard.framework import Array
from finitely._watch import nests
from finitely._watch.adapter import Adapter, SavedBuffers


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copy(self, adapter: Adapter) -> Inputs:
        memo: dict[int, Any] = {}  # an object that is passed twice stays one object
        args = [nests.copied(value, adapter.tensors, memo) for value in self.args]
        kwargs = {n: nests.copied(value, adapter.tensors, memo) for n, value in self.kwargs.items()}
        return Inputs(tuple(args), kwargs)


class _NumpyStates:
    """NumPy copies its state word by word, which takes longer than all else on a small step."""

    _SIZE = 624 * 4 + 4  # the words of MT19937, and the position in them

    def __init__(self) -> None:
        self._last: tuple[bytes, Any] = b"", None

    def now(self) -> Any:
        generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(generator) is not np.random.MT19937:
            return np.random.get_state(legacy=False)
        words = ctypes.string_at(generator.ctypes.state_address, self._SIZE)
        known, state = self._last
        if words != known or state["has_gauss"]:  # a spare normal is used without a new word
            state = np.random.get_state(legacy=False)
            self._last = words, state
        return state

    def forget(self) -> None:
        self._last = b"", None


_numpy_states = _NumpyStates()


class RandomState(NamedTuple):
    python: tuple[Any, ...]
    numpy: Any
    framework: dict[str, Array]

    @classmethod
    def now(cls, adapter: Adapter) -> RandomState:
        return cls(random.getstate(), _numpy_states.now(), adapter.random_state())

    def restore(self, adapter: Adapter) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        adapter.set_random_state(self.framework)


class Snapshot(NamedTuple):
    buffers: SavedBuffers
    random: RandomState

    @classmethod
    def now(cls, adapter: Adapter) -> Snapshot:
        return cls(adapter.save_buffers(), RandomState.now(adapter))

    def restore(self, adapter: Adapter) -> None:
        self.buffers.restore()
        self.random.restore(adapter)


@contextmanager
def preserving_state(adapter: Adapter) -> Iterator[None]:
    """Afterwards the buffers and the random state are as they were."""
    _numpy_states.forget()  # `set_state` may have brought a spare normal back
    present = Snapshot.now(adapter)
    try:
        yield
    finally:
        present.restore(adapter)
