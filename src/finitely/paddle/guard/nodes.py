"""The nodes of the backward graph: the forward call of each, and what its gradient held.

A node runs in C++, and is seen only when it is done. By then it may have overwritten its upstream
gradient, so each node hands what it knows of its bad gradients along its edges.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from paddle import Tensor

from finitely.kernels.formats import NON_FINITE
from finitely.paddle import buffers, private
from finitely.paddle.guard.framework import key, parts, region
from finitely.paddle.guard.plans import Plan
from finitely.paddle.guard.registry import Nodes
from finitely.paddle.guard.threads import attend, here
from finitely.paddle.scans import kinds_in_place as kinds
from finitely.tracing.calls import Call, Flow, Operand
from finitely.tracing.ledger import Stain
from finitely.tracing.propagation import is_mask
from finitely.tracing.session import Session
from finitely.tracing.sites import Site, site_of
from finitely.tracing.trails import Scope

RECORD = "_finitely_node"  # on the context of a `PyLayer`

_MASKS = ("where", "masked_fill", "getitem", "masked_select")
_FARTHEST_MASK = 4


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
        "scope",
        "site",
    )

    def __init__(self, op: str, plan: Plan | None, site: Site, scope: Scope | None) -> None:
        self.op, self.plan, self.site, self.scope = op, plan, site, scope
        self.is_traced_whole, self.recomputes, self.pointer = True, False, 0
        self.kept: dict[str, Tensor] = {}  # operands and results, which the node has saved too

    def attach(self, node: Any) -> None:
        self.pointer = node.node_ptr()
        self.hook: Any = self.ran
        private.call_after(node, self.hook)
        NODES.add(self)

    def is_alive(self) -> bool:
        return sys.getrefcount(self.hook) > 2  # beside ours and the call's, the node's

    def ran(self, gradients: tuple[Any, ...], upstreams: tuple[Any, ...]) -> tuple[None, ...]:
        session, running = here.session, here.backward
        if session is not None and running is not None and session.live:
            try:
                arrived = running.arrived.pop(self.pointer, [])
                if not _are_clean(session, gradients):
                    attend(session, self._trace, session, gradients, upstreams, arrived)
            except Exception as error:
                session.fault(error)
            except BaseException as error:
                running.interrupt(error)
        return private.unchanged(gradients)

    def _trace(
        self, session: Session, gradients: Any, upstreams: Any, arrived: list[Stain]
    ) -> None:
        tracer, outer, outputs = session.tracer, here.node, list(_flat(gradients))
        here.node = self
        try:
            if self.is_traced_whole:
                call = self._call(session, parts(upstreams), arrived, parts(outputs))
                handed_on = {key(upstream) for upstream in parts(upstreams)}
                for part in parts(outputs):
                    if key(part) not in handed_on:  # its address may be that of a dead tensor
                        tracer.ledger.forget(key(part))
                for part in parts(outputs):
                    session.op_ran(_towards(call, part), [part], in_place=False, grad=True)
            stains = [[tracer.look(part, self.op) for part in parts(out)] for out in outputs]
        finally:
            here.node = outer
        edges = here.backward.edges.get(self.pointer, [])
        for position, found in enumerate(stains):
            for stain in [stain.frozen() for stain in found if stain]:
                for pointer in [edges[position]] if len(edges) == len(outputs) else edges:
                    here.backward.arrived.setdefault(pointer, []).append(stain)

    def _call(
        self, session: Session, upstreams: list[Tensor], arrived: list[Stain], outputs: list[Tensor]
    ) -> Call:
        written, operands = {output.data_ptr() for output in outputs}, []
        for upstream in upstreams:
            is_gone = upstream.data_ptr() in written
            before = None if is_gone else buffers.as_array(upstream)
            stains: list[Any] = [s for s in arrived if s.values.shape == tuple(upstream.shape)]
            if not is_gone and not kinds(upstream):
                stains = []
            elif not stains and not is_gone and session.tracer.shadow(upstream):
                stains = [session.tracer.look(upstream, self.op)]  # given, or made by a hook
            operands += [
                Operand("the gradient", upstream, overwritten=True, before=before, stain=stain)
                for stain in stains or [None]
            ]
        operands += [Operand(name, tensor) for name, tensor in self.kept.items()]
        flow = Flow.POINTWISE if self.plan and self.plan.flow is Flow.POINTWISE else Flow.ALL
        is_cast = self.op == "cast"
        return Call(
            op=f"{self.op}_grad",
            family=f"{self.op}_grad",
            flow=Flow.MOVE if is_cast else flow,
            operands=operands,
            replay=(lambda flags, _: sum(flags[1:], flags[0])) if is_cast else None,
            saved=lambda: {name: buffers.as_array(tensor) for name, tensor in self.kept.items()},
            masked_later=self._was_masked,
        )

    def _was_masked(self) -> bool:
        """Whether the forward result went into `where` or the like soon after."""
        edges = here.backward.edges
        near = {p for p in edges if (node := NODES.get(p)) and node.op in _MASKS}
        for _ in range(_FARTHEST_MASK):
            near = {following for pointer in near for following in edges.get(pointer, ())}
            if self.pointer in near:
                return True
        return False


NODES = Nodes()
# By id. Paddle has no way from the node that accumulates a gradient to its tensor.
LEAVES: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def remember(plan: Plan, args: tuple[Any, ...], result: Any) -> None:
    """Hook the node that an op has made, if it has made one."""
    if (node := new_node(result)) is None:
        return
    record = Node(plan.base, plan, site_of(sys._getframe(2)), here.scope)
    record.attach(node)
    if here.context is not None:
        context, here.context = here.context(), None
        if context is not None and node.name().startswith(private.PY_LAYER_NODE):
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


def new_node(result: Any) -> Any:
    for output in result if isinstance(result, tuple | list) else (result,):
        if isinstance(output, Tensor) and not output.stop_gradient and not output.is_leaf:
            node = private.node_of(output)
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
    session: Session, plan: Plan, values: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    """An op has met or made bad values, which its gradient may inherit."""
    made = next((out for out in outputs if not (out.stop_gradient or out.is_leaf)), None)
    record = None if made is None else NODES.get(private.node_of(made).node_ptr())
    if record is None or record.plan is not plan or plan.is_linear:
        return
    multiplies = plan.base == "multiply" or plan.flow is Flow.MATMUL
    known = {tensor.data_ptr() for tensor in record.kept.values()}
    for position, value in enumerate(values):
        shadow = None if value.data_ptr() in known else session.tracer.shadow(value)
        if shadow and shadow.kinds and (multiplies or not all(map(is_mask, shadow.trails))):
            NODES.keep(record, {f"saved tensor {position}": value})


def inherit(session: Session, gradient: Tensor, arrived: Sequence[Stain]) -> None:
    """Paddle has summed `gradient` from these, out of sight."""
    tracer = session.tracer
    trails = [trail for stain in arrived if (trail := stain.culprit())]
    if trails and (found := kinds(gradient)):
        if (shadow := tracer.shadow(gradient)) and shadow.kinds:  # as an earlier pass left it
            trails += shadow.trails
        tracer.ledger.forget(key(gradient))
        stain = Stain(buffers.as_array(gradient), found, [])
        tracer.record(gradient, replace(stain, trails=[max(trails, key=lambda t: t.weight)]))


def _towards(call: Call, gradient: Tensor) -> Call:
    """The gradient of an operand that was broadcast is a sum, and so not pointwise."""
    sizes = (buffers.size(operand.tensor) for operand in call.operands)
    return replace(call, flow=Flow.ALL) if buffers.size(gradient) < max(sizes, default=0) else call


def _flat(slots: Any) -> Iterator[Tensor | None]:
    for slot in slots:
        yield from slot if isinstance(slot, list) else (slot,)


def _are_clean(session: Session, gradients: Any) -> bool:
    ledger, clean = session.tracer.ledger, True
    for gradient in gradients:
        if type(gradient) is list:
            clean &= _are_clean(session, gradient)
        elif gradient is None or not private.has_memory(gradient):
            continue
        elif kinds(gradient, NON_FINITE):
            clean = False
        elif gradient.is_dense() and key(gradient) in ledger.shadows and region(gradient).whole:
            ledger.forget(key(gradient))
    return clean
