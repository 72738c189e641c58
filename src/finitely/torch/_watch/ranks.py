"""The ranks that skip and replay together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from finitely.torch import _internals
from finitely.torch._guard.framework import parts
from finitely.torch._scans import host as scans
from finitely.torch._watch import norms
from finitely.torch._watch.tensors import local
from finitely.torch.distributed import _collectives as collectives
from finitely.torch.distributed.layers import ParallelCrossEntropy

Value = TypeVar("Value")


class Ranks:
    def __init__(
        self,
        models: Sequence[torch.nn.Module],
        group: Any,
        devices: Callable[[], Iterable[torch.device]],
    ) -> None:
        """`devices` are those that the models compute on. A model may move after it is watched."""
        if group is not None:
            collectives.check_group("watch", group)
        self._group = _group_of(models) if group is None else group
        self._devices = devices
        self.rank = dist.get_rank() if _is_distributed() else 0
        self.size = 1 if self._group is None else dist.get_world_size(self._group)
        self.is_first = self._group is None or dist.get_rank(self._group) == 0

    def any_bad(self, tensors: Sequence[Tensor], known: bool) -> bool:
        if self.size == 1:
            return known or scans.any_bad(tensors)
        # The scan leaves its answer on the device of the collective, so the host reads once.
        device = collectives.device_for(self._group, self._devices())
        is_bad = _queue_scan(tensors, known, device)
        dist.all_reduce(is_bad, dist.ReduceOp.MAX, self._group)
        return bool(is_bad.item())

    def measure(
        self,
        gradients: Sequence[Tensor],
        scanned: Sequence[Tensor],
        known: bool,
        numbers: Sequence[Tensor | float],
    ) -> tuple[list[float], list[list[float]]]:
        squares = norms.squares_on_host(gradients)
        if self.size > 1:
            device = collectives.device_for(self._group, self._devices())
        elif elsewhere := [t for t in (*gradients, *scanned) if not t.is_cpu]:
            device = elsewhere[0].device
        else:
            is_bad = known or scans.any_bad(scanned)
            return squares, [[is_bad, sum(squares), *(float(_mean(n)) for n in numbers)]]
        slots, vectors = norms.queue_norms(gradients, device)
        total = sum((v.square().sum() for v in vectors), _on(device, sum(squares)))
        flag = _queue_scan(scanned, known, device).float()
        row = torch.stack([flag, total, *(_on(device, _mean(n)) for n in numbers)])
        rows = collectives.gather(row, self._group).flatten() if self.size > 1 else row
        read = torch.cat([*vectors, rows]).tolist()
        for slot, norm in zip(slots, read, strict=False):
            squares[slot] += norm * norm
        return squares, [read[n : n + len(row)] for n in range(len(slots), len(read), len(row))]

    def gather(self, value: Value) -> list[Value]:
        if self.size == 1:
            return [value]
        device = collectives.device_for(self._group, self._devices())
        return collectives.gather_objects(value, self._group, device)


def _queue_scan(tensors: Sequence[Tensor], known: bool, device: torch.device) -> Tensor:
    """An integer on `device` that is not zero if `known` is true or a tensor is not finite."""
    found = parts(list(tensors))
    here = [part for part in found if part.device == device]
    known = known or scans.any_bad([part for part in found if part.device != device])
    log = torch.zeros(len(here) + 1, dtype=torch.int32, device=device)
    scans.log_kinds(here, log.narrow(0, 1, len(here)))
    return log.max() + known


def _mean(number: Tensor | float) -> Tensor | float:
    if not isinstance(number, Tensor):
        return number
    values = local(number).real
    if values.ndim == 0:
        return values
    return values.float().mean() if values.numel() else 0.0


def _on(device: torch.device, number: Tensor | float) -> Tensor:
    """A float32 scalar. One from the host is filled in, since a copy would wait."""
    if isinstance(number, Tensor) and not number.is_cpu:
        return number.to(device, torch.float32)
    rounded = torch.tensor(float(number), dtype=torch.float32, device="cpu").item()  # Inf if large
    return torch.full((), rounded, dtype=torch.float32, device=device)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _group_of(models: Sequence[torch.nn.Module]) -> Any:
    """The group that the models are spread over. If no group contains all others, WORLD."""
    if not _is_distributed():
        return None
    # In the order of the modules, so that every rank chooses the same among equals.
    groups = dict.fromkeys(_groups_in(models))
    members = {group: set(dist.get_process_group_ranks(group)) for group in groups}
    everyone = set().union(*members.values())
    whole = (group for group, ranks in members.items() if ranks == everyone)
    return next(whole, dist.group.WORLD if members else None)


def _groups_in(models: Sequence[torch.nn.Module]) -> Iterator[Any]:
    """Every group that a call may use. A rank that replayed alone would hang in it."""
    for model in models:
        for module in model.modules():
            # DDP, FSDP1, DeepSpeed's engine and most parallel layers keep theirs in an attribute.
            yield from (v for v in vars(module).values() if isinstance(v, dist.ProcessGroup))
            if isinstance(module, torch.nn.SyncBatchNorm) and module.process_group is None:
                yield dist.group.WORLD
            if isinstance(module, ParallelCrossEntropy) and module.group is None:
                yield dist.group.WORLD
            yield from _internals.replicated_over(module)
        for parameter in model.parameters():
            if (mesh := getattr(parameter, "device_mesh", None)) is not None:
                yield from mesh.get_all_groups()
