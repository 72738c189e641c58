"""What a back end computes, and the one place where a back end is chosen.

A back end gets the framework's own arrays, contiguous and already checked, and fills outputs that
the caller allocated. It never writes to an input. The *working type* is float64 for float64 input
and float32 for any other. A per-row array holds `layout.rows` values of the working type.
"""

import functools
import importlib
import importlib.util
import logging
import math
import os
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from finitely._core.summary import Summary

if TYPE_CHECKING:
    from finitely._kernels.sketches import Parts

Array = Any

SMALL = 1 << 20
"""Up to this many elements, copying an array costs less than the host's time to reorder it."""

UNKNOWN = 1 << 62
"""The `class_count` of a shard's objective until the widths of the other shards are known."""

MAXIMUM, REST, MASS, STATISTICS = range(4)
"""The planes of `statistics`, an array of shape (STATISTICS, rows) in the working type.

MAXIMUM  the largest capped logit that is not NaN; -Inf if there is none
REST     Σ exp(logit - MAXIMUM) over all classes but one largest, so that logsumexp is
         MAXIMUM + log1p(REST). A tie counts 1, also an infinite one. NaN only if a logit is NaN
MASS     Σ mass, where a class's mass is the factor of its -log p in the loss:
         weight · ((1 - label_smoothing) · target + label_smoothing / class_count)
"""


class Layout(NamedTuple):
    """A contiguous array seen as (outer, classes, inner). A row runs along the middle axis."""

    outer: int
    classes: int
    inner: int

    @classmethod
    def of(cls, shape: Sequence[int], axis: int) -> "Layout":
        """`axis` is not negative. A 0-d array is one row of one class."""
        shape = tuple(shape)  # a slice of torch's own kind of shape is slow
        return cls(
            math.prod(shape[:axis]), shape[axis] if shape else 1, math.prod(shape[axis + 1 :])
        )

    @property
    def rows(self) -> int:
        return self.outer * self.inner


class Objective(NamedTuple):
    """What the logits are scored against. They may be one shard of `class_count` classes.

    `target` is an int64 class for each row, counted over all shards; or, if `soft`, probabilities
    laid out like the logits, in their type or the working type; or None, for logsumexp alone.
    `weight` has all `class_count` entries, in the working type. The first logit of a row is class
    `class_start`. Classes from `class_count` on are padding: never read, and their gradient is 0.
    """

    class_count: int
    target: Array | None = None
    soft: bool = False
    weight: Array | None = None
    ignore_index: int = -100
    label_smoothing: float = 0.0
    softcap: float | None = None
    class_start: int = 0

    @property
    def has_labels(self) -> bool:
        return self.target is not None and not self.soft

    def real_classes(self, layout: Layout) -> int:
        """How many of a row's logits are not padding."""
        return min(max(self.class_count - self.class_start, 0), layout.classes)


class Backend(Protocol):
    """Any length in a layout may be 0.

    `load` takes the functions `f` and `f_backward` from the module `f.py` in a back end's folder.
    """

    name: str

    def softmax(self, x: Array, layout: Layout, log: bool, out: Array) -> None:
        """softmax, or with `log` its logarithm, in the type of `x`."""

    def softmax_backward(
        self, saved: Array, upstream: Array, layout: Layout, log: bool, out: Array
    ) -> None:
        """The gradient. `saved` is the forward result in float32 and float64. In half types it is
        the forward input, since the rounded result has too few digits."""

    def cross_entropy(
        self,
        logits: Array,
        objective: Objective,
        layout: Layout,
        loss: Array | None,
        logsumexp: Array,
        statistics: Array,
    ) -> None:
        """Each row's loss, logsumexp and statistics, as if these logits were all of the row.

        The loss is Σ mass · (logsumexp - logit), a term of mass 0 being 0; it is NaN unless
        MAXIMUM and REST are finite, and None without a target. Every output of an ignored row is
        0. A target outside [0, class_count) raises `labels.target_error`.
        """

    def cross_entropy_backward(
        self,
        logits: Array,
        objective: Objective,
        layout: Layout,
        statistics: Array,
        loss_upstream: Array | None,
        logsumexp_upstream: Array | None,
        out: Array,
    ) -> None:
        """The gradient of the logits, given per-row gradients of the two results (None is 0).

        `statistics` are those of whole rows, so merged over all shards. An ignored row gets 0.
        `out` has the type of the logits, and may be the very same array: a private copy.
        """

    def entropy(
        self, logits: Array, objective: Objective, layout: Layout, scale: float, *outputs: Array
    ) -> None:
        """For `logits * scale` and plain labels, five per-row `outputs`: the label's
        log-probability, the entropy, MAXIMUM (of the logits), REST, and the mean gap, which is
        Σ p · (MAXIMUM - logit) · scale. Ignored rows and bad labels are as in `cross_entropy`.
        """

    def entropy_backward(
        self, logits: Array, objective: Objective, layout: Layout, scale: float, *arrays: Any
    ) -> None:
        """`arrays` are the last three outputs, the gradients of the others or None, and `out`."""


