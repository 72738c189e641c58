import dataclasses
import logging
import math
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import finitely
from tests.watching.rig import ORIGINS, Job, batch, where


def watched_line(function, **options):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    watched = finitely.watch(model, optimizer, **{"on_harm": "skip", **options})(function)
    return model, watched


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_the_origin_is_the_one_that_the_guard_finds(fault):
    def finding(watched):
        job = Job()
        with pytest.raises(finitely.NonFiniteError) as caught, finitely.guard(enabled=not watched):
            for step in range(4):
                job.step(batch(step, fault if step == 3 else None), watched=watched)
        return caught.value.finding

    ours, guards = finding(True), finding(False)
    assert (where(ours), ours.origin.step, ours.harm.last_clean_step) == (ORIGINS[fault], 3, 2)
    assert (ours.origin, ours.fix) == (guards.origin, guards.fix)
    assert ours.harm.bad_gradients == guards.harm.bad_gradients


def test_a_bad_batch_names_the_argument_and_the_sample():
    job = Job(on_harm="skip")
    job.step(batch(fault="input"))
    (finding,) = job.watched.findings
    assert (finding.origin.phase, finding.origin.argument) == ("input", "batch['x']")
    assert "in sample 3." in finding.origin.reason


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: object


class Plain:
    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize("convert", [torch.Tensor.clone, torch.Tensor.numpy])
@pytest.mark.parametrize("kind", [Record, Plain, namedtuple("Pair", "x")])
def test_arguments_are_found_in_batch_objects(kind, convert):
    model, watched = watched_line(lambda data: model(torch.as_tensor(data.x)).sum().backward())
    watched(data=kind(convert(batch(fault="input")["x"])))
    assert watched.findings[0].origin.argument == "data.x"
    assert "in sample 3." in watched.findings[0].origin.reason


def test_a_bad_argument_that_does_no_harm_is_not_blamed():
    def step(x, ignored):
        (model(x) + ignored.nan_to_num()).sum().mul(0).log().backward()

    model, watched = watched_line(step)
    watched(torch.ones(2, 4), torch.tensor(math.nan))
    assert (watched.findings[0].origin.op, watched.findings[0].origin.argument) == ("log", "")


def test_a_trainer_among_the_arguments_is_not_copied():
    seen = []

    def step(trainer):
        seen.append(trainer)
        (model(trainer.x) / 0).backward()

    model, watched = watched_line(step)
    trainer = Plain(torch.ones(4))
    trainer.model = model
    watched(trainer)
    assert seen == [trainer, trainer]


def test_a_function_may_change_its_inputs():
    def step(batch):
        x = batch.pop("x").sub_(1)
        model(1 / x).sum().backward()

    model, watched = watched_line(step)
    x = torch.ones(2, 4)
    watched({"x": x})
    assert watched.findings[0].origin.op == "reciprocal"
    assert not x.any()


@pytest.mark.parametrize(
    "draw",
    [
        lambda _: torch.rand(()),
        lambda _: random.random(),
        lambda _: np.random.rand(),
        lambda generator: torch.rand((), generator=generator),
    ],
)
def test_the_replay_draws_the_same_random_numbers(draw):
    draws = []

    def step(generator):
        draws.append(float(draw(generator)))
        (model(torch.ones(4)) / 0).sum().backward()

    model, watched = watched_line(step)
    generator = torch.Generator()
    watched(generator)
    assert draws == [draws[0]] * 2
    assert draw(generator) != draws[0]


def test_a_clean_replay_says_what_it_points_to():
    glitches = [1.0, math.nan]
    model, watched = watched_line(lambda x: (model(x) * glitches.pop()).sum().backward())
    watched(torch.ones(4))
    assert watched.skipped
    assert watched.findings[0].origin.cause == "not-reproduced"
    for word in ("came out clean", "nondeterminism", "compiled kernel", "hardware"):
        assert word in " ".join(str(watched.findings[0]).split())


def test_a_replay_that_raises_is_reported_and_the_step_still_skipped():
    model, watched = watched_line(lambda batches: model(next(batches)).sum().backward())
    watched(iter([torch.full((4,), math.nan)]))
    assert watched.skipped
    assert "The replay raised StopIteration" in watched.findings[0].origin.reason


def test_an_error_that_a_nan_caused_gets_the_origin_as_a_note():
    normal = torch.distributions.Normal  # compiling anything turns its default validation off
    model, watched = watched_line(lambda x: normal(model(x.sqrt()), 1, validate_args=True))
    with pytest.raises(ValueError, match="Born in step 0, in sqrt"):
        watched(-torch.ones(4))


def test_other_errors_are_not_replayed():
    job = Job()
    with pytest.raises(TypeError):
        job.step({})
    assert job.calls == 1


