"""Paddle's tensors, layers and optimizers, as tracing asks about them."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from finitely._core.formats import NON_FINITE
from finitely._core.nests import parts_finder
from finitely._guard.context import OpContext, Step
from finitely._guard.events import GuardedThread
from finitely._guard.framework import Array, Region, Survey
from finitely._guard.module_trees import walk
from finitely._guard.provenance.bad_elements import non_finite
from finitely._guard.sites import FRAMEWORK, PLUMBING, roles
from finitely.paddle import _buffers as buffers
from finitely.paddle import _internals
from finitely.paddle import _scans as scans
from finitely.paddle._guard.spelling import SPELLING
from finitely.paddle._guard.threads import Unobserved, thread_state

_PADDLE = os.path.dirname(paddle.__file__) + os.sep
roles.declare(_PADDLE, FRAMEWORK)
for _path in "base autograd framework tensor utils nn/functional nn/layer/layers.py".split():  # noqa: SIM905
    roles.declare(_PADDLE + os.path.normpath(_path), PLUMBING)

MAX_STORAGES = 2048
_NO_STEP = Step()

parts = parts_finder(Tensor, scans.dense_parts)


def key(tensor: Tensor) -> int:
    return tensor.data_ptr() - _internals.byte_offset(tensor)  # type: ignore[no-any-return]


def is_float(tensor: Tensor) -> bool:
    return tensor.dtype in scans.FLOAT_PATTERNS


class _Storage:
    """Paddle shows no object that lives as long as a tensor's memory, so this stands in for one.

    A record ends when an op's fresh output gets its address, or when it is the longest unused.
    """


_storages: OrderedDict[int, _Storage] = OrderedDict()
_storages_lock = threading.Lock()


def region(tensor: Tensor) -> Region:
    address, item = key(tensor), tensor.element_size()
    with _storages_lock:
        storage = _storages.setdefault(address, _Storage())
        _storages.move_to_end(address)
        if len(_storages) > MAX_STORAGES:
            _storages.popitem(last=False)
    capacity, strides = _internals.storage_bytes(tensor) // item, tuple(tensor.strides)
    whole = buffers.size(tensor) >= capacity and (tensor.is_contiguous() or 0 not in strides)
    offset = _internals.byte_offset(tensor) // item
    return Region(storage, address, capacity, item, offset, tuple(tensor.shape), strides, whole)


# `leaf.grad` is a new object each time, and the rules know a bad gradient by its identity.
_pinned: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}


def pin_gradient(leaf: Tensor) -> None:
    if (held := gradient(leaf)) is not None:
        number = id(leaf)
        _pinned[number] = weakref.ref(leaf, lambda _: _pinned.pop(number, None)), held


def unpin_gradient(leaf: Tensor) -> None:
    _pinned.pop(id(leaf), None)


def gradient(leaf: Tensor) -> Tensor | None:
    found = _internals.gradient(leaf)
    if found is not None and (entry := _pinned.get(id(leaf))):
        same = [part.data_ptr() for part in parts([entry[1], found])]
        return entry[1] if len(set(same)) == 1 else found
    return found


def position(thread: GuardedThread | None) -> OpContext:
    """Where the thread is now. `op` is empty outside a backward node."""
    op, step, site, node = "", _NO_STEP, thread_state.site_of(sys._getframe(1)), thread_state.node
    if node is not None and node.is_traced_whole:
        return OpContext(node.op, node.site, node.scope, "backward", step)
    if node is not None and not node.recomputes:  # within a hand-written backward
        inner = site.user or site.inner
        return OpContext(node.op, node.site._replace(inner=inner), node.scope, "backward", step)
    if thread_state.graph is not None and node is None:  # a hook of the user's
        return OpContext(op, site, thread_state.scope, "backward", step)
    phase = "optimizer" if thread and thread.in_step else "forward"
    return OpContext(op, site, thread_state.scope, phase, step)


def op_context(op: str, step: Step, at: OpContext) -> OpContext:
    return OpContext(at.op or op, at.site, at.scope, at.phase, step)


class _Stream:
    """Paddle's ops go to one stream of each device, unless a script asks otherwise."""

    def __init__(self, place: Any) -> None:
        self._place, self.device_name = place, str(place)

    def entered(self) -> AbstractContextManager[object]:
        return nullcontext()

    def wait(self) -> None:
        paddle.zeros([1], "int32", device=self._place).numpy()


_streams: dict[str, _Stream] = {}


