"""Records a run. Its front end shows it each op, and it gets the other events as a listener."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from finitely._diff import values
from finitely._diff.journal import Action, Journal, plain_arguments
from finitely._diff.memory import MAX_INPUT, Memory
from finitely._diff.sketching import Flatten
from finitely._diff.values import INPUT, OP, OUTSIDE, RECEIVED
from finitely._diff.weights import Weights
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


class Recorder(Listener):
    """`sees_frees` says whether the framework's storages can be followed by weak references."""

    def __init__(self, session: Session, name: str, flatten: Flatten, sees_frees: bool) -> None:
        path = session.settings.record
        assert path is not None
        self._session, self._framework = session, session.framework
        self._new_journal = functools.partial(Journal, session, path, name, flatten)
        self._sees_frees = sees_frees
        self._inherited: list[object] = []  # from before a fork; freeing it may call the device
        self._has_ended = False  # until its guard is entered again
        self._failure = ""  # how the run was cut short
        self._begin_a_file()

    def _begin_a_file(self) -> None:
        self.journal = self._new_journal()
        self.memory = Memory(self._framework, self.journal, self._sees_frees)
        self.parts, self._weights = self.memory.parts, Weights(self._session, self.memory)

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
                if self._framework.key(part) not in keys:
                    self._weights.used(part, at)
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
        numbers, (at, sources), key = [], started, self._framework.key
        for position, output in enumerate(outputs):
            own = action._replace(position=position) if position else action
            for part in self.parts(output):
                # An op may fill a part of an empty buffer and return it, as one of FSDP's does.
                old = self.memory.storages.get(key(part)) if self._sees_frees else None
                is_buffer = position < fresh and old is not None and old.has_garbage
                if position < fresh and not is_buffer:
                    self.memory.forget(part)
                is_result = results is None or position < results or position >= fresh
                is_owed = (is_partial or is_buffer) and (
                    _size(part) > MAX_INDEXED or self.memory.find(part)[0].has_garbage
                )
                sketch = is_result and not is_owed
                numbers.append(self.memory.write(part, own, at, sources, sketch, is_owed))
                storage = self.memory.storages[key(part)]
                storage.has_garbage |= not is_result
                if not position and at.scope is None and at.phase == "forward":
                    storage.unused = self._framework.weakly(part)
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

    # Events.

    def _mark(self, action: Action, at: OpContext, tensor: Tensor, *others: int) -> None:
        held = self.memory.read(tensor, at)
        self.journal.add(action, at, tensor, [held.number, *others], not held.has_sketch)

    def _mark_all(self, action: Action, at: OpContext, nest: object) -> None:
        """Those that a recorded op has had a part in."""
        for position, part in enumerate(self.parts(nest)):
            if self._is_known(part):
                self._mark(action._replace(position=position), at, part)

    def _is_known(self, tensor: Tensor) -> bool:
        storage = self.memory.storages.get(self._framework.key(tensor))
        return storage is not None and storage.last is not None

    def read(self, nest: object, way: str) -> None:
        if not self.is_on:
            return
        at = self.context(way)
        # A library reads integers to steer itself, and the framework reads floats too.
        is_users, is_of_library = at.site.inner is None, not at.site.user or at.site.library_place()
        if way == "bool" and not is_users:
            return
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
        self._has_ended &= not self._session.live

    def backward_ended(self, leaves: Callable[[], list[Tensor]]) -> None:
        if not self.is_on:
            return
        at = replace(self.context("backward"), phase="backward")
        for leaf in leaves():
            gradients = self.parts(self._framework.gradient(leaf))
            for part, gradient in zip(self.parts(leaf), gradients, strict=False):
                if self._is_known(part) and self._is_known(gradient):
                    action = Action(values.GRADIENT, "backward", name=self._weights.name_of(part))
                    self._mark(action, at, gradient, self.memory.read(part, at, False).number)
        self.journal.write_if_due(is_a_pause=True)

    def update_begins(self, update: Update) -> None:
        if self.is_on:
            self._weights.update_begins(update, self.context(update.op))

    def update_ended(self, update: Update) -> None:
        if self.is_on:
            self._weights.update_ended(update, replace(self.context(update.op), phase="optimizer"))
            self.journal.write()

    def finish(self, error: BaseException | None) -> None:
        if not self.is_on or self._has_ended:
            return
        at = self.context("end")
        for key, storage in list(self.memory.storages.items()):
            made_at = storage.writer[1] if storage.writer else at
            if storage.name and storage.is_changed:
                self._weights.record(key, made_at)
            elif error is None and storage.unused and not storage.has_garbage:
                tensor = storage.unused()
                if tensor is not None and self._framework.bytes_kept_by(tensor):  # no parameter
                    self._mark(Action(values.KEPT, "end"), made_at, tensor)
        self._end("" if error is None else f"The run ended with {type(error).__name__}.")

    def stopped(self) -> None:
        if self.is_on and not self._has_ended:
            self._end("The run was stopped before its end.")

    def _end(self, failure: str) -> None:
        self._has_ended, self._failure = True, self._failure or failure
        self.journal.write(self._failure)

    def forked(self) -> None:
        """The child begins a file of its own."""
        self._inherited += self.journal, self.memory
        self._begin_a_file()


def _size(tensor: Tensor) -> int:
    return math.prod(tensor.shape)
