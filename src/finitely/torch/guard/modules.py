"""Follows module calls, for the names in a report and for what models take and return."""

from __future__ import annotations

import sys
import weakref
from contextlib import ExitStack
from typing import Any

import torch

from finitely.patching import Function, patched
from finitely.torch import private
from finitely.torch.guard.situations import PHASES
from finitely.torch.guard.threads import here
from finitely.tracing.session import Session
from finitely.tracing.sites import variable_name
from finitely.tracing.trails import Scope

# A module's path within the largest model that it was seen in, and the user's name for that model.
_names: weakref.WeakKeyDictionary[torch.nn.Module, tuple[str, str]] = weakref.WeakKeyDictionary()
_known: weakref.WeakKeyDictionary[torch.nn.Module, tuple[weakref.ref[Session], bool]] = (
    weakref.WeakKeyDictionary()
)


def install(stack: ExitStack) -> None:
    stack.enter_context(patched(*private.MODULE_CALL, _following))


def _following(call: Function) -> Function:
    def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        session, outer = here.session, here.scope
        if session is None or not session.live:
            return call(module, *args, **kwargs)
        name = (
            session.attend(_outermost_called, session, module, (args, kwargs))
            if outer is None
            else None
        )
        kind = type(module).__name__
        path, model = (
            _name_of(module) or (outer and (outer.path or kind, outer.model)) or ("", kind)
        )
        here.scope = Scope(path, kind, model, outer)
        try:
            result = call(module, *args, **kwargs)
        finally:
            here.scope = outer
        if name and (session.state.has_news() or not torch.is_grad_enabled()):
            session.attend(session.model_returned, name, result, torch.is_grad_enabled())
        return result

    PHASES[call_module.__code__] = "forward"
    return call_module


def _name_of(module: torch.nn.Module) -> tuple[str, str] | None:
    try:
        return _names.get(module)
    except TypeError:  # a module that defines equality, as a dataclass does, has no hash
        return None


def _outermost_called(session: Session, module: torch.nn.Module, inputs: object) -> str | None:
    """The module's name, if it is a model or a loss."""
    if session.training.in_backward or type(module).__hash__ is None:
        return None
    seen_by, has_results = _known.get(module) or (lambda: None, False)
    if seen_by() is not session:
        has_results = _adopt(session, module)
    if not has_results:
        return None
    path, model = _names.get(module) or ("", type(module).__name__)
    name = f"{model}.{path}" if path else model
    session.model_called(name, inputs)
    return name


def _adopt(session: Session, model: torch.nn.Module) -> bool:
    """Name a model's parts, and put its state in use."""
    has_state = next(session.framework.module_state(model), None) is not None
    name = (has_state and variable_name(model, sys._getframe(1))) or type(model).__name__
    models = session.inquest.inventory.models
    for path, module in model.named_modules():
        path = path.replace("_orig_mod.", "").removesuffix("_orig_mod")
        _names[module] = path, name
        has_results = (
            isinstance(module, private.LossModule) or next(module.parameters(), None) is not None
        )
        _known[module] = weakref.ref(session), has_results
        models.pop(module, None)
    if has_state:
        models[model] = name
        session.state.adopt(model, name)
    return _known[model][1]
