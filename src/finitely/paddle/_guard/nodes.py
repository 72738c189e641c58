"""The nodes of the backward graph: the forward call of each, and what its gradient held."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from paddle import Tensor

from finitely._core import nests
from finitely._core.formats import NON_FINITE
from finitely._guard.context import Scope
from finitely._guard.entries.nodes import NodeRun
from finitely._guard.events import GuardedThread
from finitely._guard.provenance.calls import Call, Flow, Operand, feeds_a_mask
from finitely._guard.sites import CallSite
from finitely.paddle import _buffers as buffers
from finitely.paddle import _internals
from finitely.paddle._guard.framework import key, parts
from finitely.paddle._guard.plans import Plan
from finitely.paddle._guard.registry import Nodes
from finitely.paddle._guard.threads import Unobserved, report, thread_state
from finitely.paddle._scans import kinds_in_place as kinds

RECORD = "_finitely_node"  # on the context of a `PyLayer`

_MASKS = ("where", "masked_fill", "getitem", "masked_select")


class Node:
    """What is known of one of Paddle's nodes."""

    __slots__ = (
        "hook",
        "is_traced_whole",
        "kept",
        "op",
        "plan",
        "pointer",
        "recomputes",
        "recorded",
        "scope",
        "site",
    )

    def __init__(self, op: str, plan: Plan | None, site: CallSite, scope: Scope | None) -> None:
        self.op, self.plan, self.site, self.scope = op, plan, site, scope
        self.is_traced_whole, self.recomputes, self.pointer = True, False, 0
        self.kept: dict[str, Tensor] = {}  # operands and results, which the node has saved too
        self.recorded: Any = None  # what the recorder knows of the forward op

    def attach(self, node: Any) -> None:
        self.pointer = node.node_ptr()
        self.hook: Any = self.ran
        _internals.call_after(node, self.hook)
        NODES.add(self)

    def is_alive(self) -> bool:
        return sys.getrefcount(self.hook) > 2  # two are ours; a third is that of Paddle's node

    def ran(self, gradients: tuple[Any, ...], upstreams: tuple[Any, ...]) -> tuple[None, ...]:
        thread, graph = thread_state.thread, thread_state.graph
        if thread is not None and graph is not None and thread.live:
            outer, thread_state.node = thread_state.node, self
            try:
                if (recorder := thread_state.recorder) is not None and recorder.is_on:
                    edges = graph.edges.get(self.pointer, [])
                    thread.run_hook(recorder.node_ran, self, edges, gradients, upstreams)
                if self.pointer in graph.running.arrived or not _are_clean(thread, gradients):
                    with Unobserved():
                        report(thread.happened, self._run(graph, gradients, upstreams))
                else:
                    thread.checked.ops += 1
            except Exception as error:
                thread.fault(error)
            except BaseException as error:
                graph.interrupt(error)
            finally:
                thread_state.node = outer
        return _internals.unchanged(gradients)

    def _run(self, graph: Any, gradients: Any, upstreams: Any) -> NodeRun:
        outputs, given = (
            [parts(one) for one in nests.leaves(gradients, nests.children_of_builtin)],
            parts(upstreams),
        )
        describe = functools.partial(self._call, graph.edges) if self.is_traced_whole else None
        edges = graph.edges.get(self.pointer, [])
        return NodeRun(graph.running, self.pointer, self.op, given, outputs, edges, describe)

    def _call(self, edges: dict[int, list[int]], operands: list[Operand]) -> Call:
        operands += [Operand(name, tensor) for name, tensor in self.kept.items()]
        flow = Flow.POINTWISE if self.plan and self.plan.flow is Flow.POINTWISE else Flow.ALL
        is_cast = self.op == "cast"
        return Call(
            op=f"{self.op}_grad",
            family=f"{self.op}_grad",
            flow=Flow.MOVE if is_cast else flow,
            operands=operands,
            replay=(lambda flags, *_: sum(flags[1:], flags[0])) if is_cast else None,
            saved=lambda: self.kept,
            masked_later=functools.partial(self._was_masked, edges),
        )

    def _was_masked(self, edges: dict[int, list[int]]) -> bool:
        """Whether the forward result went into `where` or the like soon after."""
        masks = (p for p in edges if (node := NODES.get(p)) and node.op in _MASKS)
        return feeds_a_mask(self.pointer, masks, lambda pointer: edges.get(pointer, ()))


NODES = Nodes[Node]()
# By id. Paddle has no way from the node that accumulates a gradient to its tensor.
LEAVES: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def remember(plan: Plan, args: tuple[Any, ...], result: Any) -> Node | None:
    """Hook the node that an op has made, if it has made one."""
    if (node := new_node(result)) is None:
        return None
    record = Node(plan.base, plan, thread_state.site_of(sys._getframe(2)), thread_state.scope)
    record.attach(node)
    if thread_state.is_recording:
        thread_state.last_node = record
    if thread_state.context is not None:
        context, thread_state.context = thread_state.context(), None
        if context is not None and node.name().startswith(_internals.PY_LAYER_NODE):
            setattr(context, RECORD, record)
    note_leaves(args)
    if plan.has_poles and isinstance(result, Tensor):
        # What the causes will ask for.
        names = ("self", "other") if plan.base in ("divide", "pow", "atan2") else ("self",)
        if plan.writes or plan.base in ("sqrt", "std", "norm"):
            NODES.keep(record, {"result": result})
        else:
            operands = zip(names, args, strict=False)
            NODES.keep(record, {name: x for name, x in operands if isinstance(x, Tensor)})
    return record


def new_node(result: Any) -> Any:
    for output in result if isinstance(result, tuple | list) else (result,):
        if isinstance(output, Tensor) and not output.stop_gradient and not output.is_leaf:
            node = _internals.node_of(output)
            if node is not None and NODES.get(node.node_ptr()) is None:
                return node
    return None


def note_leaves(args: Sequence[Any]) -> None:
    for value in args:
        if isinstance(value, Tensor):
            if not value.stop_gradient and value.is_leaf and id(value) not in LEAVES:
                LEAVES[id(value)] = value
        elif type(value) in (list, tuple) and value and isinstance(value[0], Tensor):
            note_leaves(value)


def keep_bad_values(
    record: Node, values: Sequence[Tensor], has_origin: Callable[[Tensor, bool], bool]
) -> None:
    """The op of this node has met or made bad values, which its gradient may inherit."""
    if record.plan is None or record.plan.is_linear:
        return
    multiplies = record.plan.base == "multiply" or record.plan.flow is Flow.MATMUL
    known = {tensor.data_ptr() for tensor in record.kept.values()}
    for position, value in enumerate(values):
        if value.data_ptr() not in known and has_origin(value, multiplies):
            NODES.keep(record, {f"saved tensor {position}": value})


def _are_clean(thread: GuardedThread, gradients: Any) -> bool:
    """Whether all are finite, on the host, and in storages that are not tracked."""
    for gradient in nests.leaves(gradients, nests.children_of_builtin):
        if gradient is None or not _internals.has_memory(gradient):
            continue
        if thread.defers_host or not buffers.on_host(gradient) or kinds(gradient, NON_FINITE):
            return False
        if gradient.is_dense() and thread.tracks_storage(key(gradient)):
            return False
    return True
