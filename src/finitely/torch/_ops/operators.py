"""The kernels as torch operators, `torch.ops.finitely.*`, with their rules for shapes and vmap.

They take arguments that `finitely._ops` has checked. An axis is never negative.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finitely._kernels.backends import STATISTICS, Backend, Layout, Objective, select
from finitely._numpy.views import view_of
from finitely._ops.arguments import overlap_error, without_axis
from finitely._ops.row_ops import ROW_OPS, RowOp
from finitely.torch import _internals
from finitely.torch._ops import buffers
from finitely.torch._ops.buffers import working_type

# `torch.library.custom_op` would import the compiler on its first call, which takes seconds.
library = torch.library.Library("finitely", "DEF")

OBJECTIVE = "Tensor target, Tensor? weight, int axis, int ignore_index, float smoothing, float? cap"
_Empty = Callable[[Tensor, Sequence[int], torch.dtype], Tensor]


def backend_for(tensor: Tensor) -> Backend:
    if not tensor.is_cpu:
        return select(tensor.device.type)
    _share_threads()
    return select("cpu")


@functools.cache
def _share_threads() -> None:
    from finitely.torch._threads import share_threads  # loads Numba, which a GPU does not need

    share_threads()


class Operator:
    """Calls its kernel directly when the dispatcher has nothing to add, which saves 15 µs."""

    def __init__(self, registered: Any, kernel: Callable[..., Any]) -> None:
        self.registered = registered
        self.kernel = kernel

    def __call__(self, *arguments: Any) -> Any:
        """Not differentiable: `finitely.torch._ops.derivatives` wraps it."""
        if not torch.compiler.is_compiling() and _internals.dispatcher_is_idle(arguments):
            return self.kernel(*arguments)
        return self.registered(*arguments)


def define(
    schema: str, real: Callable[..., Any], fake: Callable[..., Any], vmap: Any = None
) -> Operator:
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    parameters = enumerate(_internals.schema(_overload(name)).arguments)
    tensors = [(n, given.name) for n, given in parameters if "Tensor" in str(given.type)]

    @_internals.hide_from_compiler
    def kernel(*arguments: Any) -> Any:
        for position, parameter in tensors:
            buffers.check_memory(name, parameter, arguments[position])
        return real(*arguments)

    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"finitely::{name}", fake, lib=library)
    if vmap is not None:
        torch.library.register_vmap(f"finitely::{name}", vmap, lib=library)
    return Operator(_overload(name), kernel)


def _overload(name: str) -> Any:
    return getattr(torch.ops.finitely, name).default


def contiguous(x: Tensor, room: Tensor | None = None) -> Tensor:
    """`x`, or a copy of it. The copy goes into `room`, if that is given."""
    return x if x.is_contiguous() else (buffers.empty_like(x) if room is None else room).copy_(x)


def _row_forward(op: RowOp, x: Tensor, axis: int) -> Any:
    result = _per_row(x, axis, 1, buffers.empty) if op.reduces else buffers.empty_like(x)
    outputs = result if op.reduces else (result,)
    op.forward(backend_for(x), contiguous(x), Layout.of(x.shape, axis), *outputs)
    return result


def _row_into(op: RowOp, x: Tensor, axis: int, out: Tensor) -> None:
    if _overlap(x, out):
        raise overlap_error(op.name, out.data_ptr() - x.data_ptr())
    if out.is_contiguous():
        op.forward(backend_for(x), contiguous(x), Layout.of(x.shape, axis), out)
        torch.autograd.graph.increment_version(out)
    else:
        out.copy_(_row_forward(op, x, axis))


def _overlap(a: Tensor, b: Tensor) -> bool:
    if a.is_contiguous() and b.is_contiguous():
        return -b.nbytes < b.data_ptr() - a.data_ptr() < a.nbytes
    item = np.dtype(f"V{a.itemsize}")  # NumPy only compares addresses, so any device will do
    x, y = (
        view_of(t.data_ptr(), t.shape, [s * t.itemsize for s in t.stride()], item, t)
        for t in (a, b)
    )
    return np.shares_memory(x, y)


def _row_backward(op: RowOp, saved: Tensor, *arguments: Any) -> Tensor:
    *arrays, axis = arguments
    out, layout = buffers.empty_like(saved), Layout.of(saved.shape, axis)
    source = contiguous(saved, out if op.reduces else None)
    op.backward(backend_for(saved), source, layout, *map(contiguous, arrays), out)
    return out


def _per_row(x: Tensor, axis: int, count: int, empty: _Empty) -> tuple[Tensor, ...]:
    """`count` results, and then the statistics."""
    rows, dtype = without_axis(x.shape, axis), working_type(x)
    return *[empty(x, rows, dtype) for _ in range(count)], empty(x, (STATISTICS, *rows), dtype)


def fake_empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def fake_like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def objective_of(
    class_count: int, target: Tensor, weight: Tensor | None, _axis: int, *options: Any
) -> Objective:
    """From the arguments that `OBJECTIVE` lists."""
    weight = None if weight is None else weight.contiguous()
    return Objective(class_count, contiguous(target), target.is_floating_point(), weight, *options)


def rows_forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, axis: int, *options: Any
) -> tuple[Tensor, ...]:
    outputs, layout = _per_row(logits, axis, 2, buffers.empty), Layout.of(logits.shape, axis)
    objective = objective_of(layout.classes, target, weight, axis, *options)
    backend_for(logits).cross_entropy(contiguous(logits), objective, layout, *outputs)
    return outputs


def rows_backward(
    logits: Tensor, objective: Objective, axis: int, statistics: Tensor, *upstreams: Tensor | None
) -> Tensor:
    """The gradient is the only large allocation: strided logits are copied into it first."""
    out = buffers.empty_like(logits)
    source = contiguous(logits, out)
    of_loss, of_logsumexp = [None if u is None else u.contiguous() for u in upstreams]
    layout, statistics = Layout.of(logits.shape, axis), statistics.contiguous()
    backend = backend_for(logits)
    backend.cross_entropy_backward(
        source, objective, layout, statistics, of_loss, of_logsumexp, out
    )
    return out


def _cross_entropy_backward(
    logits: Tensor, statistics: Tensor, of_loss: Tensor | None, of_lse: Tensor | None, *rest: Any
) -> Tensor:
    axis = rest[2]
    objective = objective_of(logits.shape[axis], *rest)
    return rows_backward(logits, objective, axis, statistics, of_loss, of_lse)


def batch_first(info: Any, tensor: Tensor, dim: int | None) -> Tensor:
    return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _row_vmap(op: RowOp, info: Any, dims: Any, x: Tensor, axis: int) -> Any:
    x = batch_first(info, x, dims[0])
    result = FORWARD[op.name].registered(x if x.dim() > 1 else x[:, None], axis + 1)
    return (result, (0, 1)) if op.reduces else (result.view(x.shape), 0)


def _cross_entropy_vmap(
    info: Any, dims: Any, logits: Tensor, target: Tensor, weight: Any, axis: int, *options: Any
) -> Any:
    logits, target = batch_first(info, logits, dims[0]), batch_first(info, target, dims[1])
    if dims[2] is None:
        return cross_entropy.registered(logits, target, weight, axis + 1, *options), (0, 0, 1)
    samples = zip(logits, target, weight.unbind(dims[2]), strict=True)
    results = [cross_entropy.registered(*sample, axis, *options) for sample in samples]
    return tuple(map(torch.stack, zip(*results, strict=True))), (0, 0, 0)


def _define_row_op(op: RowOp) -> None:
    name, results, saved = op.name, "Tensor", "Tensor saved"
    if op.reduces:
        results, saved = f"(Tensor {name}, Tensor statistics)", "Tensor x, Tensor statistics"
    else:
        INTO[name] = define(
            f"{name}_into(Tensor x, int axis, Tensor(a!) out) -> ()",
            functools.partial(_row_into, op),
            lambda x, axis, out: None,
        )
    FORWARD[name] = define(
        f"{name}(Tensor x, int axis) -> {results}",
        functools.partial(_row_forward, op),
        lambda x, axis: _per_row(x, axis, 1, fake_empty) if op.reduces else fake_like(x),
        functools.partial(_row_vmap, op),
    )
    BACKWARD[name] = define(
        f"{name}_backward({saved}, Tensor upstream, int axis) -> Tensor",
        functools.partial(_row_backward, op),
        fake_like,
    )


# The operators of the row ops, by name.
FORWARD: dict[str, Operator] = {}
INTO: dict[str, Operator] = {}
BACKWARD: dict[str, Operator] = {}
for _op in ROW_OPS:
    _define_row_op(_op)

cross_entropy = define(
    f"cross_entropy(Tensor logits, {OBJECTIVE}) "
    "-> (Tensor loss, Tensor logsumexp, Tensor statistics)",
    rows_forward,
    lambda logits, target, weight, axis, *_: _per_row(logits, axis, 2, fake_empty),
    _cross_entropy_vmap,
)
cross_entropy_backward = define(
    "cross_entropy_backward(Tensor logits, Tensor statistics, Tensor? loss_upstream, "
    f"Tensor? logsumexp_upstream, {OBJECTIVE}) -> Tensor",
    _cross_entropy_backward,
    fake_like,
)
