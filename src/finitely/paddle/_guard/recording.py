"""Shows each of Paddle's ops, and each node of a backward pass, to the recorder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from paddle import Tensor

from finitely._core import nests
from finitely._core.patching import Function
from finitely._diff import values
from finitely._diff.journal import Action, plain_arguments
from finitely._diff.recorder import Recorder, Started
from finitely._diff.sketching import Flat
from finitely._guard.events import GuardedThread
from finitely._guard.families import names
from finitely.paddle import _buffers as buffers
from finitely.paddle import _internals
from finitely.paddle._guard.framework import key, parts
from finitely.paddle._guard.plans import COPIES, Plan
from finitely.paddle._guard.threads import thread_state

_RANDOM = names("""
    gaussian gaussian_inplace truncated_gaussian_random uniform uniform_inplace randint randperm
    bernoulli binomial multinomial exponential poisson random gumbel_softmax standard_gamma
""")
_COPIES = COPIES - names("full full_like fill full_with_tensor")
_COPIES |= names("reshape flatten squeeze unsqueeze expand")
# Paddle does not tell the names of an op's attributes. These are torch's, by position.
_ATTRIBUTES = {
    "layer_norm": {3: "eps"},
    "group_norm": {3: "eps"},
    "instance_norm": {3: "eps"},
    "batch_norm": {7: "eps"},
    "gelu": {1: "approximate"},
    "leaky_relu": {1: "negative_slope"},
    "dropout": {2: "p", 3: "is_test", 4: "mode"},
}


class PaddleRecorder(Recorder):
    """Paddle sums gradients unseen, so they are followed along the graph and not by storage."""

    def __init__(self, session: Any) -> None:
        super().__init__(session, "paddle", _flatten, sees_frees=False)
        self._sent: dict[int, list[int]] = {}  # the gradients for each node, by its address
        self._accumulated: dict[int, tuple[int, int]] = {}  # a step and a value, by leaf

    def run(
        self, thread: GuardedThread, plan: Plan, run: Function, args: Any, kwargs: Any
    ) -> object:
        """`run` is the op's wrapper, which has called this."""
        is_hidden = thread.in_step and thread.update is not None and thread.update.can_stop
        targets = (
            [] if is_hidden else thread.run_quick_hook(parts, plan.written(args, kwargs)) or []
        )
        started = (
            thread.run_quick_hook(self._begin, plan, args, kwargs, targets) if targets else None
        )
        thread_state.is_recording, thread_state.last_node = True, None
        try:
            result = run(*args, **kwargs)
        finally:
            thread_state.is_recording = False
        if not is_hidden and (started or not targets):
            thread.run_quick_hook(self._ran, plan, args, kwargs, result, targets, started)
        return result

    def _begin(self, plan: Plan, args: Any, kwargs: Any, targets: list[Tensor]) -> Started | None:
        read = [value for name, value in plan.bind(args, kwargs).items() if name not in plan.unread]
        return self.begin(self.context(plan.name), read, targets)

    def _ran(
        self,
        plan: Plan,
        args: Any,
        kwargs: Any,
        result: Any,
        targets: list[Tensor],
        started: Started | None,
    ) -> None:
        action, made, bases = _action(plan, args, kwargs), parts(result), parts(args[:1])
        numbers = []
        if plan.is_uninitialised:
            return self.allocated(result)
        if not targets and made and bases and key(made[0]) == key(bases[0]):
            self.viewed(self.context(plan.name), action._replace(kind=values.VIEW), bases[0], made)
        elif started := started or self._begin(plan, args, kwargs, []):
            shared = set(map(key, parts([args, kwargs])))
            fresh = [part for part in made[: plan.results] if key(part) not in shared]
            is_partial = plan.base in ("setitem", "index_put", "scatter", "index_add")
            numbers = self.end(started, action, [*fresh, *targets], len(fresh), None, is_partial)
        else:
            for part in made:
                self.memory.forget(part)
        if (node := thread_state.last_node) is not None:
            thread_state.last_node = None
            saved = [*started.sources, *numbers[:1]] if started and not plan.is_linear else []
            node.recorded = action, saved

    def node_ran(
        self, node: Any, edges: Sequence[int], gradients: Any, upstreams: Sequence[Any]
    ) -> None:
        at, given = self.context(node.op), self._sent.pop(node.pointer, [])
        if not self.chooses(at):
            return
        if not given:
            given = self._unknown(at, upstreams)
        action, saved = node.recorded or (Action(values.OP, node.op), [])
        kind = values.COPY if action.kind == values.COPY and len(given) == 1 else values.OP
        op = f"{node.op}_grad"
        outputs = [self.parts(one) for one in nests.leaves(gradients, nests.children_of_builtin)]
        if len(outputs) != len(edges):  # an operand that has no gradient may have no edge
            outputs, edges = list(filter(None, outputs)), list(filter(None, edges))
        for position, (output, edge) in enumerate(zip(outputs, edges, strict=False)):
            for part in output if edge else ():
                if node.is_traced_whole:
                    own = Action(kind, op, f"{node.op}_backward", action.arguments, "", position)
                    number = self.journal.add(own, at, part, [*given, *saved], True)
                else:
                    number = self.memory.read(part, at).number
                self._sent.setdefault(edge, []).append(number)

    def node_begins(self, node: Any, upstreams: Sequence[Any]) -> None:
        """A hand-written backward is about to run ops on these."""
        at, given = self.context(node.op), self._sent.get(node.pointer, [])
        for part in self.parts(upstreams):
            self._adopt(part, at, given)

    def backward_ended(self, leaves: Any) -> None:
        at = replace(self.context("backward"), phase="backward")
        for leaf in leaves():
            sent = self._sent.get(_internals.node_of(leaf).node_ptr(), [])
            step, earlier = self._accumulated.get(key(leaf), (-1, 0))
            for part in self.parts(_internals.gradient(leaf)):
                number = self._adopt(part, at, [*sent, *[earlier] * (step == at.step.number)])
                self._accumulated[key(leaf)] = at.step.number, number
        self._sent.clear()
        super().backward_ended(leaves)

    def _adopt(self, total: Tensor, at: Any, terms: list[int]) -> int:
        self.memory.forget(total)
        action = Action(values.COPY if len(terms) == 1 else values.OP, "add", "add")
        return self.memory.write(total, action, at, terms)

    def _unknown(self, at: Any, upstreams: Sequence[Any]) -> list[int]:
        """The gradients of a root, or of a node after those that are not recorded."""
        kind = values.OUTSIDE if self.memory.has_gaps else values.OP
        action = Action(kind, "ones_like", "ones_like")
        return [self.journal.add(action, at, part, [], True) for part in self.parts(upstreams)]


def _action(plan: Plan, args: Any, kwargs: Any) -> Action:
    known = _ATTRIBUTES.get(plan.base, {})
    bound = plan.bind(args, kwargs).items()
    named = {known.get(position, name): value for position, (name, value) in enumerate(bound)}
    kind = values.COPY if plan.base in _COPIES else values.OP
    if plan.base == "gelu":
        named["approximate"] = "tanh" if named.get("approximate") else "none"
    if plan.base in _RANDOM or (plan.base == "dropout" and named["p"] and not named["is_test"]):
        kind = values.RANDOM
    return Action(kind, plan.name, plan.family, plain_arguments(named))


def _flatten(tensor: Tensor, dtype: str | None) -> Flat:
    tensor = buffers.plain(tensor)
    if dtype is not None:
        is_refused = dtype == "float64" and not tensor.place.is_gpu_place()
        tensor = (tensor.cpu() if is_refused else tensor).astype(dtype)
    elif tensor.is_complex():
        tensor = tensor.as_real()
    address = tensor.data_ptr() if buffers.on_host(tensor) else 0
    return Flat(tensor, buffers.device_type(tensor), address)
