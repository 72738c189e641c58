import functools
import math

import numpy as np
import pytest
import torch
from torch import nn

import finitely
from tests.watching.rig import ORIGINS, Job, Net, batch, cases, state_of, where

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch has none")


class Counting(torch.optim.SGD):
    """It changes its state even when there are no gradients."""

    def step(self):
        self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1
        super().step()


OPTIMIZERS = [
    torch.optim.AdamW,
    functools.partial(torch.optim.AdamW, fused=True),
    functools.partial(Counting, momentum=0.9, weight_decay=0.1),
]


def test_clean_steps_are_bit_for_bit_the_plain_ones():
    def run(watched):
        job = Job()
        for step in range(3):
            job.step(batch(step), watched=watched)
        return job.state(), job.calls, torch.rand(1).item()

    assert run(True) == run(False)


def test_a_clean_step_copies_no_weight_or_gradient():
    model = nn.Linear(512, 512, bias=False)
    optimizer = torch.optim.SGD(model.parameters())

    def step(x):
        model(x).sum().backward()

    def allocated(function):
        function(torch.ones(512))
        with torch.profiler.profile(profile_memory=True) as profile:
            function(torch.ones(512))
            optimizer.step()
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    plain = allocated(step)
    assert plain >= model.weight.nbytes
    assert allocated(finitely.watch(model, optimizer)(step)) - plain < model.weight.nbytes / 10


@pytest.mark.filterwarnings("error")
@cases(
    "make_optimizer, fault, clean_steps",
    OPTIMIZERS,
    ORIGINS,
    [0, 2],
    default=zip(OPTIMIZERS, ORIGINS, [0, 2, 2], strict=True),
)
def test_a_skip_changes_nothing(make_optimizer, fault, clean_steps):
    job = Job(make_optimizer, on_harm="skip")
    for step in range(clean_steps):
        job.step(batch(step))
    before = job.state()
    loss = job.step(batch(fault=fault))
    assert job.watched.skipped
    assert loss.isfinite() == (fault == "backward")
    assert job.state() == before
    job.step(batch())
    assert not job.watched.skipped
    assert job.state() != before


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_the_scheduler_and_the_random_state_advance(scheduler_first):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    schedule = functools.partial(torch.optim.lr_scheduler.ExponentialLR, optimizer, 0.5)
    scheduler = schedule() if scheduler_first else None
    watched = finitely.watch(model, optimizer, "skip")(lambda b: model(**b).backward())
    scheduler = scheduler or schedule()
    weight = model.head.weight.clone()
    with torch.random.fork_rng():
        watched(batch(fault="forward"))
        optimizer.step()
        scheduler.step()
        following = torch.rand(1)
    model(**batch())
    assert torch.rand(1) == following
    assert scheduler.get_last_lr() == [0.5]
    assert model.head.weight.equal(weight)


@cases("position", range(3), default=[(1,)])
def test_the_whole_accumulation_window_is_dropped(position):
    job = Job(on_harm="skip")
    job.step(batch())
    before = job.state()
    job.step(*(batch(n, "backward" if n == position else None) for n in range(3)))
    assert job.watched.skipped
    assert job.state() == before
    job.step(batch(), batch(1, "forward"), batch(2, "input"))
    found = [(*where(finding), finding.origin.step) for finding in job.watched.findings]
    assert found == [(*ORIGINS[f], n) for f, n in (("backward", 1), ("forward", 2), ("input", 2))]


def each_gradient(change):
    return lambda model: [change(p) for p in model.parameters() if p.grad is not None]


CLEARINGS = {
    "to None": lambda model: model.zero_grad(),
    "zero_": lambda model: model.zero_grad(set_to_none=False),
    "mul_": each_gradient(lambda p: p.grad.mul_(0)),
    "data.mul_": each_gradient(lambda p: p.grad.data.mul_(0)),
    "product": each_gradient(lambda p: setattr(p, "grad", p.grad * 0)),
}


