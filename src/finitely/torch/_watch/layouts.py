"""Tells quickly whether models still consist of the same modules and parameters."""

from __future__ import annotations

from collections.abc import Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from finitely.torch import _internals


class Layout:
    """The result of one walk over the models. Walking costs more than the rest of a small step."""

    def __init__(
        self,
        modules: list[tuple[str, Module]],
        parameters: dict[str, Tensor],
        optimizers: Sequence[Optimizer],
    ) -> None:
        self.modules, self.parameters = modules, parameters
        self._modules, self._optimizers = [module for _, module in modules], optimizers
        self._members = self._members_now()

    @staticmethod
    def can_describe(modules: Sequence[tuple[str, Module]]) -> bool:
        """FSDP and lazy modules change parameters unseen, and TorchScript wraps them anew."""
        return not any(
            isinstance(module, torch.jit.ScriptModule)
            or _internals.fsdp_device(module) is not None
            or any(map(is_lazy, _internals.own_parameters(module).values()))
            for _, module in modules
        )

    def is_current(self) -> bool:
        members = self._members_now()
        return len(members) == len(self._members) and all(map(is_, members, self._members))

    def _members_now(self) -> list[Any]:
        members = _internals.members(self._modules)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                members += group["params"]
        return members
