"""The few collectives that the package makes."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from finitely.torch import private


def check_group(op: str, group: Any) -> None:
    """None stands for all ranks. torch would skip a collective of a rank outside the group."""
    if not dist.is_initialized():
        raise RuntimeError(f"{op}: call torch.distributed.init_process_group first")
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"{op}: rank {dist.get_rank()} is not a member of the group")
    if not (group is None or isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"{op}: group must be a ProcessGroup, got {type(group).__name__}")


def gather(tensor: Tensor, group: Any) -> Tensor:
    """The tensors of all ranks, stacked."""
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, tensor, group)
    return torch.stack(parts)


def start_and_total(width: int, group: Any) -> tuple[int, int]:
    """Where this rank's shard starts if the shards lie in the order of the ranks, and their sum."""
    own = torch.tensor(width, device=private.device_for_collectives(group))
    widths = gather(own, group).tolist()
    return sum(widths[: dist.get_rank(group)]), sum(widths)


def on_any_rank(flag: bool, group: Any) -> bool:
    # An integer, because gloo's maximum would drop a NaN.
    flags = torch.tensor([flag], dtype=torch.int32, device=private.device_for_collectives(group))
    dist.all_reduce(flags, dist.ReduceOp.MAX, group)
    return bool(flags.item())
