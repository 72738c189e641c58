"""One call of an op, with its arguments by name."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from finitely.torch._guard.plans import Plan


class Call(NamedTuple):
    plan: Plan
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None

    def named(self) -> dict[str, Any]:
        """The arguments that were given."""
        names = (argument.name for argument in self.plan.arguments)
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def operands(self) -> list[Tensor]:
        """The tensors whose values it reads."""
        plan = self.plan
        is_unread = (
            plan.overwrites_self or plan.family.endswith("_like") or plan.family.startswith("new_")
        )
        outs = {name for _, name in plan.written} if self.kwargs else ()
        keywords = [value for name, value in self.kwargs.items() if name not in outs]
        return tensors_in([*self.args[is_unread:], *keywords])

    def targets(self) -> list[Tensor]:
        if not self.plan.written:
            return []
        named = self.named()
        return tensors_in([named.get(name) for _, name in self.plan.written])

    def outputs(self) -> list[Tensor | None]:
        """What it has returned, each in its position, and then what it has written to."""
        result = None if self.plan.returns_its_targets else self.result
        returned = result if isinstance(result, list | tuple) else [result] * (result is not None)
        return [*(one if isinstance(one, Tensor) else None for one in returned), *self.targets()]

    def items(self) -> Iterator[Call]:
        """A foreach op as one call for each item. Any other op is one item."""
        if not self.plan.is_foreach:
            yield self
            return
        for n in range(self.plan.length(self.args)):
            *args, result = (
                value[n : n + 1] if isinstance(value, list | tuple) else value
                for value in (*self.args, self.result)
            )
            yield Call(self.plan, tuple(args), self.kwargs, result)

    def mapped(self, change: Callable[[str, Any], Any]) -> Call:
        """With `change(name, value)` for each argument, or for each item of a list."""

        def changed(name: str, value: Any) -> Any:
            is_list = isinstance(value, list | tuple)
            return [change(name, item) for item in value] if is_list else change(name, value)

        names = (argument.name for argument in self.plan.arguments)
        args = tuple(map(changed, names, self.args))
        kwargs = {name: changed(name, value) for name, value in self.kwargs.items()}
        return Call(self.plan, args, kwargs, self.result)


def tensors_in(values: list[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found
