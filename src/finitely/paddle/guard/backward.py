"""Hooks on backward passes, and on the hand-written gradients of `PyLayer`."""

from __future__ import annotations

import functools
import re
import sys
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from paddle import Tensor
from paddle.autograd import PyLayer

from finitely.paddle import private
from finitely.paddle.guard import nodes
from finitely.paddle.guard.framework import parts, pin_gradient
from finitely.paddle.guard.nodes import LEAVES, NODES, RECORD, Node
from finitely.paddle.guard.threads import Unobserved, attend, here, live_session
from finitely.patching import Function, overridden, patched
from finitely.tracing.ledger import Stain
from finitely.tracing.session import Session
from finitely.tracing.sites import site_of


def install(stack: ExitStack) -> None:
    stack.callback(NODES.sweep)
    stack.enter_context(patched(*private.RUN_BACKWARD, functools.partial(_following, True)))
    stack.enter_context(patched(*private.RUN_GRAD, functools.partial(_following, False)))
    stack.enter_context(overridden(PyLayer, "apply", _apply))
    stack.enter_context(patched(private.PyLayerContext, "__init__", _making_context))
    stack.enter_context(patched(private.PyLayerContext, "backward", _following_py_layer))


class Pass:
    """One backward pass, with those that run within it. Nodes are known by their addresses."""

    def __init__(self) -> None:
        self.edges: dict[int, list[int]] = {}
        self.arrived: dict[int, list[Stain]] = {}  # the bad gradients on their way to each node
        self.interruption: BaseException | None = None

    def interrupt(self, error: BaseException) -> None:
        self.interruption, here.session = self.interruption or error, None

    def survey(self, roots: Sequence[Tensor]) -> None:
        """Learn the edges, and hook the nodes that no op showed, such as those of `auto_cast`."""
        outside = Node("", None, site_of(sys._getframe(1)), None)
        pending = [(node, outside) for node in map(private.node_of, roots) if node is not None]
        while pending:
            node, user = pending.pop()
            if (pointer := node.node_ptr()) in self.edges:
                continue
            following = node.next_functions
            self.edges[pointer] = [0 if n is None else n.node_ptr() for n in following]
            if (record := NODES.get(pointer)) is None:
                if (name := node.name()) == private.LEAF_NODE:
                    continue
                record = Node(_op_of(name), None, user.site, user.scope)
                if user.op and record.op != "cast":  # one op may make several nodes
                    record.op, record.kept = user.op, user.kept
                record.attach(node)
            pending += [(n, record) for n in following if n is not None]

    def leaves(self) -> list[tuple[int, Tensor]]:
        found = ((private.node_of(leaf), leaf) for leaf in list(LEAVES.values()))
        pairs = ((node.node_ptr(), leaf) for node, leaf in found if node is not None)
        return [(pointer, leaf) for pointer, leaf in pairs if pointer in self.edges]

    def hand_over(self, session: Session, returned: Sequence[tuple[Tensor, Any]]) -> None:
        """Give their origins to the gradients that Paddle has accumulated or returned."""
        strays = [stain for stains in self.arrived.values() for stain in stains]
        for source, gradient in returned:
            node = private.node_of(source)
            for part in parts(gradient):
                nodes.inherit(session, part, self.arrived.get(node and node.node_ptr()) or strays)
        for pointer, leaf in self.leaves() if not returned else ():
            for part in parts(private.gradient(leaf)):
                nodes.inherit(session, part, self.arrived.pop(pointer, ()))

    def release(self) -> None:
        for pointer in self.edges:
            if (record := NODES.get(pointer)) is not None and record.kept:
                record.kept.clear()


def _op_of(node_name: str) -> str:
    name = node_name.removeprefix(private.PY_LAYER_NODE).removesuffix("GradNode")
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _following(accumulates: bool, run: Function) -> Function:
    def run_backward(roots: Sequence[Tensor], *args: Any) -> Any:
        session, outer, node = here.session, here.backward, here.node
        if session is not None and accumulates and outer is None:
            session.clock.backward_ran()
        if session is None or not session.live:
            return run(roots, *args)
        running, unscaled = outer or Pass(), None
        if outer is None:  # `recompute` runs a pass within the pass
            unscaled, here.unscaled_loss = here.unscaled_loss, None
            session.training.backward_begins()
            if session.steps.marks:
                session.attend(session.steps.forget_cleared)
                session.refresh()
        before = set(running.edges)
        attend(session, running.survey, roots)
        here.backward, here.node, session.training.in_backward = running, None, True
        try:
            results = run(roots, *args)
            if running.arrived and not running.interruption:
                returned = [] if accumulates else list(zip(args[0], results, strict=True))
                attend(session, running.hand_over, session, returned)
        finally:
            here.backward, here.node, session.training.in_backward = outer, node, bool(outer)
            if outer is None:
                here.session = session
        if outer is not None:
            # Its nodes are freed now, and another inner pass may get their addresses.
            for pointer in running.edges.keys() - before:
                if NODES.get(pointer):
                    del running.edges[pointer]
            return results
        if not args[1 if accumulates else 2]:  # the graph is not retained
            running.release()
        if running.interruption:
            raise running.interruption
        gradients = None if accumulates else [r for r in results if r is not None]
        session.attend(_ended, session, running, roots, unscaled, gradients)
        return results

    return run_backward


def _ended(session: Session, running: Pass, roots: Any, unscaled: Any, returned: Any) -> None:
    def leaves() -> list[Tensor]:
        reached = [leaf for _, leaf in running.leaves()]
        for leaf in reached:
            pin_gradient(leaf)
        return reached

    scalars = [root for root in roots if all(length == 1 for length in root.shape)]
    session.deaths.moved_on()
    session.training.backward_ended(scalars if unscaled is None else [unscaled], leaves, returned)


def _apply(layer: type, /, *args: Any, **kwargs: Any) -> Any:
    if (session := live_session()) is None:
        return private.apply_py_layer(layer, *args, **kwargs)
    record = Node(layer.__name__, None, site_of(sys._getframe(1)), here.scope)
    record.is_traced_whole, record.recomputes = False, "Recompute" in layer.__name__
    here.applying = record
    result = private.apply_py_layer(layer, *args, **kwargs)
    try:
        if (node := nodes.new_node(result)) is not None:
            record.attach(node)
            nodes.note_leaves(args)
    except Exception as error:
        session.fault(error)
    return result


def _making_context(initialise: Function) -> Function:
    def make(context: Any, *args: Any) -> None:
        record, here.applying = here.applying, None
        setattr(context, RECORD, record)
        here.context = weakref.ref(context) if record is None else None

    return make


def _following_py_layer(backward: Function) -> Function:
    """The node of a `PyLayer` never calls its hooks, so this does."""

    def run(context: Any, *upstreams: Any) -> Any:
        session, record = live_session(), getattr(context, RECORD, None)
        if session is None or record is None or here.backward is None:
            return backward(context, *upstreams)
        if record.is_traced_whole:  # one of our own ops
            with Unobserved():
                gradients = backward(context, *upstreams)
        else:
            for part in parts(upstreams):
                arrived = here.backward.arrived.get(record.pointer, ())
                attend(session, nodes.inherit, session, part, arrived)
            outer, here.node = here.node, record
            try:
                gradients = backward(context, *upstreams)
            finally:
                here.node = outer
        record.ran(gradients if isinstance(gradients, tuple | list) else (gradients,), upstreams)
        return gradients

    return run
