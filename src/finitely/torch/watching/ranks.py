"""The ranks that skip and replay together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from finitely.torch import private, scans
from finitely.torch.distributed import collectives
from finitely.torch.guard.framework import Torch, parts

Value = TypeVar("Value")


class Ranks:
    def __init__(self, models: Sequence[torch.nn.Module], group: Any) -> None:
        if group is not None:
            collectives.check_group("watch", group)
        self._group = _group_of(models) if group is None else group
        self.rank = Torch().rank()
        self.size = 1 if self._group is None else dist.get_world_size(self._group)
        self.is_first = self._group is None or dist.get_rank(self._group) == 0

    def any_bad(self, tensors: Sequence[Tensor], known: bool) -> bool:
        if self.size == 1:
            return known or scans.any_bad(tensors)
        # The scan leaves its answer on the device of the collective, so the host reads once.
        device = torch.empty(0, device=private.device_for_collectives(self._group)).device
        found = parts(list(tensors))
        here = [part for part in found if part.device == device]
        known = known or scans.any_bad([part for part in found if part.device != device])
        log = torch.zeros(len(here) + 1, dtype=torch.int32, device=device)
        scans.log_kinds(here, log[1:])
        verdict = log.max() + known
        dist.all_reduce(verdict, dist.ReduceOp.MAX, self._group)
        return bool(verdict.item())

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values


def _group_of(models: Sequence[torch.nn.Module]) -> Any:
    """The group that the models are spread over; if there are several, all ranks."""
    groups = set()
    for model in models:
        for module in model.modules():
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                groups.add(module.process_group)
        for parameter in model.parameters():
            if (mesh := getattr(parameter, "device_mesh", None)) is not None:
                groups.update(mesh.get_all_groups())
    return dist.group.WORLD if len(groups) > 1 else next(iter(groups), None)
