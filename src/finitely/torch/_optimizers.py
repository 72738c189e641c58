"""What the guard and `watch` read from an optimizer."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

# Keys of a group that do not change what a step computes.
_NO_HYPERPARAMETERS = {"params", "param_names", "name", "initial_lr"}
_NO_HYPERPARAMETERS |= {"foreach", "fused", "capturable", "differentiable"}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    found = []
    for group in optimizer.param_groups:
        options = {
            name: value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
            for name, value in group.items()
            if name not in _NO_HYPERPARAMETERS
        }
        found += [options] * len(group["params"])
    return found


def optimizer_state(optimizer: Optimizer, parameter: Tensor) -> list[tuple[str, Tensor]]:
    state = optimizer.state.get(parameter)
    items = state.items() if isinstance(state, Mapping) else ()
    return [(str(key), value) for key, value in items if isinstance(value, Tensor)]


@functools.lru_cache(maxsize=32)
def is_torchs(step: Callable[..., object]) -> bool:
    """Whether an optimizer's `step` is one of `torch.optim`."""
    return bool(inspect.unwrap(step).__module__.startswith("torch.optim."))