def _whole_storage(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided(
        [_internals.storage_bytes(tensor) // tensor.element_size()], [1], 0
    )


class Paddle:
    spelling = SPELLING
    parts = staticmethod(parts)
    kinds = staticmethod(scans.kinds_in_place)
    is_float = staticmethod(is_float)
    is_on_host = staticmethod(buffers.on_host)
    values = staticmethod(buffers.as_array)
    key = staticmethod(key)
    region = staticmethod(region)
    gradient = staticmethod(gradient)
    parameters_of = staticmethod(_internals.parameters_of)
    hyperparameters = staticmethod(_internals.hyperparameters)
    optimizer_state = staticmethod(_internals.optimizer_state)
    dtype_name = staticmethod(buffers.dtype_name)
    storage_bytes = staticmethod(_internals.storage_bytes)
    is_grad_enabled = staticmethod(paddle.is_grad_enabled)
    position = staticmethod(position)
    op_context = staticmethod(op_context)
    unobserved = Unobserved

    def any_bad(self, tensors: Sequence[Tensor]) -> bool:
        return any(scans.kinds_in_place(tensor, NON_FINITE) for tensor in tensors)

    def is_scalar(self, value: object) -> bool:
        return isinstance(value, Tensor) and all(length == 1 for length in value.shape)

    def kinds_of_each(self, tensors: Sequence[Tensor]) -> list[int]:
        return scans.kinds_of_each(tensors)

    def thread(self) -> GuardedThread | None:
        return thread_state.thread

    def stream(self, tensor: Tensor) -> _Stream:
        return _streams.setdefault(str(tensor.place), _Stream(tensor.place))

    def is_capturing(self) -> bool:
        return False

    def alias(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def bytes_kept_by(self, tensor: Tensor) -> int:
        return 0 if isinstance(tensor, _internals.Parameter) else _internals.storage_bytes(tensor)

    def copy_storage(self, tensor: Tensor) -> Callable[[Tensor], Tensor]:
        copy = _whole_storage(tensor).clone()

        def view(original: Tensor) -> Tensor:
            block = copy if copy.dtype == original.dtype else copy.view(original.dtype)
            offset = _internals.byte_offset(original) // original.element_size()
            return _internals.strided_view(block, original.shape, original.strides, offset)

        return view

    def fingerprint(self, tensor: Tensor) -> Tensor:
        whole = _whole_storage(tensor)
        return (whole != whole).sum()

    def bad_along(self, tensor: Tensor, nan_only: bool, axes: Sequence[int]) -> Array:
        """On the host, with a copy of it all."""
        array = buffers.as_array(tensor)
        mask = np.isnan(array) if nan_only else non_finite(array, NON_FINITE)
        return np.asarray(mask.any(axis=tuple(axes), keepdims=True))

    def has_masked_row(self, tensor: Tensor) -> bool:
        """On the host, with a copy of it all."""
        return bool((buffers.as_array(tensor) == -np.inf).all(-1).any())

    def survey(
        self, tensor: Tensor, nan_only: bool, besides: Sequence[Tensor], height: int, width: int
    ) -> Survey:
        mask = self.bad_along(tensor, nan_only, ())
        for other in besides:
            mask = mask & np.isfinite(buffers.as_array(other))
        matrix = mask.reshape(-1, mask.shape[-1])
        bands = np.logical_or.reduceat(matrix, range(0, len(matrix), height))
        cells = np.logical_or.reduceat(bands, range(0, matrix.shape[1], width), axis=1)
        samples = np.asarray(mask.reshape(len(mask), -1).any(axis=1))
        return Survey(int(np.count_nonzero(mask)), int(np.argmax(mask)), samples, cells)

    def weakly(self, tensor: Tensor) -> Callable[[], Tensor | None]:
        return weakref.ref(tensor)

    def host_copy(self, value: Any, room: int) -> Tensor | None:
        if type(value) is not Tensor or not (value.is_dense() and parts(value)):
            return None
        fits = buffers.size(value) * value.element_size() <= room
        return value.detach().clone().cpu() if fits else None

    def is_trainable(self, parameter: Tensor) -> bool:
        return not parameter.stop_gradient

    def learning_rates(self, optimizer: Any) -> list[float]:
        return [optimizer.get_lr()] if hasattr(optimizer, "get_lr") else []

    def module_state(self, module: Any) -> Iterator[tuple[str, bool, Tensor]]:
        members = walk(module, paddle.nn.Layer.named_children)
        for path, layer, _ in members:
            for name, parameter in layer.named_parameters(path, include_sublayers=False):
                yield name, not _internals.is_statistic(name), parameter
        for path, layer, _ in members:
            for name, buffer in layer.named_buffers(path, include_sublayers=False):
                yield name, False, buffer

    def peak(self, tensors: Sequence[Tensor]) -> float:
        summaries = [scans.summarize(part) for part in parts(tensors) if is_float(part)]
        ends = [abs(end) for one in summaries for end in (one.min, one.max) if end is not None]
        return max(ends, default=float("nan"))

    def rank(self) -> int:
        return int(paddle.distributed.get_rank())