@pytest.mark.parametrize(
    ("shape", "is_seen"),
    [
        (lambda bad: bad, True),
        (lambda bad: bad.item(), True),
        (lambda bad: (bad, 1), True),
        (lambda bad: {"loss": bad}, True),
        (lambda bad: (torch.ones(()), bad), False),
        (lambda bad: {"loss": 1.0, "precision": bad}, False),
    ],
)
def test_the_loss_is_told_from_other_results(shape, is_seen):
    def step():
        loss = nn.functional.cross_entropy(model(torch.ones(1, 4)), torch.tensor([-100]))
        loss.backward()  # its gradients are 0
        return shape(loss.detach())

    model, watched = watched_line(step)
    watched()
    assert [f.origin.op for f in watched.findings] == ["nll_loss_forward"] * is_seen


@pytest.mark.parametrize(
    ("make_optimizer", "cause"),
    [
        (lambda p: torch.optim.Adam(p, eps=0), "optimizer"),
        (lambda p: torch.optim.SGD(p, lr=3e38), "overflow"),
    ],
)
def test_a_fault_of_the_optimizer_is_reported_as_that(make_optimizer, cause):
    model = nn.Linear(2, 1)
    optimizer = make_optimizer(model.parameters())
    watched = finitely.watch(model, optimizer)(lambda x: model(x).square().sum().backward())
    watched(torch.tensor([0.0, 100.0]))
    optimizer.step()
    with pytest.raises(finitely.NonFiniteError) as caught:
        watched(torch.ones(2))
    origin = caught.value.finding.origin
    assert (origin.phase, origin.step, origin.source) == ("optimizer", 0, "optimizer.step()")
    assert origin.op == f"{type(optimizer).__name__}.step"
    assert cause in origin.cause


@pytest.mark.parametrize("clean_steps", [0, 2])
@pytest.mark.parametrize("unseen", [False, True])
def test_weights_that_were_already_bad_are_reported_as_that(clean_steps, unseen):
    job = Job(on_harm="skip")
    for step in range(clean_steps):
        job.step(batch(step))
    weight = job.model.head.weight
    (weight.data if unseen else weight.detach())[0, 0] = math.nan
    job.step(batch())
    (finding,) = job.watched.findings
    assert (finding.origin.phase, finding.origin.cause) == ("input", "bad-weights")
    assert finding.harm.spoiled == ["head.weight"]


def test_a_spoiled_buffer_is_found_though_the_loss_is_finite():
    job = Job(on_harm="skip")
    before, huge = job.state(), batch()
    huge["x"] *= 1e25  # its variance overflows
    assert job.step(huge).isfinite()
    assert job.watched.findings[0].harm.spoiled == ["body.1.running_var"]
    assert job.state() == before


def test_buffers_may_hold_masks_and_markers_until_they_turn_to_nan():
    def step(x, spoil):
        model.best.fill_(math.inf)
        model.mask.mul_(0 if spoil else 1)
        model(x).sum().backward()

    model, watched = watched_line(step)
    for name, value in (("mask", -math.inf), ("unset", math.nan), ("best", 0.0)):
        model.register_buffer(name, torch.full((2,), value))
    for _ in range(2):
        watched(torch.ones(4), False)
    assert not watched.findings
    assert model.best.isinf().all()
    watched(torch.ones(4), True)
    assert watched.findings[0].origin.op == "mul_"
    assert model.mask.isneginf().all()


def test_repeats_are_counted_and_logged_once_and_the_callback_gets_each(caplog):
    seen = []
    job = Job(on_harm="skip", on_finding=lambda f: seen.append((f.origin.step, f.count)))
    with caplog.at_level(logging.INFO, "finitely"):
        for fault in ("forward", None, "forward", "backward", "forward"):
            job.step(batch(fault=fault))
    assert seen == [(0, 1), (2, 2), (3, 1), (4, 3)]
    assert [finding.count for finding in job.watched.findings] == [3, 1]
    assert [record.finding for record in caplog.records] == job.watched.findings
    assert caplog.messages[1] == str(job.watched.findings[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_harm": "ignore"}, "on_harm must be"),
        ({"keep": 0}, "keep must be"),
        ({"scaler": 2.0}, "scaler must be"),
        ({"save_to": __file__}, "is a file"),
        ({"on_finding": []}, "must be callable"),
        ({"model": print}, "expected a model"),
        ({"optimizer": None}, "expected an optimizer"),
        ({"optimizer": []}, "is empty"),
    ],
)
def test_bad_options_are_refused(options, message):
    job = Job()
    with pytest.raises((TypeError, ValueError), match=message):
        finitely.watch(**{"model": job.model, "optimizer": job.optimizer, **options})
