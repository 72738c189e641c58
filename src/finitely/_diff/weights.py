"""Records each weight as it is first used after it was written, and each optimizer's updates."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from finitely._diff.journal import Action, plain_arguments
from finitely._diff.memory import Held, Memory
from finitely._diff.values import OUTSIDE, STATE, UPDATE, WEIGHT
from finitely._guard.context import OpContext
from finitely._guard.framework import Tensor
from finitely._guard.phases import Update
from finitely._guard.session import Session


class _Before(NamedTuple):
    """A parameter as an update begins."""

    parameter: Tensor
    options: tuple[tuple[str, Any], ...]
    old: int
    gradient: int
    state: dict[str, int]


class Weights:
    def __init__(self, session: Session, memory: Memory) -> None:
        self._session, self._framework, self._memory = session, session.framework, memory
        self._names: dict[int, str] = {}  # by storage
        self._tensors: dict[int, Callable[[], Tensor | None]] = {}
        self._unnamed = itertools.count()
        self._found_in: object = None
        self._before: list[_Before] = []

    def name_of(self, tensor: Tensor) -> str:
        """A weight keeps its first name. A later one may begin with that of its model."""
        storage = self._memory.storages.get(key := self._framework.key(tensor))
        return (storage and storage.name) or self._names.get(key, "")

    def used(self, tensor: Tensor, at: OpContext) -> None:
        """`tensor` is an operand, which may be a weight or a view of one."""
        framework = self._framework
        storage = self._memory.storages.get(key := framework.key(tensor))
        if storage is not None and not storage.is_changed:
            return
        is_parameter = not framework.bytes_kept_by(tensor)
        if key not in self._tensors and (storage is None or is_parameter):
            self._find()
        if is_parameter and key not in self._tensors and framework.is_grad_enabled():
            # No module that has run owns it.
            self._tensors[key] = (storage and storage.base) or framework.weakly(tensor)
        self.record(key, at)

    def record(self, key: int, at: OpContext) -> None:
        """If this storage is a weight's."""
        memory, weight = self._memory, key in self._tensors and self._tensors[key]()
        if weight is False or weight is None or self._framework.key(weight) != key:
            self._tensors.pop(key, None)
            return
        storage, region = memory.find(weight)
        if not region.whole:  # it shares a flat buffer with others
            return
        is_known = storage.last is not None
        held = memory.read(weight, at, sketch=False) if is_known else Held(0, False)
        kind = WEIGHT if is_known or not memory.has_gaps else OUTSIDE
        action = Action(kind, "weight", name=self._name_or_number(weight))
        memory.write(weight, action, at, [held.number] * is_known, not held.has_sketch)
        storage.views = {view: Held(one.number, True) for view, one in storage.views.items()}
        storage.name, storage.is_changed = action.name, False

    def update_begins(self, update: Update, at: OpContext) -> None:
        framework, memory, optimizer = self._framework, self._memory, update.optimizer
        self._before = []
        self._find(again=not self._names)
        options = framework.hyperparameters(optimizer)
        for parameter, own in zip(framework.parameters_of(optimizer), options, strict=True):
            parts, gradients = memory.parts(parameter), memory.parts(framework.gradient(parameter))
            if parts and gradients and self._is_chosen(parts[0]):
                old, gradient = (memory.read(one, at).number for one in (parts[0], gradients[0]))
                state = self._state_of(optimizer, parameter)
                olds = {name: memory.read(one, at).number for name, one in state.items()}
                self._before.append(_Before(parameter, plain_arguments(own), old, gradient, olds))

    def update_ended(self, update: Update, at: OpContext) -> None:
        memory, family = self._memory, update.op.partition(".")[0].lower()
        before, self._before = self._before, []
        for parameter, options, old, gradient, olds in before:
            part = memory.parts(parameter)[0]
            name, sources = self._name_or_number(part), [old, gradient]
            for key, state in self._state_of(update.optimizer, parameter).items():
                action = Action(STATE, update.op, family, options, f"{key} of {name}")
                own = [gradient, *([olds[key]] if key in olds else []), *self._written(state, at)]
                sources.append(memory.write(state, action, at, own))
            sources += self._written(part, at)
            memory.write(part, Action(UPDATE, update.op, family, options, name), at, sources)
            storage = memory.find(part)[0]
            storage.name, storage.is_changed = name, False

    def _find(self, again: bool = False) -> None:
        """Once for each call of a model, which may have changed or be new."""
        turn = self._session.checker.tracer.thread.log.turn
        if turn is self._found_in and not again:
            return
        self._found_in, framework = turn, self._framework
        self._names.clear()
        self._tensors.clear()
        inventory = self._session.checker.reporter.inventory
        for item in inventory.items():
            for part in self._memory.parts(item.tensor) if item.role != "state" else ():
                if (key := framework.key(part)) not in self._tensors:
                    self._names[key] = inventory.label(item)
                    self._tensors[key] = framework.weakly(part)

    def _name_or_number(self, weight: Tensor) -> str:
        return self.name_of(weight) or f"parameter {next(self._unnamed)}"

    def _is_chosen(self, parameter: Tensor) -> bool:
        storage = self._memory.storages.get(self._framework.key(parameter))
        return self._session.settings.modules is None or bool(storage and storage.name)

    def _state_of(self, optimizer: Any, parameter: Tensor) -> dict[str, Tensor]:
        state = self._framework.optimizer_state(optimizer, parameter)
        return {name: parts[0] for name, tensor in state if (parts := self._memory.parts(tensor))}

    def _written(self, tensor: Tensor, at: OpContext) -> list[int]:
        """By an op of this step. Those of the user's own optimizer are recorded."""
        storage = self._memory.find(tensor)[0]
        if storage.writer is None or storage.last is None:
            return []
        made_at = storage.writer[1]
        return [storage.last] if made_at.phase == "optimizer" and made_at.op != at.op else []
