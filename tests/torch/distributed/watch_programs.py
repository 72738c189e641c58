"""What each rank runs in `test_watch.py`."""

import contextlib
import itertools
import math

import torch
import torch.distributed as dist
from torch.distributed._composable import replicate
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.torch.distributed.ranks import collectives_so_far
from tests.watching import half_rig, spike_rig
from tests.watching.rig import Job, batch


def fsdp(model):
    mesh = torch.distributed.init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.body, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp1(model, **options):
    options["device_id"] = next(model.parameters()).device
    model.body = FullyShardedDataParallel(model.body, **options)
    return FullyShardedDataParallel(model, **options)


def hybrid(model):
    mesh = torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    groups = mesh.get_group("shards"), mesh.get_group("copies")
    return fsdp1(model, process_group=groups, sharding_strategy=ShardingStrategy.HYBRID_SHARD)


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp views": lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True),
    "replicate": replicate,
    "fsdp": fsdp,
    "fsdp1": fsdp1,
    "fsdp1 original": lambda model: fsdp1(model, use_orig_params=True),
    "fsdp1 hybrid": hybrid,
}


@contextlib.contextmanager
def without_sync(model):
    if hasattr(model, "no_sync"):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def described(finding):
    origin = finding.origin
    return origin.op, origin.phase, origin.step, origin.rank, finding.ranks, finding.count


def one_rank_fails(rank, wrapper, fault, culprit, accumulates):
    job = Job(wrap=WRAPPERS[wrapper], on_harm="skip")
    unchanged = []
    before = job.state()
    for step in range(3):
        job.optimizer.zero_grad()
        first = batch(rank, fault if (step, rank) == (1, culprit) else None)
        with without_sync(job.model) if accumulates else contextlib.nullcontext():
            job.watched(first)
        if accumulates:
            job.watched(batch(step))
        job.optimizer.step()
        after = job.state()
        unchanged.append((job.watched.skipped, after == before))
        before = after
    assert f"on rank {culprit}" in str(job.watched.findings[0])
    return unchanged, list(map(described, job.watched.findings))


def goes_on_after_a_skip(rank, wrapper, pattern):
    """`pattern` says which calls of a window reduce. The first call of step 1 is bad on rank 1."""

    def train(steps):
        job = Job(wrap=WRAPPERS[wrapper], on_harm="skip")
        for step in steps:
            torch.manual_seed(step)
            job.optimizer.zero_grad()
            for call, reduces in enumerate(pattern):
                fault = "backward" if (step, call, rank) == (1, 0, 1) else None
                with contextlib.nullcontext() if reduces else without_sync(job.model):
                    job.watched(batch(rank + step + call, fault))
            job.optimizer.step()
        return job.state(), job.watched.step, [f.origin.op for f in job.watched.findings]

    (skipping, *outcome), (clean, *_) = train([0, 1, 2]), train([0, 2])
    return skipping == clean, *outcome


def warning_changes_nothing(rank, wrapper):
    """Only a buffer goes bad, so that the gradients that a replay puts back can be compared."""

    def train(watched):
        job = Job(wrap=WRAPPERS[wrapper], on_harm="warn")
        call = job.watched if watched else job.forward_and_backward
        norm = next(m for m in job.model.modules() if isinstance(m, torch.nn.BatchNorm1d))
        call(batch(rank))
        norm.momentum = math.nan if rank == 1 else 0.1
        with without_sync(job.model):
            call(batch(rank + 1))
        call(batch(rank + 2))
        job.optimizer.step()
        return job.state(), job.calls

    (watched, calls), (plain, _) = train(True), train(False)
    return watched == plain, calls > 3


def one_shard_is_bad(rank):
    job = Job(wrap=fsdp, on_harm="skip")
    if rank == 2:
        job.model.body[0].weight.detach().to_local()[0, 0] = math.nan
    job.step(batch(rank))
    return [(f.origin.cause, f.origin.op, f.ranks) for f in job.watched.findings]


def saved_and_replayed(rank, wrapper, folder):
    job = Job(wrap=WRAPPERS[wrapper], on_harm="skip", save_to=folder)
    job.step(batch(rank))
    job.step(batch(rank, "backward" if rank == 1 else None))
    other = Job(wrap=WRAPPERS[wrapper])
    return described(other.watched.replay(folder / f"step-000001-rank{rank}.safetensors"))


def overflows(rank, watched):
    job = Job(wrap=WRAPPERS["ddp views"], scaler=torch.amp.GradScaler("cpu", init_scale=2.0**17))
    for step in range(6):
        job.step(batch(rank + step), watched=watched)
    return job.state(), job.scaler.get_scale(), job.watched.findings


def collectives_added(rank):
    job, counts = Job(wrap=DistributedDataParallel), []
    for watched in (False, False, True, False):
        before = collectives_so_far()
        job.step(batch(rank), watched=watched)
        counts.append(collectives_so_far() - before)
    return counts[2] - counts[3]


def loses_updates(rank, wrapper):
    wrap, counts = WRAPPERS[wrapper], []
    job = half_rig.Job(wrap=wrap)
    found = job.train(after=lambda: counts.append(collectives_so_far()))
    each_step = {after - before for before, after in itertools.pairwise(counts[2:])}
    return [str(warning.message).split("\n")[0] for warning in found], len(each_step)


def one_rank_spikes(rank, wrapper):
    job, skips = spike_rig.job(WRAPPERS[wrapper], spikes="skip"), []
    for step in range(12):
        faults = {(9, 2): {"off": 60.0}, (10, 1): {"steep": 1e4}}
        before = job.state()
        job.step(spike_rig.batch(4 * step + rank, **faults.get((step, rank), {})))
        skips += [step] * (job.watched.skipped and job.state() == before)
    return skips, [(f.origin.cause, f.ranks, f.origin.batch_samples) for f in job.watched.findings]
