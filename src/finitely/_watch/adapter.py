"""The models and optimizers of one `watch`: what all frameworks share, and what each supplies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from finitely._core import frameworks
from finitely._core.patching import Function
from finitely._guard.framework import Array, Tensor
from finitely._watch.quiet import QuietGuard

Value = TypeVar("Value")
Module = Any  # a `torch.nn.Module` or a `paddle.nn.Layer`
Number = Any  # a float, or a tensor that stands for its mean


class SavedBuffers(NamedTuple):
    copies: dict[str, Tensor]
    restore: Callable[[], None]  # may be called more than once


class Update(NamedTuple):
    """What an optimizer is about to apply to one parameter."""

    parameter: Tensor
    gradient: Tensor
    rate: float
    dtype: str


class Tensors(Protocol):
    """Operations on single tensors. On a sharded tensor, each acts on this rank's shard."""

    def is_tensor(self, value: object) -> bool: ...

    def is_data(self, value: object) -> bool:
        """False for a parameter, a model or an optimizer. Such an argument is never copied."""

    def is_generator(self, value: object) -> bool:
        """Whether it is one of the framework's random generators, which `deepcopy` can copy."""

    def copy(self, tensor: Tensor) -> Tensor:
        """Detached from its graph. It requires a gradient if the original does."""

    def kinds(self, tensors: Sequence[Tensor]) -> int: ...

    def zero(self, tensor: Tensor) -> None: ...

    def element(self, tensor: Tensor, end: int) -> float | None:
        """The first element for 0, the last for -1. None if the tensor is empty or not dense."""

    def set_element(self, tensor: Tensor, end: int, value: float) -> None: ...

    def version(self, tensor: Tensor) -> int:
        """A count that goes up when the tensor is written in place."""

    def to_numpy(self, tensor: Tensor) -> Array:
        """The array may share the tensor's memory."""

    def samples(self, tensors: Sequence[Tensor]) -> list[Array]:
        """Of each, a float32 copy of the elements at `movement.stride_for` its size."""

    def is_dense_float(self, value: object) -> bool: ...

    def dots(self, a: Tensor, b: Tensor) -> Array:
        """For each index of the first axis, the absolute dot products along the last, summed."""

    def on_gradient(self, tensor: Tensor, hook: Callable[[Tensor], None]) -> bool:
        """Show the tensor's gradient to `hook` in the backward pass. False if it will have none."""

    def metadata(self, tensor: Tensor) -> dict[str, Any]:
        """What `from_numpy` needs besides the values, such as the device. It is saved as JSON."""

    def from_numpy(self, array: Array, metadata: Mapping[str, Any]) -> Tensor: ...

    def assign(self, tensor: Tensor, array: Array) -> None:
        """In place if the shapes agree. Otherwise the tensor takes the array's shape."""


class Ranks(Protocol):
    """The processes that skip and replay together; often just this one."""

    rank: int  # among all processes of the job
    size: int
    is_first: bool

    def any_bad(self, tensors: Sequence[Tensor], known: bool) -> bool:
        """Whether, on any rank, `known` is true or a tensor is not finite. Runs on every call."""

    def measure(
        self,
        gradients: Sequence[Tensor],
        scanned: Sequence[Tensor],
        known: bool,
        numbers: Sequence[Number],
    ) -> tuple[list[float], list[list[float]]]:
        """Each gradient's sum of squares, and a row for each rank. It waits as `any_bad` does.

        A row holds this rank's `any_bad(scanned, known)`, the total of its squares, and `numbers`.
        """

    def gather(self, value: Value) -> list[Value]: ...


