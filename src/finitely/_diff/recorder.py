"""Records a run. Its front end shows it each op, and it gets the other events as a listener."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from finitely._diff import values
from finitely._diff.journal import Action, Journal, plain_arguments
from finitely._diff.memory import MAX_INPUT, Held, Memory
from finitely._diff.sketching import Flatten
from finitely._diff.values import INPUT, OP, OUTSIDE, RECEIVED, WEIGHT
from finitely._guard.context import Batch, OpContext, Scope
from finitely._guard.framework import Tensor
from finitely._guard.listeners import Listener
from finitely._guard.phases import Update
from finitely._guard.session import Session

# An index write to a larger tensor is sketched only if all of that is read afterwards.
MAX_INDEXED = 1 << 16
_UNRECORDED = Action(OUTSIDE, "unrecorded op")


class Started(NamedTuple):
    at: OpContext
    sources: list[int]


class _Before(NamedTuple):
    """A parameter as an update begins."""

    parameter: Tensor
    options: tuple[tuple[str, Any], ...]
    old: int
    gradient: int
    state: dict[str, int]


class Recorder(Listener):
    """`sees_frees` says whether the framework's storages can be followed by weak references."""

    def __init__(self, session: Session, name: str, flatten: Flatten, sees_frees: bool) -> None:
        path = session.settings.record
        assert path is not None
        self._session, self._framework = session, session.framework
        self._new_journal = functools.partial(Journal, session, path, name, flatten)
        self.journal, self._sees_frees = self._new_journal(), sees_frees
        self.memory = Memory(session.framework, self.journal, sees_frees)
        self._inherited: list[object] = []  # from before a fork; freeing it may call the device
        self._names: dict[int, str] = {}  # of the weights, by storage
        self._unnamed = itertools.count()
        self._named_in: object = None
        self._weights: dict[int, Callable[[], Tensor | None]] = {}
        self._before: list[_Before] = []
        self._ending: str | None = None  # once `finish` has been called

    @property
    def is_on(self) -> bool:
        """A data worker is not recorded. Its batches are, as they arrive."""
        return self.journal.is_open and not self._session.checker.counter.step.pending

    def context(self, op: str) -> OpContext:
        return self._session.checker.tracer.op_context(op)

    def chooses(self, at: OpContext) -> bool:
        is_chosen = self._session.settings.chooses_module(at.scope)
        self.memory.has_gaps |= not is_chosen
        return is_chosen

    # Ops.

    def begin(
        self, at: OpContext, operands: object, targets: object = (), is_view: bool = False
    ) -> Started | None:
        """Call it before an op that writes `targets`. None if the op is not to be recorded."""
        parts, written = self.parts(operands), self.parts(targets)
        if not self.chooses(at):
            self.skip(at, written)
            return None
        # Outside a module and without gradients, a weight is being prepared or saved.
        is_a_use = at.scope is not None or (self._framework.is_grad_enabled() and not is_view)
        if at.phase == "forward" and is_a_use:
            keys = set(map(self._framework.key, written if at.scope is None else ()))
            for part in parts:
                if (key := self._framework.key(part)) not in keys:
                    self._use_as_weight(part, key, at)
        return Started(at, [] if is_view else [self.memory.read(t, at).number for t in parts])

    def end(
        self,
        started: Started,
        action: Action,
        outputs: Sequence[object],
        fresh: int,
        results: int | None = None,
        is_partial: bool = False,
    ) -> list[int]:
        """The first `fresh` outputs are in new memory. Only the first `results` of those matter.

        `is_partial` says that the op writes only some elements of its target.
        """
        numbers, (at, sources) = [], started
        for position, output in enumerate(outputs):
            own = action._replace(position=position) if position else action
            for part in self.parts(output):
                if position < fresh:
                    self.memory.forget(part)
                is_result = results is None or position < results or position >= fresh
                is_owed = is_partial and (
                    _size(part) > MAX_INDEXED or self.memory.find(part)[0].has_garbage
                )
                sketch = is_result and not is_owed
                storage = self.memory.write(part, own, at, sources, sketch, is_owed)
                storage.has_garbage |= not is_result
                if not position and at.scope is None and at.phase == "forward":
                    storage.unused = self._framework.weakly(part)
                numbers.append(storage.last or 0)
        self.journal.write_if_due()
        return numbers

    def viewed(self, at: OpContext, action: Action, base: object, views: object) -> None:
        if (bases := self.parts(base)) and self.begin(at, bases[0], is_view=True):
            for position, view in enumerate(self.parts(views)):
                self.memory.view(view, bases[0], action._replace(position=position), at)

    def allocated(self, nest: object) -> None:
        """Their memory is new, and nothing is known of what it holds."""
        for part in self.parts(nest):
            self.memory.forget(part)
            self.memory.find(part)[0].has_garbage = True

    def skip(self, at: OpContext, written: object) -> None:
        """An op that is not recorded writes to these."""
        for part in self.parts(written):
            self.memory.changed(part, _UNRECORDED, at)

    def parts(self, nest: object) -> list[Tensor]:
        if type(nest) is tuple and not nest:
            return []
        return [part for part in self._framework.parts(nest) if 0 not in part.shape]

    # Weights.

    def _use_as_weight(self, tensor: Tensor, key: int, at: OpContext) -> None:
        storage = self.memory.storages.get(key)
        if storage is not None and not storage.is_changed:
            return
        if key not in self._weights and (
            storage is None or not self._framework.bytes_kept_by(tensor)
        ):
            self._find_weights()
            is_trained = self._framework.is_trainable(tensor) and self._framework.is_grad_enabled()
            if key not in self._weights and is_trained and self._is_parameter(tensor):
                self._weights[key] = self._framework.weakly(tensor)  # no module that ran has it
        if key in self._weights:
            self._record_weight(key, at)

    def _is_parameter(self, tensor: Tensor) -> bool:
        return not self._framework.bytes_kept_by(tensor) and self._framework.region(tensor).whole

    def _find_weights(self, again: bool = False) -> None:
        """Once for each call of a model, which may have changed or be new."""
        turn = self._session.checker.tracer.thread.log.turn
        if turn is self._named_in and not again:
            return
        self._named_in, framework = turn, self._framework
        self._names.clear()
        self._weights.clear()
        inventory = self._session.checker.reporter.inventory
        for item in inventory.items():
            for part in self.parts(item.tensor) if item.role != "state" else ():
                if (key := framework.key(part)) not in self._weights:
                    self._names[key] = inventory.label(item)
                    self._weights[key] = framework.weakly(part)

    def _record_weight(self, key: int, at: OpContext) -> None:
        if (weight := self._weights[key]()) is None or self._framework.key(weight) != key:
            del self._weights[key]
            return
        storage, region = self.memory.find(weight)
        if not region.whole:  # it shares a flat buffer with others
            return
        is_known = storage.last is not None
        held = self.memory.read(weight, at, sketch=False) if is_known else Held(0, False)
        kind = WEIGHT if is_known or storage.name or not self.memory.has_gaps else OUTSIDE
        action = Action(kind, "weight", name=self._name_of(weight) or self._new_name())
        self.memory.write(weight, action, at, [held.number] * is_known, not held.has_sketch)
        storage.views = {view: Held(one.number, True) for view, one in storage.views.items()}
        storage.name, storage.is_changed = action.name, False

    def _name_of(self, tensor: Tensor) -> str:
        """A weight keeps its first name. A later one may begin with that of its model."""
        storage = self.memory.storages.get(key := self._framework.key(tensor))
        return (storage and storage.name) or self._names.get(key, "")

    def _new_name(self) -> str:
        return f"parameter {next(self._unnamed)}"

    # Events.

    def mark(self, action: Action, at: OpContext, tensor: Tensor, *others: int) -> None:
        storage = self.memory.find(tensor)[0]
        unused, held = storage.unused, self.memory.read(tensor, at)
        self.journal.add(action, at, tensor, [held.number, *others], not held.has_sketch)
        storage.unused = unused if action.kind == values.KEPT else None

    def _mark_all(self, action: Action, at: OpContext, nest: object) -> None:
        """Those that a recorded op has had a part in."""
        for position, part in enumerate(self.parts(nest)):
            if self._is_known(part):
                self.mark(action._replace(position=position), at, part)

    def _is_known(self, tensor: Tensor) -> bool:
        storage = self.memory.storages.get(self._framework.key(tensor))
        return storage is not None and storage.last is not None

    def read(self, nest: object, way: str) -> None:
        if not self.is_on:
            return
        at = self.context(way)
        # A library reads integers to steer itself, and the framework reads floats too.
        is_users, is_of_library = at.site.inner is None, not at.site.user or at.site.library_place()
        floats = list(filter(self._framework.is_float, self.parts(nest))) if is_of_library else []
        self._mark_all(Action(values.READ, way), at, nest if is_users or way == "save" else floats)
        if way == "numpy":  # the array may write to them
            for part in filter(self._framework.is_on_host, self.parts(nest)):
                self.memory.changed(part, Action(values.COPY, way), at)
        self.journal.write_if_due(is_a_pause=is_users)

    def module_returned(self, scope: Scope, outputs: object) -> None:
        if self.is_on and self._session.settings.chooses_module(scope):
            at = replace(self.context(scope.kind), scope=scope)
            is_outermost = not (scope.outer and self._session.settings.chooses_module(scope.outer))
            action = Action(values.RETURNED, scope.kind, "model" if is_outermost else "module")
            self._mark_all(action, at, outputs)
            self.journal.write_if_due(is_a_pause=is_outermost)

    def arrived(self, op: str, nest: object, batch: Batch | None = None) -> None:
        if not self.is_on:
            return
        at = self.context(op)
        arguments = plain_arguments({"samples": batch.indices} if batch else {})
        for position, part in enumerate(self.parts(nest)):
            # A loader in this process has made its batch by ops.
            is_made = op == "DataLoader" and self._sees_frees and self._is_known(part)
            sources = [self.memory.read(part, at).number] if is_made else []
            action = Action(INPUT, op, arguments=arguments, position=position)
            if not is_made:
                self.memory.forget(part)
            if self.chooses(at):
                self.memory.write(part, action, at, sources, _size(part) <= MAX_INPUT)

    def received(self, op: str, nest: object) -> None:
        for part in self.parts(nest) if self.is_on else ():
            self.memory.changed(part, Action(RECEIVED, op), self.context(op))

    def kernel_ran(self, name: str, given: object, written: object) -> None:
        self._ran_unseen(name, given, self.parts(written), fresh=False)

    def region_ran(self, given: object, written: object) -> None:
        if written is None:
            self.paused()
        else:
            self._ran_unseen("torch.compile", given, self.parts(written), fresh=True)

    def _ran_unseen(self, op: str, given: object, written: list[Tensor], fresh: bool) -> None:
        """It has run already, so what it wrote over is known only if it was recorded before."""
        if not self.is_on:
            return
        at, key = self.context(op), self._framework.key
        keys, operands = set(map(key, written)), self.parts(given)
        if started := self.begin(at, [part for part in operands if key(part) not in keys]):
            olds = (self.memory.storages.get(key(part)) for part in operands if key(part) in keys)
            started.sources.extend(old.last for old in olds if old and old.last is not None)
            self.end(started, Action(OP, op, op), written, fresh=0)
        else:
            self.skip(at, written)

    def paused(self) -> None:
        if self._session.checker.counter.step.number or self.memory.storages:
            self.memory.has_gaps = True
        self.memory.storages.clear()

    def backward_ended(self, leaves: Callable[[], list[Tensor]]) -> None:
        if not self.is_on:
            return
        at = replace(self.context("backward"), phase="backward")
        for leaf in leaves():
            gradients = self.parts(self._framework.gradient(leaf))
            for part, gradient in zip(self.parts(leaf), gradients, strict=False):
                if self._is_known(part) and self._is_known(gradient):
                    action = Action(values.GRADIENT, "backward", name=self._name_of(part))
                    self.mark(action, at, gradient, self.memory.read(part, at, False).number)
        self.journal.write_if_due(is_a_pause=True)

    def update_begins(self, update: Update) -> None:
        self._before = []
        if not self.is_on:
            return
        at, framework, optimizer = self.context(update.op), self._framework, update.optimizer
        self._find_weights(again=not self._names)
        options = framework.hyperparameters(optimizer)
        for parameter, own in zip(framework.parameters_of(optimizer), options, strict=True):
            parts, gradients = self.parts(parameter), self.parts(framework.gradient(parameter))
            if parts and gradients and self._is_chosen(parts[0]):
                old, gradient = (self.memory.read(t, at).number for t in (parts[0], gradients[0]))
                state = self._state_of(optimizer, parameter)
                olds = {name: self.memory.read(one, at).number for name, one in state.items()}
                self._before.append(_Before(parameter, plain_arguments(own), old, gradient, olds))

    def update_ended(self, update: Update) -> None:
        before, self._before = self._before, []
        at = replace(self.context(update.op), phase="optimizer")
        family = update.op.partition(".")[0].lower()
        for parameter, options, old, gradient, olds in before if self.is_on else ():
            part = self.parts(parameter)[0]
            name, sources = self._name_of(part) or self._new_name(), [old, gradient]
            for key, state in self._state_of(update.optimizer, parameter).items():
                action = Action(values.STATE, update.op, family, options, f"{key} of {name}")
                inner = self._inner_write(state, at)
                own = [gradient, *([olds[key]] if key in olds else []), *inner]
                sources.append(self.memory.write(state, action, at, own).last or 0)
            action = Action(values.UPDATE, update.op, family, options, name)
            sources += self._inner_write(part, at)
            storage = self.memory.write(part, action, at, sources)
            storage.name, storage.is_changed = name, False
        self.journal.write()

    def _is_chosen(self, parameter: Tensor) -> bool:
        storage = self.memory.storages.get(self._framework.key(parameter))
        return self._session.settings.modules is None or bool(storage and storage.name)

    def _state_of(self, optimizer: Any, parameter: Tensor) -> dict[str, Tensor]:
        state = self._framework.optimizer_state(optimizer, parameter)
        return {name: parts[0] for name, tensor in state if (parts := self.parts(tensor))}

    def _inner_write(self, tensor: Tensor, at: OpContext) -> list[int]:
        """The ops of the user's own optimizer are recorded."""
        storage = self.memory.find(tensor)[0]
        action, made_at = storage.writer or (_UNRECORDED, at)
        is_inner = action.family == "write" and made_at.phase == "optimizer"
        return [storage.last] if is_inner and made_at.op != at.op and storage.last else []

    def finish(self, error: BaseException | None) -> None:
        if not self.is_on:
            return
        at = self.context("end")
        for key, storage in list(self.memory.storages.items()):
            made_at = storage.writer[1] if storage.writer else at
            if storage.name and storage.is_changed and key in self._weights:
                self._record_weight(key, made_at)
            elif error is None and storage.unused and not storage.has_garbage:
                tensor = storage.unused()
                if tensor is not None and self._framework.bytes_kept_by(tensor):  # no parameter
                    self.mark(Action(values.KEPT, "end"), made_at, tensor)
        self._ending = "" if error is None else f"The run ended with {type(error).__name__}."
        self.journal.write(self._ending)

    def stopped(self) -> None:
        if self.is_on and self._ending is None:
            self.journal.write("The run was stopped before its end.")
        self._ending = None

    def forked(self) -> None:
        """The child begins a file of its own."""
        self._inherited += self.journal, self.memory
        self.journal = self._new_journal()
        self.memory = Memory(self._framework, self.journal, self._sees_frees)


def _size(tensor: Tensor) -> int:
    return math.prod(tensor.shape)
