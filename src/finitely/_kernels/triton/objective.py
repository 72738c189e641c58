"""An objective as a kernel sees it, and the check of its labels."""

import functools
import struct
from typing import Any, NamedTuple

import triton
import triton.language as tl

from finitely._kernels import labels as host
from finitely._kernels.backends import Array, Objective
from finitely._kernels.namespace import namespace_of
from finitely._kernels.triton.launching import launch
from finitely._kernels.triton.numbers import INF, load, soft_cap

_LABELS_PER_PROGRAM = 256


class KernelObjective(NamedTuple):
    """What is None is left out of the compiled code. The last three are floats, as their bits."""

    labels: Any
    soft_target: Any
    weight: Any
    ignore_index: Any
    class_start: Any
    keep: Any  # 1 - label_smoothing
    spread: Any  # label_smoothing / class_count
    softcap: Any


def as_bits(value: float, logits: Array) -> int:
    """Triton would round a Python float to float32, and some GPUs take no float64 argument."""
    real, integer = "dq" if logits.itemsize == 8 else "fi"
    return int(struct.unpack(integer, struct.pack(real, value))[0])


def kernel_objective(objective: Objective, logits: Array) -> KernelObjective:
    bits = functools.partial(as_bits, logits=logits)
    count, target, soft, weight, ignored, smoothing, softcap, start = objective
    labels, soft_target = (None, target) if soft else (target, None)
    keep, spread = (bits(1 - smoothing), bits(smoothing / count)) if smoothing else (None, None)
    cap = None if softcap is None else bits(softcap)
    return KernelObjective(labels, soft_target, weight, ignored, start, keep, spread, cap)


def check_labels(objective: Objective, rows: int, op: str = "cross_entropy") -> None:
    """On a GPU, a bad label is printed and fails an assertion, which the next wait reports."""
    xp = namespace_of(objective.target)
    if xp.on_host(objective.target):
        host.check_labels(xp, objective, op)
        return
    launch(
        check_labels_kernel,
        -(-rows // _LABELS_PER_PROGRAM),
        objective.target,
        objective.target,
        rows,
        objective.class_count,
        objective.ignore_index,
        BLOCK=_LABELS_PER_PROGRAM,
        num_warps=1,  # every thread prints
        debug=True,  # without which Triton drops assertions
        sanitize_overflow=False,
    )


@triton.jit(do_not_specialize=["labels", "rows", "classes", "ignore_index"])
def check_labels_kernel(labels, rows, classes, ignore_index, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    label = tl.load(labels + row, row < rows, other=0)
    bad = (row < rows) & (label != ignore_index) & ((label < 0) | (label >= classes))
    first = tl.min(tl.where(bad, row, rows), 0)
    if first < rows:
        value = tl.load(labels + first)
        tl.device_print(
            "cross_entropy: bad target; its value, then its flat position", value, first
        )
        tl.device_assert(first >= rows, "cross_entropy: a target is out of range")


@triton.jit
def from_bits(bits, DTYPE: tl.constexpr):
    if tl.float64 == DTYPE:
        return tl.cast(bits, tl.int64).to(tl.float64, bitcast=True)
    else:
        return tl.cast(bits, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def own_labels(objective, row, exists):
    """The column of each row's label, which may lie outside these logits, and which rows count."""
    if objective.labels is None:
        return row * 0 - 1, exists
    else:
        label = tl.load(objective.labels + row, exists, other=0)
        return label - objective.class_start, exists & (label != objective.ignore_index)


@triton.jit
def load_capped(objective, pointers, mask):
    """The capped logits, which are -Inf where `mask` is clear, and the slope of the cap."""
    x = load(pointers, mask, -INF)
    if objective.softcap is None:
        return x, tl.full([], 1, x.dtype)
    else:
        capped, slope = soft_cap(x, from_bits(objective.softcap, x.dtype))
        return tl.where(mask, capped, -INF), slope


@triton.jit
def mass_of(objective, label, columns, offsets, is_real, mask, DTYPE: tl.constexpr):
    """The factor of each class's -log p. `is_real` is the part of `mask` that is about columns."""
    if objective.soft_target is None:
        mass = (columns == label).to(DTYPE)
    else:
        mass = load(objective.soft_target + offsets, mask, 0.0)
    if objective.spread is not None:
        mass = mass * from_bits(objective.keep, DTYPE) + from_bits(objective.spread, DTYPE)
    if objective.weight is not None:
        mass *= load(objective.weight + objective.class_start + columns, is_real, 0.0)
    return mass
