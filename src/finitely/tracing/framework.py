"""What tracing needs from a framework. Tensors, modules and optimizers are opaque to it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from finitely.tracing.trails import Moment, Situation

Tensor = Any
Array = NDArray[Any]


class Region(NamedTuple):
    """The elements of a storage that a tensor shows. Sizes are in elements."""

    storage: Any  # can be weakly referenced, and lives as long as the memory
    key: int
    capacity: int
    itemsize: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    whole: bool


class Log(Protocol):
    """Numbered slots on the device, which the host reads all at once."""

    reads: int

    def scan(self, tensors: Sequence[Tensor]) -> Sequence[int]:
        """Give each tensor a slot, and start a scan that leaves its kinds there."""

    def note(self, scalar: Tensor) -> int:
        """Leave the bits of a scalar, as a float32, in a slot."""

    def is_nearly_full(self) -> bool: ...

    def can_read(self) -> bool: ...

    def read(self) -> Sequence[int]:
        """Wait for the device, and empty the log."""


class Framework(Protocol):
    def parts(self, nest: object) -> list[Tensor]:
        """The plain dense tensors that hold the values of a tensor or a nest.

        The methods that take one `tensor` take only these.
        """

    def kinds(self, tensor: Tensor) -> int: ...

    def any_bad(self, tensors: Sequence[Tensor]) -> bool:
        """Unlike the others, for tensors of any kind."""

    def is_float(self, tensor: Tensor) -> bool: ...

    def is_on_host(self, tensor: Tensor) -> bool: ...

    def new_log(self) -> Log: ...

    def values(self, tensor: Tensor) -> Array:
        """On the host, and without a copy if they are there already."""

    def key(self, tensor: Tensor) -> int:
        """`region(tensor).key`, quickly."""

    def region(self, tensor: Tensor) -> Region: ...

    def gradient(self, parameter: Tensor) -> Tensor | None: ...

    def module_state(self, module: Any) -> Iterator[tuple[str, bool, Tensor]]:
        """Name, whether it is a parameter, and tensor, for all parameters and buffers."""

    def parameters_of(self, optimizer: Any) -> list[Tensor]: ...

    def optimizer_state(
        self, optimizer: Any, parameter: Tensor
    ) -> Iterable[tuple[str, Tensor]]: ...

    def situation(self, op: str, moment: Moment) -> Situation:
        """Of the op that this thread is running."""

    def unobserved(self) -> AbstractContextManager[object]:
        """Within this, the ops that tracing itself runs are seen by no hook, ours or the user's."""

    def peak(self, tensors: Sequence[Tensor]) -> float:
        """The largest magnitude."""

    def rank(self) -> int: ...