class Adapter(ABC):
    """The models, optimizers and scaler of one `watch`. Each framework has a subclass."""

    framework: ClassVar[str]  # its key in `finitely._core.frameworks.FRAMEWORKS`
    model_type: ClassVar[type]
    optimizer_type: ClassVar[type]
    scaler_type: ClassVar[type]
    keeping_updates: ClassVar[str]  # the fix for updates that round to nothing
    tensors: Tensors
    ranks: Ranks

    def __init__(self, models: Sequence[Module], optimizers: Sequence[Any], scaler: Any) -> None:
        for values, kind, noun in (
            (models, self.model_type, "a model"),
            (optimizers, self.optimizer_type, "an optimizer"),
        ):
            for value in values:
                if not isinstance(value, kind):
                    raise _wrong_type(noun, value)
        if not (scaler is None or isinstance(scaler, self.scaler_type)):
            raise TypeError(f"watch: scaler must be a GradScaler, got {type(scaler).__name__}")
        self.models, self.optimizers = models, optimizers
        self.given = [*models, *optimizers, scaler]  # before a subclass unwraps any

    def modules(self) -> Iterable[tuple[str, Module]]:
        """Each module with the prefix of its tensors' names. Wrappers add nothing to a prefix."""
        seen = set()
        stack = [(f"{n}." * (len(self.models) > 1), m) for n, m in enumerate(self.models)][::-1]
        while stack:
            prefix, module = stack.pop()
            if id(module) not in seen:
                seen.add(id(module))
                yield prefix, module
                wrapped = self.wrapped_child(module)
                stack += [
                    (prefix if name == wrapped else f"{prefix}{name}.", child)
                    for name, child in module.named_children()
                ][::-1]

    def parameters(self) -> dict[str, Tensor]:
        """By name. One that only an optimizer holds is named by its position there."""
        named: dict[int, tuple[str, Tensor]] = {}
        for name, parameter in self.model_parameters():
            named.setdefault(id(parameter), (name, parameter))
        optimized = (p for optimizer in self.optimizers for p in self.parameters_of(optimizer))
        for position, parameter in enumerate(optimized):
            if id(parameter) not in named:
                named[id(parameter)] = f"parameter {position}", parameter
        return {name: p for name, p in named.values() if self.is_weight(name, p)}

    def buffers(self) -> dict[str, Tensor]:
        return self._buffers_of(self.modules())

    def _buffers_of(self, modules: Iterable[tuple[str, Module]]) -> dict[str, Tensor]:
        return {
            prefix + name: buffer
            for prefix, module in modules
            for name, buffer in self.own_buffers(module)
        }

    def optimizer_of(self, parameter: Tensor) -> Any:
        """The first optimizer that updates the parameter, or None."""
        for optimizer in self.optimizers:
            if any(p is parameter for p in self.parameters_of(optimizer)):
                return optimizer
        return None

    def modes(self) -> dict[str, Any]:
        """Which modules are in evaluation mode, and the autocast settings. It is saved as JSON."""
        evaluating = [prefix for prefix, module in self.modules() if not module.training]
        return {"evaluating": evaluating, **self.autocast_modes()}

    @contextmanager
    def in_modes(self, modes: Mapping[str, Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for prefix, module in self.modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = prefix not in modes["evaluating"]
            for autocast in self.autocasts(modes):
                stack.enter_context(autocast)
            yield

    def wrapped_child(self, module: Module) -> str | None:
        """The name of the child that a wrapper, such as DDP, holds the real module in."""
        return None

    def uncompiled(self, function: Function) -> Function:
        """`function`, hidden from a compiler that traces its caller."""
        return function

    def is_in_backward(self) -> bool:
        """False if the framework cannot tell."""
        return False

    def is_sharded(self) -> bool:
        """Whether the ranks hold parts of the gradients, and not copies."""
        return False

    def dry_run(self, optimizer: Any, parameter: Tensor) -> None:  # noqa: B027
        """Where that is possible, step a finite copy of the parameter with a zero gradient."""

    @abstractmethod
    def model_parameters(self) -> Iterable[tuple[str, Tensor]]:
        """With the prefixes of `modules`. A shared parameter may occur more than once."""

    @abstractmethod
    def is_weight(self, name: str, parameter: Tensor) -> bool:
        """False for a parameter that has no values yet, or that is really a buffer."""

    @abstractmethod
    def own_buffers(self, module: Module) -> Iterable[tuple[str, Tensor]]:
        """Those that have values, without the buffers of submodules."""

    @abstractmethod
    def save_buffers(self) -> SavedBuffers: ...

    @abstractmethod
    def gradients(self) -> dict[str, Tensor]:
        """By their parameter's name. Those that a wrapper keeps elsewhere have other names."""

    @abstractmethod
    def parameters_of(self, optimizer: Any) -> Sequence[Tensor]:
        """The parameters that the optimizer holds at this moment."""

    @abstractmethod
    def optimizer_state(
        self, optimizer: Any, parameter: Tensor
    ) -> Iterable[tuple[str, Tensor]]: ...

    @abstractmethod
    def rounded_updates(self, optimizer: Any) -> Iterable[Update]:
        """Those that are known to be rounded to a half type, with the remainder thrown away.

        An unknown optimizer has none. It may keep the remainder, and move a weight much later.
        """

    @abstractmethod
    def wrap_step(self, optimizer: Any, wrap: Callable[[Function], Function]) -> None:
        """Replace the optimizer's bound `step` with `wrap` of it, permanently."""

    @abstractmethod
    def random_state(self) -> dict[str, Array]: ...

    @abstractmethod
    def set_random_state(self, state: Mapping[str, Array]) -> None: ...

    @abstractmethod
    def autocast_modes(self) -> dict[str, Any]: ...

    @abstractmethod
    def autocasts(self, modes: Mapping[str, Any]) -> Iterable[AbstractContextManager[Any]]:
        """The contexts that turn on what `autocast_modes` recorded."""

    @abstractmethod
    def loss_scale(self) -> float | None:
        """None without an enabled scaler. It may wait for the device, so clean steps avoid it."""

    @abstractmethod
    def scale_in_place(self) -> Number:
        """The loss scale as the scaler holds it, so without a wait. 1 if there is none."""

    @abstractmethod
    def after_forward(self, module: Module, hook: Function) -> Callable[[], object]:
        """Call `hook(module, args, output)` after each forward, until the result is called."""

    @abstractmethod
    def replaying(self) -> AbstractContextManager[None]:
        """Within this, gradients start from zero and the loss scale is 1. Both are restored."""


def adapter_for(model: Any, optimizer: Any, scaler: Any, group: Any) -> Adapter:
    models, optimizers = _as_list("model", model), _as_list("optimizer", optimizer)
    name = frameworks.name_for(type(models[0]), "watch")
    if name is None:
        raise _wrong_type("a model", models[0])
    with QuietGuard():  # if the guard cannot start, fail now and not at the first bad step
        pass
    adapter: Adapter = frameworks.load(name, "watch").Adapter(models, optimizers, scaler, group)
    return adapter


def _as_list(name: str, given: Any) -> list[Any]:
    items = list(given) if isinstance(given, list | tuple) else [given]
    if not items:
        raise ValueError(f"watch: the list of {name}s is empty")
    return items


def _wrong_type(noun: str, value: object) -> TypeError:
    return TypeError(f"watch: expected {noun} or a list of them, got {type(value).__name__}")