@pytest.mark.parametrize("clearing", CLEARINGS)
@pytest.mark.parametrize("inside", [False, True])
def test_a_script_may_clear_the_gradients_and_take_no_step(inside, clearing):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters())

    @finitely.watch(model, optimizer, "skip")
    def watched(batch):
        if inside:
            CLEARINGS[clearing](model)
        model(**batch).backward()

    moved = []
    for fault in (None, "forward", None, "backward", None):
        weight = model.head.weight.clone()
        if not inside:
            CLEARINGS[clearing](model)
        watched(batch(fault=fault))
        if not watched.skipped:
            optimizer.step()
        moved.append(not model.head.weight.equal(weight))
    assert moved == [True, False, True, False, True]
    assert [finding.origin.step for finding in watched.findings] == [1, 3]
    assert finitely.all_finite(model.state_dict())


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_clipping_does_not_end_a_skipped_window(dtype, inside, clip):
    model = nn.Linear(3, 2, dtype=dtype)
    optimizer, weight = torch.optim.SGD(model.parameters(), lr=1), model.weight.clone()

    @finitely.watch(model, optimizer, "skip")
    def watched(x):
        model(x).sum().backward()
        if inside:
            clip(model.parameters(), 1.0)

    for value in (math.nan, 1.0, 1.0):
        watched(torch.full((3,), value, dtype=dtype))
        clip(model.parameters(), 1.0)
        assert watched.skipped
    optimizer.step()
    assert model.weight.equal(weight)
    assert not any(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@needs_torchscript
@cases("how, fault", ["script", "trace"], ORIGINS, default=[("script", "backward")])
def test_a_torchscript_model_is_skipped_and_explained(how, fault):
    def trace(model):
        return torch.jit.trace(model, tuple(batch().values()), check_trace=False)

    job = Job(wrap=trace if how == "trace" else torch.jit.script, on_harm="skip")
    for step in range(3):  # after these, TorchScript runs an optimized graph
        job.step(batch(step))
    before = job.state()
    job.step(batch(fault=fault))
    assert job.state() == before
    assert [finding.origin.phase for finding in job.watched.findings] == [fault]


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.length = nn.Linear(2, 2), 0
        self.register_buffer("seen", torch.zeros(0, 2))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x])
        self.length += len(x)
        return self.linear(x).sum()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("is_scripted", [False, pytest.param(True, marks=needs_torchscript)])
def test_a_replaced_buffer_and_the_number_beside_it_go_back(is_scripted):
    model = torch.jit.script(Cache()) if is_scripted else Cache()
    optimizer = torch.optim.SGD(model.parameters())
    watched = finitely.watch(model, optimizer, "skip")(lambda x: model(x).backward())
    for value in (1.0, math.nan):
        watched(torch.full((1, 2), value))
        optimizer.step()
    assert watched.findings[0].origin.cause == "bad-input"
    assert (model.seen.tolist(), model.length) == ([[1, 1]], 1)


def test_a_window_that_never_ends_is_an_error():
    model = nn.Linear(1, 1, bias=False)
    watched = finitely.watch(model, torch.optim.SGD(model.parameters()), "skip")(
        lambda x: model(x).backward()
    )
    watched(torch.tensor([math.nan]))
    with pytest.raises(RuntimeError, match="dropped as one accumulation window"):
        for _ in range(300):
            watched(torch.ones(1))


def test_too_many_skips_in_a_row_raise():
    job = Job(on_harm="skip", max_skips=2)
    for fault in ("forward", "forward", None, "forward", "forward"):
        job.step(batch(fault=fault))
    with pytest.raises(finitely.NonFiniteError, match="3 bad batches in a row") as caught:
        job.step(batch(fault="forward"))
    assert where(caught.value.finding) == ORIGINS["forward"]


def test_a_script_may_catch_the_error_and_go_on():
    job = Job()
    before = job.state()
    with pytest.raises(finitely.NonFiniteError):
        job.watched(batch(fault="input"))
    assert job.state() == before
    job.watched(batch())
    job.optimizer.step()
    assert not job.watched.skipped
    assert job.state() != before
    assert finitely.all_finite(job.model.state_dict())


def test_warn_changes_nothing_about_the_run_and_replays_once():
    def run(watched):
        job = Job(on_harm="warn")
        for fault in (None, "backward", None, None):
            job.step(batch(fault=fault), watched=watched)
        return job

    job = run(True)
    assert job.state() == run(False).state()
    assert [(where(f), f.count) for f in job.watched.findings] == [(ORIGINS["backward"], 3)]
    assert job.calls == 5


def test_warn_does_not_blame_the_rest_of_the_window():
    job = Job(on_harm="warn")
    job.step(batch(fault="backward"), batch())
    assert [(where(f), f.count) for f in job.watched.findings] == [(ORIGINS["backward"], 1)]


def test_several_models_and_optimizers():
    models = [Net(), Net()]
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]

    @finitely.watch(models, optimizers, "skip")
    def watched(first, second):
        (models[0](**first) + models[1](**second)).backward()

    for fault in (None, None, "backward"):
        before = list(map(state_of, models, optimizers))
        watched(batch(), batch(fault=fault))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert list(map(state_of, models, optimizers)) == before
    assert watched.findings[0].origin.step == 2


@pytest.mark.parametrize("make_optimizer", [torch.optim.Adam, torch.optim.LBFGS])
def test_a_step_that_takes_a_closure(make_optimizer):
    job = Job(functools.partial(make_optimizer, lr=1e-3), on_harm="skip")
    for fault in (None, "forward"):
        before = job.state()
        loss = job.optimizer.step(functools.partial(job.watched, batch(fault=fault)))
        assert (job.state() == before) == loss.isnan() == (fault is not None)


def test_a_step_inside_the_function_is_refused():
    job = Job()
    watched = finitely.watch(job.model, job.optimizer)(lambda b: job.step(b, watched=False))
    with pytest.raises(RuntimeError, match="call it after the function returns"):
        watched(batch())


