"""Torch's subclass of `finitely._watch.adapter.Adapter`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from finitely._core.patching import Function
from finitely._guard.framework import Array
from finitely._precision.causes import KEEP_WEIGHTS
from finitely._watch import adapter
from finitely.torch import _internals, _optimizers
from finitely.torch._watch import gradients, steps, updates
from finitely.torch._watch.layouts import Layout
from finitely.torch._watch.ranks import Ranks
from finitely.torch._watch.tensors import Tensors, local, overwrite

_AUTOCAST_TYPES = {str(dtype): dtype for dtype in (torch.float16, torch.bfloat16)}


class Adapter(adapter.Adapter):
    framework = "torch"
    model_type, optimizer_type, scaler_type = Module, Optimizer, torch.amp.GradScaler
    keeping_updates = KEEP_WEIGHTS

    wrapped_child = staticmethod(_internals.wrapped_child)
    is_in_backward = staticmethod(_internals.is_in_backward)
    parameters_of = staticmethod(_optimizers.parameters_of)
    optimizer_state = staticmethod(_optimizers.optimizer_state)
    rounded_updates = staticmethod(updates.rounded_updates)
    dry_run = staticmethod(steps.dry_run)

    def __init__(
        self, models: Sequence[Any], optimizers: Sequence[Any], scaler: Any, group: Any
    ) -> None:
        super().__init__(models, optimizers, scaler)
        # Accelerate's wrapper updates the scaler, so it must run even in a skipped step.
        self.optimizers = [o.optimizer if _internals.is_accelerated(o) else o for o in optimizers]
        self._layout: Layout | None = None
        self._walks = False  # no layout is kept for these models
        self.tensors, self.ranks = Tensors(self.devices), Ranks(models, group, self.devices)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        # FSDP may keep all parameters on the host between calls.
        fsdp_devices = (_internals.fsdp_device(module) for _, module in self.modules())
        self._fsdp_devices = dict.fromkeys(filter(None, fsdp_devices))

    def _current_layout(self) -> Layout | None:
        if self._walks or (self._layout is not None and self._layout.is_current()):
            return self._layout
        self._layout, self._walks = None, True  # `super().parameters` comes back here
        modules = list(super().modules())
        if Layout.can_describe(modules):
            self._layout = Layout(modules, super().parameters(), self.optimizers)
            self._walks = False
        return self._layout

    def modules(self) -> Iterable[tuple[str, Module]]:
        layout = self._current_layout()
        return super().modules() if layout is None else layout.modules

    def parameters(self) -> dict[str, Tensor]:
        layout = self._current_layout()
        return super().parameters() if layout is None else dict(layout.parameters)

    def buffers(self) -> dict[str, Tensor]:
        return self._buffers_of(self._buffer_owners())

    def _buffer_owners(self) -> list[tuple[str, Module]]:
        return [pair for pair in self.modules() if _internals.own_buffers(pair[1])]

    def devices(self) -> list[torch.device]:
        """The accelerators that the models compute on, that of the first parameter first."""
        tensors: Iterable[Tensor]
        if (layout := self._current_layout()) is not None:
            tensors = layout.parameters.values()
        else:  # `parameters` would leave out the lazy ones
            tensors = [p for model in self.models for p in model.parameters()]
            tensors += [p for optimizer in self.optimizers for p in self.parameters_of(optimizer)]
        found = {tensor.device: None for tensor in tensors if not tensor.is_cpu}
        return [d for d in found | self._fsdp_devices if d.type not in ("cpu", "meta")]

    def model_parameters(self) -> Iterator[tuple[str, Tensor]]:
        sharded: dict[int, Tensor] = {}  # FSDP may have left an all-gathered copy in the module
        for prefix, module in self.modules():
            sharded.update(_internals.sharded_parameters(module))
            for name, parameter in _internals.own_parameters(module).items():
                if parameter is not None:
                    yield prefix + name, sharded.get(id(parameter), parameter)

    def is_weight(self, name: str, parameter: Tensor) -> bool:
        return not is_lazy(parameter)

    def own_buffers(self, module: Module) -> list[tuple[str, Tensor]]:
        buffers = _internals.own_buffers(module).items()
        return [(name, b) for name, b in buffers if b is not None and not is_lazy(b)]

    def save_buffers(self) -> adapter.SavedBuffers:
        holders = self._buffer_owners()
        buffers = self._buffers_of(holders)
        copies = {name: local(buffer).clone() for name, buffer in buffers.items()}
        # A module may replace a buffer, and keep a number beside it, such as a cache's length.
        owners = [
            (module, dict(slots.items()), _internals.own_numbers(module))
            for _, module in holders
            if (slots := _internals.own_buffers(module)) and not any(map(is_lazy, slots.values()))
        ]

        def restore() -> None:
            for module, slots, numbers in owners:
                for name, buffer in slots.items():  # a scripted module's slots have no `update`
                    _internals.own_buffers(module)[name] = buffer
                for name, number in numbers.items():
                    setattr(module, name, number)
            for name, buffer in buffers.items():
                overwrite(buffer, copies[name])

        return adapter.SavedBuffers(copies, restore)

    def gradients(self) -> dict[str, Tensor]:
        if (layout := self._current_layout()) is not None:
            return {name: g for name, p in layout.parameters.items() if (g := p.grad) is not None}
        found = ((name, getattr(*slot)) for name, slot in gradients.slots(self))
        return {name: gradient for name, gradient in found if gradient is not None}

    def wrap_step(self, optimizer: Optimizer, wrap: Callable[[Function], Function]) -> None:
        steps.wrap_step(optimizer, wrap)
        for given in self.given:
            if _internals.is_accelerated(given):
                _internals.reread_step(given)

    def uncompiled(self, function: Function) -> Function:
        return torch.compiler.disable(function)  # type: ignore[no-any-return]

    def random_state(self) -> dict[str, Array]:
        states = {"cpu": torch.get_rng_state()}
        for device in self.devices():
            states[str(device)] = torch.get_device_module(device).get_rng_state(device)
        return {name: state.numpy() for name, state in states.items()}

    def set_random_state(self, state: Mapping[str, Array]) -> None:
        torch.set_rng_state(torch.from_numpy(state["cpu"]))
        # A saved step may be replayed on a device with another index.
        for device in self.devices():
            same_type = (array for name, array in state.items() if name.startswith(device.type))
            if (array := state.get(str(device), next(same_type, None))) is not None:
                torch.get_device_module(device).set_rng_state(torch.from_numpy(array), device)

    def autocast_modes(self) -> dict[str, Any]:
        kinds = {"cpu", *(device.type for device in self.devices())}
        enabled = filter(torch.is_autocast_enabled, kinds)
        return {"autocast": {kind: str(torch.get_autocast_dtype(kind)) for kind in enabled}}

    def autocasts(self, modes: Mapping[str, Any]) -> Iterator[torch.autocast]:
        for kind, dtype in modes["autocast"].items():
            yield torch.autocast(kind, _AUTOCAST_TYPES.get(dtype))

    def loss_scale(self) -> float | None:
        return None if self._scaler is None else self._scaler.get_scale()

    def scale_in_place(self) -> Tensor | float:
        return 1.0 if self._scaler is None else _internals.held_scale(self._scaler)

    def is_sharded(self) -> bool:
        has_shards = (hasattr(p, "to_local") for p in self.parameters().values())
        return bool(self._fsdp_devices) or any(has_shards)

    def after_forward(self, module: Module, hook: Function) -> Callable[[], object]:
        if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
            return lambda: None
        return module.register_forward_hook(hook).remove

    @contextmanager
    def replaying(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(gradients.zeroed(self))
            if self._scaler is not None:
                stack.enter_context(_internals.scale_of_one(self._scaler))
            if _internals.COMPILER in sys.modules:  # or the guard would have it compiled again
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            torch.clear_autocast_cache()  # the guard must see the weights being cast
            stack.callback(torch.clear_autocast_cache)
            yield
