"""Follows module calls, for the names in a report and for what models take and return."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from finitely.patching import Function
from finitely.tracing.session import Session
from finitely.tracing.sites import variable_name
from finitely.tracing.trails import Scope


class Modules:
    """`here` holds each thread's `session` and `scope`.

    `members` gives the modules of a model, itself too: the path, the module, and whether it has
    results, as a loss or a module with parameters has.
    """

    def __init__(
        self,
        here: Any,
        members: Callable[[Any], Iterable[tuple[str, Any, bool]]],
        is_grad_enabled: Callable[[], bool],
    ) -> None:
        self._here, self._members, self._is_grad_enabled = here, members, is_grad_enabled
        # A module's path within the largest model that it was seen in, and that model's name.
        self._names: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()
        self._known: weakref.WeakKeyDictionary[Any, tuple[weakref.ref[Session], bool]] = (
            weakref.WeakKeyDictionary()
        )

    def following(self, call: Function) -> Function:
        """A stand-in for the framework's function that calls a module."""
        here, name_of, is_grad_enabled = self._here, self._name_of, self._is_grad_enabled

        def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            session, outer = here.session, here.scope
            if session is None or not session.live:
                return call(module, *args, **kwargs)
            name = None
            if outer is None:
                name = session.attend(self._outermost_called, session, module, (args, kwargs))
            kind = type(module).__name__
            path, model = (
                name_of(module) or (outer and (outer.path or kind, outer.model)) or ("", kind)
            )
            here.scope = Scope(path, kind, model, outer)
            try:
                result = call(module, *args, **kwargs)
            finally:
                here.scope = outer
            if name and (session.state.has_news() or not is_grad_enabled()):
                session.attend(session.model_returned, name, result, is_grad_enabled())
            return result

        return call_module

    def _name_of(self, module: Any) -> tuple[str, str] | None:
        try:
            return self._names.get(module)
        except TypeError:  # a module that defines equality, as a dataclass does, has no hash
            return None

    def _outermost_called(self, session: Session, module: Any, inputs: object) -> str | None:
        """The module's name, if it is a model or a loss."""
        if session.training.in_backward or type(module).__hash__ is None:
            return None
        seen_by, has_results = self._known.get(module) or (lambda: None, False)
        if seen_by() is not session:
            has_results = self._adopt(session, module)
        if not has_results:
            return None
        path, model = self._names.get(module) or ("", type(module).__name__)
        name = f"{model}.{path}" if path else model
        session.model_called(name, inputs)
        return name

    def _adopt(self, session: Session, model: Any) -> bool:
        """Name a model's parts, and put its state in use."""
        has_state = next(session.framework.module_state(model), None) is not None
        name = (has_state and variable_name(model, sys._getframe(1))) or type(model).__name__
        models = session.inquest.inventory.models
        for path, module, has_results in self._members(model):
            self._names[module] = path, name
            self._known[module] = weakref.ref(session), has_results
            models.pop(module, None)
        if has_state:
            models[model] = name
            session.state.adopt(model, name)
        return self._known[model][1]
