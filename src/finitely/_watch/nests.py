"""The arguments of a watched call: copying them, and finding the arrays in them."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import random
from collections import UserDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from finitely._core import nests
from finitely._core.patching import Function
from finitely._watch.adapter import Tensors

ATOMS = frozenset({type(None), bool, int, float, str})
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


def copied(value: Any, tensors: Tensors, memo: dict[int, Any]) -> Any:
    """A copy that is safe from a function that changes its inputs. Other objects are shared."""
    if type(value) in ATOMS:
        return value
    if tensors.is_tensor(value):
        if id(value) not in memo:
            memo[id(value)] = _copy_leaf(value, tensors)
        return memo[id(value)]

    def mutable_children(value: Any) -> nests.Items | None:
        items = children(value, tensors)
        return None if items is None else [pair for pair in items if type(pair[1]) not in ATOMS]

    return nests.map_leaves(lambda leaf: _copy_leaf(leaf, tensors), value, mutable_children, memo)


def leaves(value: Any, name: str, tensors: Tensors, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Each tensor, array and float once, with the expression that reaches it: `batch['x']`."""

    def children_as_written(value: Any) -> nests.Items | None:
        if isinstance(value, UserDict):
            return value.items()
        if nests.is_named_tuple(type(value)):
            return zip(map(nests.Attribute, value._fields), value, strict=True)
        return children(value, tensors)

    for path, leaf in nests.walk(value, children_as_written, once=True):
        is_numeric = _is_array(leaf, tensors) or isinstance(leaf, np.floating | float)
        if is_numeric and id(leaf) not in seen:
            seen.add(id(leaf))
            yield name + nests.format_path(path), leaf


def positional_names(function: Function, args: Sequence[Any]) -> list[str]:
    """The function's own names for the arguments that it was given by position."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # some callables have no signature
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return [*names, *(f"{rest}[{n}]" for n in range(len(args) - len(names)))][: len(args)]


def children(value: Any, tensors: Tensors) -> nests.Items | None:
    """The items of a container, or the attributes of an object that holds a batch."""
    if isinstance(value, dict | list | tuple):
        return nests.children_of(value)
    if type(value) in ATOMS or _is_array(value, tensors) or isinstance(value, _GENERATORS):
        return None
    attributes: dict[str, Any] = getattr(value, "__dict__", {})
    # An object that holds the model is some kind of trainer, and may hold the whole dataset too.
    is_trainer = not all(map(tensors.is_data, (value, *attributes.values())))
    if is_trainer or callable(value) or inspect.ismodule(value):
        return None
    if dataclasses.is_dataclass(value):  # it may have slots
        names = (field.name for field in dataclasses.fields(value))
        attributes = {n: getattr(value, n) for n in names if hasattr(value, n)} | attributes
    elif not (
        isinstance(value, UserDict | SimpleNamespace)
        or any(_is_array(item, tensors) for item in attributes.values())
    ):
        return None
    return [(nests.Attribute(name), item) for name, item in attributes.items()]


def _is_array(value: object, tensors: Tensors) -> bool:
    return tensors.is_tensor(value) or isinstance(value, np.ndarray)


def _copy_leaf(value: Any, tensors: Tensors) -> Any:
    with suppress(TypeError):  # a subclass may refuse to be copied
        if tensors.is_tensor(value) and tensors.is_data(value):
            return tensors.copy(value)
        if isinstance(value, np.ndarray):
            return value.copy(order="K")
        if isinstance(value, _GENERATORS) or tensors.is_generator(value):
            return value if isinstance(value, random.SystemRandom) else copy.deepcopy(value)
    return value
