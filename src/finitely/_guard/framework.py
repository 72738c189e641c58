"""What the guard needs from a framework. Tensors, modules and optimizers are opaque to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from finitely._guard.context import OpContext, Step
from finitely._guard.spelling import Spelling

Tensor = Any
Thread = Any  # a `GuardedThread`, or None
Array = NDArray[Any]
# A copy of a storage. Given a tensor of the original, it returns the same view of the copy.
Copy = Callable[[Tensor], Tensor]


class Region(NamedTuple):
    """The elements of a storage that a tensor views. Sizes are in elements."""

    storage: Any  # can be weakly referenced, and lives as long as the memory
    key: int
    capacity: int
    itemsize: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    whole: bool
    is_flipped: bool = False  # it shows the elements conjugated or negated


class Survey(NamedTuple):
    """A summary of the bad elements of a large tensor, computed on its device."""

    total: int
    first: int  # in row-major order
    samples: Array  # a boolean for each index of the first axis
    cells: Array  # a boolean for each cell of the map


class Stream(Protocol):
    """A queue of work on a device. Each stream must always be given as the same object."""

    device_name: str

    def entered(self) -> AbstractContextManager[object]: ...

    def wait(self) -> None:
        """Wait for this stream only. Raises if the device has failed."""


class Framework(Protocol):
    spelling: Spelling

    def parts(self, nest: object) -> list[Tensor]:
        """The plain dense tensors that hold the values of a tensor or a nest.

        The methods that take one `tensor` take only these.
        """

    def kinds(self, tensor: Tensor) -> int: ...

    def kinds_of_each(self, tensors: Sequence[Tensor]) -> list[int]:
        """`kinds` of each tensor, with one wait for each device."""

    def any_bad(self, tensors: Sequence[Tensor]) -> bool:
        """Whether any element is bad. This method also takes tensors that are not parts."""

    def is_float(self, tensor: Tensor) -> bool: ...

    def is_scalar(self, value: object) -> bool:
        """Whether it is a tensor of one element, of any kind."""

    def dtype_name(self, tensor: Tensor) -> str: ...

    def is_on_host(self, tensor: Tensor) -> bool: ...

    def stream(self, tensor: Tensor) -> Stream:
        """This thread's current stream on the device of `tensor`."""

    def is_capturing(self) -> bool:
        """Whether a graph is being captured. Then ops do not run, and waiting is not allowed."""

    def values(self, tensor: Tensor) -> Array:
        """The values on the host. Those of a host tensor are not copied."""

    def bad_along(self, tensor: Tensor, nan_only: bool, axes: Sequence[int]) -> Array:
        """Whether there is a bad element along `axes`, which are kept with a length of 1."""

    def has_masked_row(self, tensor: Tensor) -> Tensor:
        """Whether it is -Inf all along its last axis somewhere. It need not wait for the answer."""

    def survey(
        self, tensor: Tensor, nan_only: bool, besides: Sequence[Tensor], height: int, width: int
    ) -> Survey:
        """Summarise the bad elements, except those where a tensor of `besides` is bad too.

        `besides` are broadcast. A cell of the map is `height` rows by `width` columns.
        """

    def key(self, tensor: Tensor) -> int:
        """The same as `region(tensor).key`, but faster."""

    def region(self, tensor: Tensor) -> Region: ...

    def alias(self, tensor: Tensor) -> Tensor:
        """A detached view. It keeps its shape if `tensor` is reshaped in place."""

    def weakly(self, tensor: Tensor) -> Callable[[], Tensor | None]:
        """A weak reference to its values."""

    def host_copy(self, value: object, room: int) -> Tensor | None:
        """None unless it is a plain tensor of at most `room` bytes, and no parameter."""

    def storage_bytes(self, tensor: Tensor) -> int: ...

    def bytes_kept_by(self, tensor: Tensor) -> int:
        """The size of its storage, or 0 for a parameter, which stays alive anyway."""

    def copy_storage(self, tensor: Tensor) -> Copy | None:
        """Copy the storage on its device, without waiting. None if memory has run out."""

    def fingerprint(self, tensor: Tensor) -> Tensor:
        """An integer tensor that is a checksum of the storage. It does not wait."""

    def gradient(self, parameter: Tensor) -> Tensor | None: ...

    def is_trainable(self, parameter: Tensor) -> bool: ...

    def learning_rates(self, optimizer: Any) -> list[float]:
        """Those that are known without waiting for a device."""

    def hyperparameters(self, optimizer: Any) -> list[dict[str, Any]]:
        """For each of `parameters_of`, under torch's names. A tensor is given as its number."""

    def module_state(self, module: Any) -> Iterator[tuple[str, bool, Tensor]]:
        """Name, whether it is a parameter, and tensor, for all parameters and buffers."""

    def parameters_of(self, optimizer: Any) -> list[Tensor]: ...

    def optimizer_state(
        self, optimizer: Any, parameter: Tensor
    ) -> Iterable[tuple[str, Tensor]]: ...

    def thread(self) -> Thread:
        """The calling thread's `GuardedThread`, or in autograd's threads, that of the caller."""

    def is_grad_enabled(self) -> bool: ...

    def position(self, thread: Thread) -> Any:
        """Where this thread is in the program. It is called for every op, so it must be fast."""

    def op_context(self, op: str, step: Step, position: Any) -> OpContext: ...

    def unobserved(self) -> AbstractContextManager[object]:
        """Hide the guard's own ops from all hooks, both the guard's and the user's."""

    def peak(self, tensors: Sequence[Tensor]) -> float:
        """The largest magnitude."""

    def rank(self) -> int: ...