def test_a_buffer_that_was_replaced_comes_back_with_the_length_kept_beside_it():
    model = nn.LazyLinear(1)
    model.register_buffer("cache", torch.ones(2))
    model.length = 2

    @finitely.watch(model, torch.optim.SGD(model.parameters()), "skip")
    def watched(x):
        model.cache, model.length = torch.ones(len(x)), len(x)
        model(x).sum().backward()

    watched(torch.full((5,), math.nan))
    assert (len(model.cache), model.length) == (2, 2)


def test_sparse_gradients():
    model = nn.Embedding(4, 2, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())
    watched = finitely.watch(model, optimizer, "skip")(
        lambda by: (model(torch.tensor([1])) / by).sum().backward()
    )
    for by in (1, 0, 1):
        before = state_of(model, optimizer)
        optimizer.zero_grad()
        watched(by)
        optimizer.step()
        assert (state_of(model, optimizer) == before) == watched.skipped == (by == 0)


@cases(
    "make_optimizer, calls",
    OPTIMIZERS[:2],
    [1, 2],
    default=[(OPTIMIZERS[0], 2), (OPTIMIZERS[1], 1)],
)
def test_a_scalers_overflows_are_not_findings_and_change_nothing(make_optimizer, calls):
    def run(watched):
        job = Job(make_optimizer, scaler=torch.amp.GradScaler("cpu", init_scale=2.0**18))
        for step in range(8):
            job.step(*[batch(step)] * calls, watched=watched)
        assert 2**10 < job.scaler.get_scale() < 2**17
        return job

    job = run(True)
    assert (job.watched.findings, job.watched.step) == ([], 8)
    assert job.state() == run(False).state()


@cases(
    "make_optimizer, fault",
    OPTIMIZERS[:2],
    ORIGINS,
    default=[(OPTIMIZERS[0], "backward"), (OPTIMIZERS[1], "forward")],
)
def test_a_real_fault_under_a_scaler_is_skipped_and_keeps_the_scale(make_optimizer, fault):
    job = Job(make_optimizer, on_harm="skip", scaler=torch.amp.GradScaler("cpu", init_scale=64.0))
    before = job.state()
    job.step(batch(fault=fault))
    assert where(job.watched.findings[0]) == ORIGINS[fault]
    assert (job.state(), job.scaler.get_scale()) == (before, 64)


@pytest.mark.parametrize("is_given", [False, True])
def test_a_scaler_that_was_not_given_is_pointed_out(is_given):
    job, scaler = Job(), torch.amp.GradScaler("cpu")
    watched = finitely.watch(job.model, job.optimizer, "skip", scaler if is_given else None)(
        lambda batch: scaler.scale(job.model(**batch)).backward()
    )
    watched(batch(fault="backward"))
    assert ("as scaler=" in str(watched.findings[0])) != is_given


SGD = torch.optim.SGD  # it compiles faster than AdamW
COMPILED = ["model", "function", "watched", "optimizer"]


@cases(
    "compiled, make_optimizer",
    COMPILED,
    [SGD, torch.optim.AdamW],
    default=[(what, SGD) for what in COMPILED],
)
def test_compiled_code_stays_compiled(compiled, make_optimizer):
    torch.compiler.reset()
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: (runs.append(1), graph(*args))[1]

    def compile_if(what, function):
        return torch.compile(function, backend=backend) if what == compiled else function

    job = Job(make_optimizer, functools.partial(compile_if, "model"))
    watched = finitely.watch(job.model, job.optimizer, "skip")(
        compile_if("function", lambda batch: job.model(**batch).backward())
    )
    call = compile_if("watched", lambda batch: watched(batch))
    update = compile_if("optimizer", lambda: job.optimizer.step())

    def step(fault=None):
        runs.clear()
        job.optimizer.zero_grad()
        call(batch(fault=fault))
        update()
        return len(graphs), len(runs)

    step()
    warm, before = step(), job.state()
    step("backward")
    assert job.state() == before
    assert where(watched.findings[0]) == ORIGINS["backward"]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert step() == warm
    assert min(warm) > 0


def test_a_model_that_changes_after_some_steps_is_still_watched():
    job = Job(on_harm="skip")
    job.step(batch())
    job.model.head = torch.nn.Linear(8, 2)
    job.model.head.bias.register_hook(lambda gradient: gradient / 0)
    job.model.body.register_buffer("calls", torch.zeros(()))
    job.model.body.register_forward_pre_hook(lambda body, _: (body.calls.add_(1), None)[1])
    job.step(batch())
    assert job.watched.skipped and job.model.body.calls == 0
    assert job.watched.findings[0].harm.bad_gradients == ["head.bias"]


def test_a_replay_starts_from_numpys_spare_normal():
    """Every other normal is the spare of a pair, and is drawn without touching the generator."""
    model, draws = torch.nn.Linear(1, 1), []

    @finitely.watch(model, torch.optim.SGD(model.parameters()), "warn")
    def draw():
        draws.append(np.random.randn())
        return float("nan")

    np.random.seed(0)
    for _ in range(4):
        draw()
    assert draws[::2] == draws[1::2] == np.random.RandomState(0).randn(4).tolist()