class DeviceBackend(Backend, Protocol):
    """Triton and portable also scan. The arrays are real, not empty, and on one device."""

    def kinds(self, arrays: Sequence[Array]) -> int:
        """A mask of the kinds of non-finite value in the arrays, of any of `formats.FORMATS`."""

    def log_kinds(self, arrays: Mapping[int, Array], log: Array) -> None:
        """Set the kinds of `arrays[i]` in the int32 `log[i]`, without waiting for the device.

        Here and in `queue_kinds`, an array of at most `SMALL` elements may have its axes in any
        order, as long as it has no gaps or repeats.
        """

    def queue_kinds(self, arrays: Mapping[int, Array]) -> tuple[list[int], Array]:
        """Keys of `arrays`, and an int32 mask for each, without waiting for the device.

        The keys come in the order that is cheapest. A large array may have several masks.
        """

    def summarize(self, array: Array) -> Summary:
        """Of a type of 16 bits or more. `first_bad` is an index into the flattened array."""

    def sketch(self, array: Array, width: int) -> "Parts":
        """Of a type of 16 bits or more, without waiting. A row has `width` elements, or 0."""


class _Functions:
    """A back end put together from single functions."""

    def __init__(self, name: str, **functions: object) -> None:
        vars(self).update(functions, name=name)


class CannotLaunch(RuntimeError):
    """Triton cannot build or load a kernel here. The kernel has not run."""


# ROCm calls itself "cuda" too. "xpu" is torch's name for Intel's GPUs.
TRITON_DEVICES = ("cuda", "xpu")

_NAMES = ("cpu", "triton", "portable")
_triton_failures: list[str] = []
_giving_up = threading.Lock()  # each device has a thread of its own for backward passes
# Asking `os.environ` for a name that it lacks takes as long as a whole scan of a small tensor.
_ENVIRONMENT, _VARIABLE = vars(os.environ)["_data"], os.environ.encodekey("FINITELY_BACKEND")


def select(device: str) -> Backend:
    """The back end for a type of device, such as "cpu" or "cuda", unless one is forced."""
    name = _VARIABLE in _ENVIRONMENT and os.environ["FINITELY_BACKEND"]
    if not name:
        return _default(device)
    if name == "cpu" and device != "cpu":
        raise ValueError(f"FINITELY_BACKEND=cpu needs tensors on the CPU, got one on {device}")
    return load(name)


def cpu_kernels_chosen() -> bool:
    return _VARIABLE not in _ENVIRONMENT or os.environ["FINITELY_BACKEND"] in ("", "cpu")


def select_for_scans(device: str) -> DeviceBackend:
    """For a device other than the CPU, or unless `cpu_kernels_chosen`."""
    return cast(DeviceBackend, select(device))


def _give_up_on_triton(reason: str) -> None:
    """From now on, Triton is used only if it is forced."""
    with _giving_up:
        if not _triton_failures:
            logging.getLogger("finitely").warning(
                "finitely: Triton cannot launch kernels here (%s). Using the portable back end, "
                "which is slower. FINITELY_BACKEND=portable hides this message, and "
                "FINITELY_BACKEND=triton shows the whole error.",
                reason,
            )
        _triton_failures.append(reason)
        _default.cache_clear()


def one_line(error: Exception) -> str:
    """A compiler's message can run to pages."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200].rstrip('.')}"


@functools.cache
def _default(device: str) -> Backend:
    if device in TRITON_DEVICES and not _triton_failures and importlib.util.find_spec("triton"):
        try:
            return _with_fallback(load("triton"), load("portable"))
        except Exception as error:  # a broken install, or a version that lacks what we use
            _give_up_on_triton(one_line(error))
    return load("cpu" if device == "cpu" else "portable")


@functools.cache
def load(name: str) -> Backend:
    if name not in _NAMES:
        raise ValueError(f"FINITELY_BACKEND must be one of {', '.join(_NAMES)}, got {name!r}")
    backend = _Functions(name)
    for function in _functions(Backend if name == "cpu" else DeviceBackend):
        file = "scan" if function.endswith("kinds") else function.removesuffix("_backward")
        try:
            module = importlib.import_module(f"finitely._kernels.{name}.{file}")
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"the {name} back end cannot be loaded: {error}") from error
        setattr(backend, function, getattr(module, function))
    return cast(Backend, backend)


def _functions(protocol: type) -> list[str]:
    return [name for name in dir(protocol) if not name.startswith("_")]


def _with_fallback(triton: Backend, portable: Backend) -> Backend:
    def call(function: str, *arguments: Any) -> Any:
        try:
            return getattr(triton, function)(*arguments)
        except CannotLaunch as error:
            reason = str(error)
        # If this raises too, the fault is in the call or the device, and Triton gets another try.
        result = getattr(portable, function)(*arguments)
        _give_up_on_triton(reason)
        return result

    functions = {name: functools.partial(call, name) for name in _functions(DeviceBackend)}
    return cast(Backend, _Functions(triton.name, **functions))
