"""Paddle's subclass of `finitely._watch.adapter.Adapter`."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer
from paddle.optimizer import Optimizer

from finitely._core.patching import Function
from finitely._guard.framework import Array
from finitely._watch import adapter
from finitely.paddle import _buffers, _internals
from finitely.paddle import _scans as scans
from finitely.paddle._watch.ranks import Ranks
from finitely.paddle._watch.tensors import Tensors, overwrite


class Adapter(adapter.Adapter):
    framework = "paddle"
    model_type, optimizer_type, scaler_type = Layer, Optimizer, paddle.amp.AmpScaler
    keeping_updates = "Keep the parameters in float32, and run the forward pass under auto_cast."

    parameters_of = staticmethod(_internals.parameters_of)
    optimizer_state = staticmethod(_internals.optimizer_state)

    def __init__(
        self, models: Sequence[Any], optimizers: Sequence[Any], scaler: Any, group: Any
    ) -> None:
        super().__init__(models, optimizers, scaler)
        self.models = list(map(_internals.unwrapped, models))
        self.tensors, self.ranks = Tensors(), Ranks(models, group)
        self._scaler = scaler if scaler is not None and scaler.is_enable() else None
        self._gradients: dict[str, Tensor] = {}

    def model_parameters(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, layer in self.modules():
            for name, parameter in layer.named_parameters(include_sublayers=False):
                yield prefix + name, parameter

    def is_weight(self, name: str, parameter: Tensor) -> bool:
        return not _internals.is_statistic(name)

    def own_buffers(self, module: Layer) -> list[tuple[str, Tensor]]:
        buffers = _internals.buffers_and_statistics(module)
        return [(name, buffer) for name, buffer in buffers if scans.dense_parts(buffer)]

    def gradients(self) -> dict[str, Tensor]:
        """Paddle wraps a gradient anew on each read. Here the same memory is the same object."""
        found = ((name, _internals.gradient(p)) for name, p in self.parameters().items())
        self._gradients = {
            name: old if _is_same(old := self._gradients.get(name), gradient) else gradient
            for name, gradient in found
            if gradient is not None and _internals.has_memory(gradient)
        }
        return dict(self._gradients)

    def save_buffers(self) -> adapter.SavedBuffers:
        copies = {name: buffer.detach().clone() for name, buffer in self.buffers().items()}

        def restore() -> None:
            for name, buffer in self.buffers().items():  # a layer may have replaced one
                if name in copies:
                    overwrite(buffer, copies[name])

        return adapter.SavedBuffers(copies, restore)

    def random_state(self) -> dict[str, Array]:
        states = {device: _internals.random_state(device) for device in _devices()}
        return {
            device: np.frombuffer(json.dumps(state).encode(), np.uint8)
            for device, state in states.items()
        }

    def set_random_state(self, state: Mapping[str, Array]) -> None:
        for device in _devices() & state.keys():
            _internals.set_random_state(device, json.loads(state[device].tobytes()))

    def autocast_modes(self) -> dict[str, Any]:
        return {"auto_cast": _internals.auto_cast_options()}

    def autocasts(self, modes: Mapping[str, Any]) -> Iterator[AbstractContextManager[Any]]:
        if modes["auto_cast"]:
            yield paddle.amp.auto_cast(**modes["auto_cast"])

    def loss_scale(self) -> float | None:
        return None if self._scaler is None else _internals.loss_scale(self._scaler)

    def scale_in_place(self) -> Tensor | float:
        return 1.0 if self._scaler is None else _internals.held_scale(self._scaler)

    def after_forward(self, module: Layer, hook: Function) -> Callable[[], object]:
        remove: Callable[[], object] = module.register_forward_post_hook(hook).remove
        return remove

    @contextmanager
    def replaying(self) -> Iterator[None]:
        copies = {name: g.detach().clone() for name, g in self.gradients().items() if g.is_dense()}
        for gradient in self.gradients().values():
            self.tensors.zero(gradient)
        try:
            with _internals.scale_of_one(self._scaler):
                yield
        finally:
            gradients = self.gradients()
            for name, parameter in self.parameters().items():
                if name in copies and name in gradients:
                    overwrite(gradients[name], copies[name])
                elif name in copies:
                    parameter.grad = copies[name]
                elif name in gradients:
                    parameter.clear_gradient(False)

    def rounded_updates(self, optimizer: Optimizer) -> Iterator[adapter.Update]:
        is_paddles_own = type(optimizer).__module__.startswith("paddle.optimizer.")
        if not is_paddles_own or _internals.has_master_weights(optimizer):
            return
        for parameter in self.parameters_of(optimizer):
            dtype, gradient = _buffers.dtype_name(parameter), _internals.gradient(parameter)
            if dtype not in ("bfloat16", "float16") or parameter.stop_gradient or gradient is None:
                continue
            if gradient.is_dense() and _internals.has_memory(gradient):
                rate = optimizer.get_lr() * parameter.optimize_attr["learning_rate"]
                yield adapter.Update(parameter, gradient, rate, dtype)

    def wrap_step(self, optimizer: Optimizer, wrap: Callable[[Function], Function]) -> None:
        for method in ("step", "minimize"):
            setattr(optimizer, method, _wrapped_step(optimizer, method, wrap))


def _is_same(old: Tensor | None, new: Tensor) -> bool:
    return old is not None and old.is_dense() and old.data_ptr() == new.data_ptr()


def _devices() -> set[str]:
    return {"cpu", paddle.get_device().partition(":")[0]}


def _wrapped_step(
    optimizer: Optimizer, method: str, wrap: Callable[[Function], Function]
) -> Function:
    own = vars(optimizer).get(method)

    def step(*args: Any, **kwargs: Any) -> Any:
        # Looked up on each call, because a guard patches the class while it is active.
        return (own or functools.partial(getattr(type(optimizer), method), optimizer))(
            *args, **kwargs
        )

    wrapped = wrap(step)

    def step_unless_skipped(*args: Any, **kwargs: Any) -> Any:
        if _internals.is_told_to_skip(optimizer):  # a step that the scaler skips is not counted
            return step(*args, **kwargs)
        result = wrapped(*args, **kwargs)
        return (None, None) if result is None and method == "minimize" else result

    return step_unless_skipped
