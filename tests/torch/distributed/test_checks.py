"""The finite check that all ranks agree on, and the hook that checks DDP's buckets."""

from math import inf, nan
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import finitely
from finitely.torch import BucketCheck
from tests.torch.distributed.ranks import collectives_so_far


def _agree(rank, value, on_rank):
    nest = [[], {"a": torch.ones(5), "b": None}, np.ones(3), [torch.ones(2).half(), 1.0]][rank]
    if rank == on_rank:
        nest = [nest, torch.tensor([0, value])]
    before = collectives_so_far()
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
        answer = finitely.all_finite(nest, group=dist.group.WORLD)
    return answer, collectives_so_far() - before, reduce.call_args.args[0].numel()


@pytest.mark.parametrize(("value", "on_rank"), [(3e38, 0), (nan, 0), (nan, 3), (inf, 1), (-inf, 2)])
def test_all_ranks_agree_after_one_collective_of_one_number(ranks, value, on_rank):
    assert ranks.run(_agree, value, on_rank, backend="cpu") == [(value == 3e38, 1, 1)] * 4


def _in_pairs(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "pair"))
    values = torch.tensor([0, nan if rank < 2 else 0.0])
    x = distribute_tensor(values, mesh["pair"], [Shard(0)])
    with pytest.raises(TypeError, match="group must be a ProcessGroup, got DeviceMesh"):
        finitely.all_finite(x, group=mesh)
    return finitely.all_finite(x), finitely.all_finite(x, group=mesh.get_group("pair"))


def test_only_the_group_counts(ranks):
    assert ranks.run(_in_pairs) == [(True, False), (False, False), (True, True), (True, True)]


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 1))


def backward(ddp, rank, poison=None):
    """`poison` gives a value to add to the gradient of some parameters, by their names."""
    ddp.zero_grad()
    loss = ddp(torch.full((2, 8), rank / 4)).sum()
    for name, value in (poison or {}).items():
        loss = loss + ddp.module.get_parameter(name).sum() * value
    loss.backward()


def _spoiled_steps(rank, as_views):
    options = {"bucket_cap_mb": 1e-4, "gradient_as_bucket_view": as_views}
    ddp, plain = (DistributedDataParallel(model(), **options) for _ in range(2))
    check, verdicts = BucketCheck(ddp), []
    assert check.spoiled == {}
    faults = {1: {"3.bias": nan, "0.weight": -inf}, 3: {"2.bias": inf}}
    # DDP rebuilds its buckets after the first step.
    for poison in (faults, {}, faults, {}):
        backward(ddp, rank, poison.get(rank))
        verdicts.append(check.spoiled)
        if poison:
            with pytest.raises(finitely.NonFiniteError) as caught:
                check.raise_if_spoiled()
    check.raise_if_spoiled()
    backward(plain, rank)
    for ours, theirs in zip(ddp.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    return verdicts, str(caught.value)


@pytest.mark.parametrize(("backend", "as_views"), [("cpu", False), ("portable", True)])
def test_every_rank_knows_which_ranks_spoiled_which_gradients(ranks, backend, as_views):
    spoiled = {1: ["0.weight", "3.bias"], 3: ["2.bias"]}
    message = (
        "before the all-reduce, on rank 1 the gradient of 0.weight has -Inf, and 1 more are not "
        "finite; on rank 3 the gradient of 2.bias has +Inf"
    )
    results = ranks.run(_spoiled_steps, as_views, backend=backend)
    assert results == [([spoiled, {}, spoiled, {}], message)] * 4


def _with_another_hook(rank):
    group = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank // 2]
    ddp = DistributedDataParallel(model(), process_group=group)
    check = BucketCheck(ddp, fp16_compress_hook)
    with ddp.no_sync():
        backward(ddp, rank, {"0.bias": nan} if rank == 3 else None)
    ddp(torch.ones(1, 8)).sum().backward()
    gradient = ddp.module[2].weight.grad
    return check.spoiled, torch.equal(gradient, gradient.half().float())


def test_a_subgroup_accumulation_and_compression(ranks):
    assert ranks.run(_with_another_hook) == [({}, True)] * 2 + [({3: ["0.bias"]}, True)] * 2


def _sparse(rank):
    ddp = DistributedDataParallel(nn.Embedding(5, 2, sparse=True))
    check = BucketCheck(ddp)
    (ddp(torch.tensor([rank])).sum() * (nan if rank == 2 else 1)).backward()
    return check.spoiled


def test_a_sparse_gradient(ranks):
    assert ranks.run(_sparse) == [{2: ["weight"]}] * 4


def test_the_hook_needs_ddp():
    with pytest.raises(TypeError, match="expected a DistributedDataParallel, got Sequential"):
        BucketCheck(model())
