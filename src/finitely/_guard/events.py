"""The events that a front end reports to the guard.

They are an op, a read, a module call, a save, a collective, a backward pass and an update. A front
end uses no other part of the guard's state.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar, cast

from finitely._guard import submitting
from finitely._guard.context import Batch, OpContext, Scope
from finitely._guard.entries import nodes
from finitely._guard.entries.base import Entry
from finitely._guard.entries.models import Loaded, ModelCall, ModelReturn
from finitely._guard.entries.ops import Op, Plan
from finitely._guard.entries.regions import RegionCall, RegionResults, Replay
from finitely._guard.framework import Array, Tensor
from finitely._guard.listeners import Listener
from finitely._guard.module_names import ModuleNames
from finitely._guard.op_log import OpLog
from finitely._guard.phases import BackwardPass, ThreadPhase, Update
from finitely._guard.processes import exchanges
from finitely._guard.processes.ranks import OriginExchange, Peers
from finitely._guard.provenance.history import CollectiveId
from finitely._guard.provenance.storages import StorageRecord
from finitely._guard.provenance.writers import Outside
from finitely._guard.rules import inputs
from finitely._guard.rules.crashes import Culprit
from finitely._guard.session import Session
from finitely._guard.sites import CallSite
from finitely._report.finding import Fix

Result = TypeVar("Result")
SomeListener = TypeVar("SomeListener", bound=Listener)


class GuardedThread(ThreadPhase):
    """One thread of the script under one guard.

    Autograd's threads use the object of the thread that called `backward`.
    """

    def __init__(self, session: Session) -> None:
        log = OpLog(session.framework, session.checker.tracer.writers, session.checker.counter)
        super().__init__(bool(session.settings.deferred or session.settings.keeps_scenes), log)
        self.settings, self.checked = session.settings, session.checked
        self.failing_plan: object = None  # of the last op that raised on a bad operand
        self._session, self._checker = session, session.checker
        self._framework, self._window = session.framework, session.window
        self._records, self._held = self._checker.tracer.storages.records, session.window.held
        self._zeros = self._checker.tracer.zeros.storages.records
        self.tables = self._records, self._zeros  # while both are empty, no op passes zeros
        self._unscaled_loss: Tensor = None
        self.listeners = session.listeners.values()
        with session.lock:
            session.threads.add(self)
        self.follow(session.live)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop checking this thread while an inner guard checks it."""
        self._session.flush()
        self._tell(lambda listener: listener.paused())
        self.inner_guards += 1
        self.follow(self._session.live)
        try:
            yield
        finally:
            self.inner_guards -= 1
            self.follow(self._session.live)

    def run_hook(self, hook: Callable[..., Result], *arguments: Any) -> Result | None:
        """Run a front end's code. Its ops are not checked, and its errors count as faults."""
        return self._session.run_hook(self, hook, *arguments)

    def run_quick_hook(self, hook: Callable[..., Result], *arguments: Any) -> Result | None:
        """`run_hook`, for a hook that runs for every op, and sees to NumPy's warnings itself."""
        with self._framework.unobserved():
            return self._session.run_locked(self, hook, *arguments)

    def fault(self, error: Exception) -> None:
        """Record an error in a front end's code as a fault. A finding is raised again."""
        self._session.caught(error)

    def position(self) -> Any:
        return self._framework.position(self)

    def op_context(self, op: str) -> OpContext:
        """Where this thread is now. Call it only within `run_hook`."""
        return self._checker.tracer.op_context(op)

    def remark(self, text: str) -> None:
        self._checker.reporter.remarks[text] = None

    def listener(self, kind: type[SomeListener], *arguments: Any) -> SomeListener:
        """The session's listener of this class. It is made as `kind(session, *arguments)`."""
        listeners = self._session.listeners
        if kind not in listeners:
            listeners[kind] = cast(Any, kind)(self._session, *arguments)
        return cast(SomeListener, listeners[kind])

    def _tell(self, event: Callable[[Listener], object]) -> None:
        for listener in list(self.listeners):
            self.run_hook(event, listener)

    # Ops. A front end need not report a CPU op whose results are finite floats, unless the op
    # writes to a tracked storage. It only counts such an op in `checked`. A front end must turn its
    # own hooks off while it reports an op.

    def batch_loaded(self, batch: Batch | None, frame: FrameType, nest: object) -> None:
        """A data loader has returned `nest`. `batch` is None if its samples are not known."""
        self.log.loading_begins()  # a dataset may have called a model
        self.run_hook(self._batch_loaded, batch, frame, nest)
        self.arrived("DataLoader", nest, batch)

    def arrived(self, op: str, nest: object, batch: Batch | None = None) -> None:
        """For listeners: values have come from outside, and no op shows that."""
        self._tell(lambda listener: listener.arrived(op, nest, batch))

    def _batch_loaded(self, batch: Batch | None, frame: FrameType, nest: object) -> None:
        self.log.came_from(Outside("DataLoader", batch=batch), frame, self._framework.parts(nest))
        if batch is not None and self.tracks_any_storage():
            submitting.submit(self._session, self, Loaded(self._checker, batch, nest))

    def tracks_any_storage(self) -> bool:
        return bool(self._records or self._held or self._zeros)

    def tracks_storage(self, key: int) -> bool:
        return key in self._records or key in self._held or key in self._zeros

    def may_pass_zeros(self, plan: Plan) -> bool:
        """While this is true, a front end must report such an op if an operand is tracked."""
        return self._checker.tracer.may_pass_zeros(plan.makes_zeros)

    def has_bad_gradients(self) -> bool:
        """While this is true, a front end must report every op that may zero a gradient."""
        return bool(self._checker.steps.marks)

    def happened(self, entry: Entry) -> None:
        """Report an op that wrote to no operand, values from outside, or a backward node."""
        self._session.run_locked(self, submitting.submit, self._session, self, entry)

    def run_op(self, op: Op, notify: Callable[..., object]) -> object:
        """Run an op that writes in place or may assert. It is examined both before and after.

        `notify(function, *arguments)` must make the call with the front end's hooks off.
        """
        session = self._session
        notify(session.run_locked, self, submitting.prepare, session, self, op)
        try:
            result = op.run()
            if op.suspect:  # wait, so that a device assertion raises here, where its cause is known
                with self._framework.unobserved():
                    op.suspect[1].wait()
        except Exception as error:
            notify(self.op_raised, op, error)
            raise
        if self.failing_plan is op.plan:
            self.failing_plan = None
            self._checker.stalls.op_succeeded()
        notify(self.happened, op)
        return result

    def op_raised(self, op: Op, error: Exception) -> None:
        if self.run_hook(submitting.blame, self._session, op, error):
            self.failing_plan = op.plan

    def input_changed(self, op: str, name: str, before: Array, after: Array, fix: Fix) -> None:
        """An op has written to an input without declaring it. Call it only within `run_hook`."""
        inputs.report_change(self._checker.reporter, op, name, before, after, fix)

    def kernel_ran(self, name: str, given: object, written: object) -> None:
        """An op that went through `run_op` was a kernel, which the framework does not see."""
        self._tell(lambda listener: listener.kernel_ran(name, given, written))

    def flush(self) -> None:
        """Work is about to run that may write to any tensor, and that is no op."""
        self._session.flush()

    def region_ran(self, call: RegionCall) -> int | None:
        """Returns the position of a result if the region must be replayed for it."""
        self.checked.ops += 1
        self.log.writers.clear()  # its results may lie where other tensors did
        self._tell(lambda listener: listener.region_ran(call.inputs, call.results))
        return self._session.after_flush(self, call.scan, self._checker)

    def region_replayed(
        self, call: RegionCall, name: str, replay: Replay, twins: Sequence[Sequence[object]]
    ) -> None:
        self._session.flush()
        self.run_hook(
            submitting.submit, self._session, self, RegionResults(call, name, replay, twins)
        )

    def release_memory(self) -> bool:
        """Flush the window after an out-of-memory error. Returns whether that freed any tensors."""
        was_held = bool(self._window.entries)
        self._session.flush()
        return (was_held and not self._window.entries) or any(
            self.run_hook(listener.release_memory) for listener in list(self.listeners)
        )

    def memory_exposed(self, key: int) -> None:
        """Code that the guard cannot see is about to write to this storage, or to free it."""
        self.run_hook(submitting.expose, self._session, key)

    def going_unseen(self, what: str) -> None:
        """Work that the guard cannot see, such as a graph replay, is about to run."""
        self._lose_track(what)
        self._tell(lambda listener: listener.region_ran((), None))

    def exchanged_unseen(self, what: str, op: str, tensors: object) -> None:
        """The same for a collective, which may write to these tensors and to no others."""
        self._lose_track(what)
        self._tell(lambda listener: listener.received(op, tensors))

    def _lose_track(self, what: str) -> None:
        self._session.flush()
        self._checker.state.may_have_changed = True
        self.checked.missed(what)

    # Reads and saves.

    def read(self, tensor: object, way: str) -> None:
        """The script reads a tensor, by `item`, `tolist`, `numpy`, `print` or `bool`."""
        self.run_hook(self._read, tensor, way, way)
        if way not in ("item", "bool"):  # those are ops
            self._tell(lambda listener: listener.read(tensor, way))

    def tested(self, op: str, operands: object) -> None:
        """An op has returned a Python boolean, as `torch.equal` does."""
        self.run_hook(self._read, operands, op, "bool")

    def selected_nothing(self, op: str, operands: object) -> None:
        """An op such as `nonzero` has returned no elements."""
        self._session.after_flush(
            self, lambda: self._checker.selected_nothing(op, self._framework.parts(operands))
        )

    def _read(self, nest: object, op: str, way: str) -> None:
        parts = self._framework.parts(nest)
        if self.defers_host or not all(map(self._framework.is_on_host, parts)):
            self._window.flush(also=parts)
        self._checker.read(parts, op, way)
        if way == "numpy":  # the array may write to them
            self.log.writers.table.update(
                dict.fromkeys(map(self._framework.key, filter(self._framework.is_on_host, parts)))
            )

    def saving(self, find_tensors: Callable[[], object]) -> None:
        """Call it before the file is opened, so that the last good checkpoint survives."""
        self._session.after_flush(self, self._checker.saving, find_tensors)
        if self.settings.precision or self.settings.record:  # finding them is as slow as saving
            self._tell(lambda listener: listener.read(find_tensors(), "save"))

    # Modules.

    def model_called(
        self, names: ModuleNames, model: Any, site: CallSite, inputs: object
    ) -> str | None:
        """An outermost module is called. Returns its name, if it is a model or a loss."""
        if self.backward is not None:
            return None
        return self.run_hook(self._model_called, names, model, site, inputs)

    def _model_called(
        self, names: ModuleNames, model: Any, site: CallSite, inputs: object
    ) -> str | None:
        if name := names.of_model(self._session, model):
            self._checker.crashes.forget_test()
            self.log.model_called(site, inputs)
            submitting.submit(self._session, self, ModelCall(self._checker, name, inputs))
        return name

    def module_returned(self, scope: Scope, outputs: object) -> None:
        """It need be called only while there are `listeners`."""
        self._tell(lambda listener: listener.module_returned(scope, outputs))

    def model_returned(self, name: str, outputs: object) -> None:
        grad = self._framework.is_grad_enabled()
        if not grad or self._window.entries or self._checker.state.has_new_bad_values():
            # With gradients on, outputs are not yet a result: a mask may hide their NaNs.
            self.run_hook(self._model_returned, name, None if grad else outputs)

    def _model_returned(self, name: str, outputs: object) -> None:
        submitting.submit(self._session, self, ModelReturn(self._checker, name, outputs))

    # Other processes.

    def joined(self, peers: Peers) -> None:
        reporter = self._checker.reporter
        if reporter.origin_exchange is None or reporter.origin_exchange.peers is not peers:
            reporter.origin_exchange = OriginExchange(peers)

    def sending(self, op: str, collective_id: CollectiveId, tensors: object) -> None:
        """A collective, a send or a receive is about to start."""
        self.run_hook(self._sending, op, collective_id, tensors)
        self._tell(lambda listener: listener.sending(op, tensors))

    def _sending(self, op: str, collective_id: CollectiveId, tensors: object) -> None:
        floats = list(filter(self._framework.is_float, self._framework.parts(tensors)))
        # Flush even with no floats: the window may hold a receive buffer.
        self._window.flush(also=floats)
        if origin_exchange := self._checker.reporter.origin_exchange:
            exchanges.sending(self._checker.tracer, origin_exchange, op, collective_id, floats)

    def receiving(self, op: str, collective_id: CollectiveId, tensors: object) -> None:
        self.run_hook(exchanges.receiving, self._checker.tracer, op, collective_id, tensors)
        self._tell(lambda listener: listener.received(op, tensors))

    def origins_of(
        self, tensors: object, as_copies: bool = False
    ) -> list[StorageRecord | None] | None:
        """The record of each part of `tensors`, to send to another process.

        Pass `as_copies` if the tensors will be sent as contiguous copies.
        """
        return self.run_hook(self._origins_of, tensors, as_copies)

    def _origins_of(self, tensors: object, as_copies: bool) -> list[StorageRecord | None]:
        parts = self._framework.parts(tensors)
        self._flush_if_held(parts)
        return exchanges.export(self._checker.tracer, parts, as_copies)

    def came_with(self, tensors: object, origins: Sequence[StorageRecord | None]) -> None:
        """`tensors` came from another process, with these results of `origins_of`."""
        self.run_hook(exchanges.adopt, self._checker.tracer, tensors, origins)

    def culprit_of(self, error: BaseException) -> Culprit | None:
        return self.run_hook(self._checker.crashes.culprit, error)

    def _flush_if_held(self, parts: Sequence[Tensor]) -> None:
        if not self._held.isdisjoint(map(self._framework.key, parts)):
            self._window.flush()

    # Backward passes.

    def loss_scaled(self, loss: object, get_scale: Callable[[], float | None]) -> None:
        self._checker.stalls.loss_scale = get_scale
        is_scalar = self._framework.is_scalar(loss)
        self._unscaled_loss = self._framework.alias(loss) if is_scalar else None

    def scaler_updated(self) -> None:
        if not self.inner_guards:
            self._session.flush()
            self._checker.counter.scaler_updated()
            self._session.follow_step()

    def gradient_cleared(self, gradient: Callable[[], object]) -> None:
        """A gradient has been cleared by something that is not an op."""
        if self.has_bad_gradients() or self._checker.tracer.accidents or self._window.entries:
            self.run_hook(self._gradient_cleared, gradient)
            self._session.follow_step()

    def _gradient_cleared(self, gradient: Callable[[], object]) -> None:
        parts = self._framework.parts(gradient())
        self._flush_if_held(parts)
        self._checker.steps.zeroed(keys := set(map(self._framework.key, parts)))
        for key in keys:
            self._checker.tracer.storages.forget(key)

    @contextmanager
    def backward_pass(
        self, roots: Sequence[Any], accumulates: bool
    ) -> Iterator[BackwardPass | None]:
        """Wrap a call of `backward` or `grad`. Yields None if this thread is not being checked.

        Checkpointing runs passes within a pass. They all get the outermost one.
        """
        session, running = self._session, self.backward
        if running is None:
            self.log.backward_begins()
            if self.live:
                session.after_flush(self, self._checker.steps.forget_cleared)
            if accumulates and not self.inner_guards:
                self._checker.counter.backward_ran()
            session.follow_step()
            if not self.live:
                yield None
                return
            running = BackwardPass(self._checker.tracer.accidents, self._unscaled_loss)
            self.backward, self.in_step = running, False  # in case the last step raised
            self._unscaled_loss = None
        call = threading.get_ident(), tuple(roots)
        running.set_calls([*running.calls, call])
        try:
            yield running
            if len(running.calls) > 1:  # otherwise the window keeps the inner graph alive
                self.run_hook(self._window.flush)
        finally:
            running.set_calls([other for other in running.calls if other is not call])
            if not running.calls:
                self.backward = None
                if running.finding is not None:
                    session.owner.deliver(running.finding)

    def gradients_summed(
        self, gradients: Callable[[], Sequence[tuple[object, int | None]]]
    ) -> None:
        """The framework has summed the gradients of each of these nodes without running an op."""
        self._session.after_flush(self, nodes.trace_sums, self._checker, self.backward, gradients)

    def backward_ended(
        self,
        running: BackwardPass,
        roots: Sequence[Any],
        leaves: Callable[[], list[Tensor]],
        results: Sequence[Tensor | None] | None,
    ) -> None:
        """The outermost pass has ended. `results` is None if it accumulated into `leaves`."""
        self._checker.crashes.forget_test()
        if results is None:
            self._tell(lambda listener: listener.backward_ended(leaves))
        self.run_hook(self._backward_ended, running, roots, leaves, results)

    def _backward_ended(
        self,
        running: BackwardPass,
        roots: Sequence[Any],
        leaves: Callable[[], list[Tensor]],
        results: Sequence[Tensor | None] | None,
    ) -> None:
        roots = roots if running.unscaled_loss is None else [running.unscaled_loss]
        losses = self._framework.parts(list(filter(self._framework.is_scalar, roots)))
        self._window.flush(also=losses)
        gradients = results and [result for result in results if result is not None]
        self._checker.training.backward_ended(running, losses, leaves, gradients)

    def parameters(self) -> list[Tensor]:
        return [item.tensor for item in self._checker.reporter.inventory.parameters()]

    # Updates.

    def update_begins(self, update: Update, closure: Callable[[], Any] | None) -> Any:
        """An optimizer step begins. Returns the closure that the optimizer must use."""
        self.update = update
        if closure is None:
            return self._gradients_are_final(update)
        is_first = True

        def run_closure() -> Any:
            nonlocal is_first
            self.in_step = False
            loss = closure()
            if is_first:  # later calls are a line search, which may overshoot and recover
                is_first = False
                self._gradients_are_final(update)
            self.update, self.in_step = update, True
            return loss

        return run_closure

    def _gradients_are_final(self, update: Update) -> None:
        if not self.inner_guards:
            self._session.flush()
            self._checker.training.step_begins(update)
            self._session.follow_step()
        if self.live:
            self.run_hook(self._checker.training.update_begins, update)
            self._tell(lambda listener: listener.update_begins(update))
        self.in_step, self.log.write = True, None

    def update_ended(self, update: Update, completed: bool = True) -> None:
        training, clean = self._checker.training, False
        self.update, self.in_step = None, False
        if self.inner_guards or not completed:
            return
        try:
            if self.live:
                self._session.flush()
                clean = training.is_plainly_clean(update) or bool(
                    self.run_hook(training.update_ended, update)
                )
                self._tell(lambda listener: listener.update_ended(update))
        finally:
            self._session.run_locked(self, training.step_ended, update)
            self._checker.counter.step_ends(update.stepper, clean)
            self._session.follow_step()
