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

from finitely._core.patching import Function, overridden, patched
from finitely._guard.phases import BackwardPass
from finitely._guard.sites import site_of
from finitely.paddle import _internals
from finitely.paddle._guard import nodes
from finitely.paddle._guard.framework import pin_gradient
from finitely.paddle._guard.nodes import LEAVES, NODES, RECORD, Node
from finitely.paddle._guard.threads import Unobserved, live_thread, report, thread_state


def install(stack: ExitStack) -> None:
    stack.callback(NODES.sweep)
    stack.enter_context(patched(*_internals.RUN_BACKWARD, functools.partial(_following, True)))
    stack.enter_context(patched(*_internals.RUN_GRAD, functools.partial(_following, False)))
    stack.enter_context(overridden(PyLayer, "apply", _apply))
    stack.enter_context(patched(_internals.PyLayerContext, "__init__", _making_context))
    stack.enter_context(patched(_internals.PyLayerContext, "backward", _following_py_layer))


class Graph:
    """Of one backward pass, with those that run within it. Nodes are known by their addresses."""

    def __init__(self, running: BackwardPass) -> None:
        self.running = running
        self.edges: dict[int, list[int]] = {}
        self.interruption: BaseException | None = None

    def interrupt(self, error: BaseException) -> None:
        self.interruption, thread_state.thread = self.interruption or error, None

    def survey(self, roots: Sequence[Tensor]) -> None:
        """Learn the edges, and hook the nodes that no op showed, such as those of `auto_cast`."""
        outside = Node("", None, site_of(sys._getframe(1)), None)
        pending = [(node, outside) for node in map(_internals.node_of, roots) if node is not None]
        while pending:
            node, user = pending.pop()
            if (pointer := node.node_ptr()) in self.edges:
                continue
            following = node.next_functions
            self.edges[pointer] = [0 if n is None else n.node_ptr() for n in following]
            if (record := NODES.get(pointer)) is None:
                if (name := node.name()) == _internals.LEAF_NODE:
                    continue
                record = Node(_op_of(name), None, user.site, user.scope)
                if user.op and record.op != "cast":  # one op may make several nodes
                    record.op, record.kept = user.op, user.kept
                record.attach(node)
            pending += [(n, record) for n in following if n is not None]

    def leaves(self) -> list[tuple[int, Tensor]]:
        found = ((_internals.node_of(leaf), leaf) for leaf in list(LEAVES.values()))
        pairs = ((node.node_ptr(), leaf) for node, leaf in found if node is not None)
        return [(pointer, leaf) for pointer, leaf in pairs if pointer in self.edges]

    def gradients(self, returned: Sequence[tuple[Tensor, Any]]) -> list[tuple[Any, int | None]]:
        """Those that Paddle has returned, or else accumulated, each with its node."""
        if not returned:
            return [(_internals.gradient(leaf), pointer) for pointer, leaf in self.leaves()]
        found = ((_internals.node_of(source), gradient) for source, gradient in returned)
        pointers = ((node and node.node_ptr(), gradient) for node, gradient in found)
        return [(gradient, p if p in self.running.arrived else None) for p, gradient in pointers]

    def reached_leaves(self) -> list[Tensor]:
        reached = [leaf for _, leaf in self.leaves()]
        for leaf in reached:
            pin_gradient(leaf)
        return reached

    def release(self) -> None:
        for pointer in self.edges:
            if (record := NODES.get(pointer)) is not None and record.kept:
                record.kept.clear()


def _op_of(node_name: str) -> str:
    name = node_name.removeprefix(_internals.PY_LAYER_NODE).removesuffix("GradNode")
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _following(accumulates: bool, run: Function) -> Function:
    def run_backward(roots: Sequence[Tensor], *args: Any) -> Any:
        thread, outer, node = thread_state.thread, thread_state.graph, thread_state.node
        if thread is None:
            return run(roots, *args)
        with thread.backward_pass(roots, accumulates) as running:
            if running is None:
                return run(roots, *args)
            graph = outer or Graph(running)  # `recompute` runs a pass within the pass
            before = set(graph.edges)
            thread.run_hook(graph.survey, roots)
            thread_state.graph, thread_state.node = graph, None
            try:
                results = run(roots, *args)
                if not graph.interruption:
                    returned = [] if accumulates else list(zip(args[0], results, strict=True))
                    report(thread.gradients_summed, lambda: graph.gradients(returned))
            finally:
                thread_state.graph, thread_state.node = outer, node
                if outer is None:
                    thread_state.thread = thread
        if outer is not None:
            # Its nodes are freed now, and another inner pass may get their addresses.
            for pointer in graph.edges.keys() - before:
                if NODES.get(pointer):
                    del graph.edges[pointer]
            return results
        thread.log.writers.clear()  # gradients now lie where other tensors did
        if not args[1 if accumulates else 2]:  # the graph is not retained
            graph.release()
        if graph.interruption:
            raise graph.interruption
        thread.backward_ended(
            running, roots, graph.reached_leaves, None if accumulates else results
        )
        return results

    return run_backward


def _apply(layer: type, /, *args: Any, **kwargs: Any) -> Any:
    if (thread := live_thread()) is None:
        return _internals.apply_py_layer(layer, *args, **kwargs)
    record = Node(layer.__name__, None, site_of(sys._getframe(1)), thread_state.scope)
    record.is_traced_whole, record.recomputes = False, "Recompute" in layer.__name__
    thread_state.applying = record
    result = _internals.apply_py_layer(layer, *args, **kwargs)
    try:
        if (node := nodes.new_node(result)) is not None:
            record.attach(node)
            nodes.note_leaves(args)
    except Exception as error:
        thread.fault(error)
    return result


def _making_context(initialise: Function) -> Function:
    def make(context: Any, *args: Any) -> None:
        record, thread_state.applying = thread_state.applying, None
        setattr(context, RECORD, record)
        thread_state.context = weakref.ref(context) if record is None else None

    return make


def _following_py_layer(backward: Function) -> Function:
    """The node of a `PyLayer` never calls its hooks, so this does."""

    def run(context: Any, *upstreams: Any) -> Any:
        thread, record = live_thread(), getattr(context, RECORD, None)
        if thread is None or record is None or thread_state.graph is None:
            return backward(context, *upstreams)
        if record.is_traced_whole:  # one of our own ops
            with Unobserved():
                gradients = backward(context, *upstreams)
        else:
            report(thread.gradients_summed, lambda: [(upstreams, record.pointer)])
            outer, thread_state.node = thread_state.node, record
            try:
                if (recorder := thread_state.recorder) is not None and recorder.is_on:
                    thread.run_hook(recorder.node_begins, record, upstreams)
                gradients = backward(context, *upstreams)
            finally:
                thread_state.node = outer
        record.ran(gradients if isinstance(gradients, tuple | list) else (gradients,), upstreams)
        return gradients

    return run
