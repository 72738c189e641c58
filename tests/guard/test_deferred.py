"""The deferred mode, on the CPU. Its incidents are in test_incidents.py."""

import itertools
import runpy

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import finitely
from finitely.torch.guard.framework import Torch
from tests.guard.support import harm, no_harm, train, trainable
from tests.shell import ROOT

X = torch.ones(3, 4)
HEALTHY = [
    "additive_causal_mask",
    "buffer_holds_neg_inf",
    "clamp_infinite_depth",
    "masked_rows_zeroed",
]


@pytest.fixture
def waits(monkeypatch):
    """One entry for each look at a tensor from the host, other than through the log."""
    looks = []
    for name in ("kinds", "values", "any_bad", "peak"):
        look = getattr(Torch(), name)
        counted = staticmethod(lambda *args, look=look: looks.append(1) or look(*args))
        monkeypatch.setattr(Torch, name, counted)
    return looks


@pytest.mark.parametrize("name", HEALTHY)
def test_one_host_read_per_clean_step(name, waits):
    counts = []
    with no_harm(deferred=True) as guard:
        (session,) = guard.sessions()
        with register_optimizer_step_post_hook(
            lambda *_: counts.append(session.tape.log.reads + len(waits))
        ):
            runpy.run_path(str(ROOT / f"tests/incidents/basic/healthy/{name}.py"))
    assert [later - earlier for earlier, later in itertools.pairwise(counts)] == [1] * 7


@pytest.mark.parametrize("backend", ["cpu", "portable", "triton"])
def test_it_names_a_tensor_long_freed_and_stops_before_the_update(backend, monkeypatch):
    monkeypatch.setenv("FINITELY_BACKEND", backend)
    model, optimizer = trainable()
    before = model.weight.detach().clone()
    with harm("state", deferred=True):
        x = (-X).log()  # origin
        for _ in range(3):
            x = x + 1
        train(optimizer, model(x).sum())
    assert torch.equal(model.weight, before)


def test_a_fault_in_the_last_update_is_found_at_the_end():
    model, optimizer = trainable(optimizer=torch.optim.Adam, eps=0.0)
    with harm("state", deferred=True) as seen:
        model(X * 0).sum().backward()
        optimizer.step()  # origin
    assert seen.finding.harm.last_clean_step is None


def test_the_tape_is_bounded_in_a_program_that_never_reads(monkeypatch):
    monkeypatch.setattr("finitely.tracing.deferred.tape.MOST_EVENTS", 10)
    with harm(deferred=True):
        x = X / 0  # origin
        for _ in range(50):
            x = x + 1
        assert len(finitely.guarding.active_guard().sessions()[0].tape._events) <= 11
        finitely.check(x)


def test_origins_cross_between_the_host_and_a_device(monkeypatch):
    """float64 stands for the device."""
    monkeypatch.setattr(Torch, "is_on_host", lambda self, tensor: tensor.dtype != torch.float64)
    with harm() as seen:
        x = (-X).log()  # origin
        finitely.check((x.double() + 1).float() + 1)
    assert seen.origin.cause == "domain"
    with harm() as seen:
        x = (-X.double()).log()  # origin
        finitely.check(x.float() + 1)
    assert "were not kept" in seen.text


@pytest.mark.gpu
@pytest.mark.parametrize("deferred", [None, False])
def test_on_a_gpu(deferred):
    model = torch.nn.Linear(4, 1, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    with harm("state", deferred=deferred) as seen:
        for scale in (1, 1, 0):
            train(optimizer, (model(X.cuda()).square() * scale).sqrt().sum())  # origin
    assert (seen.origin.step, seen.origin.phase) == (2, "backward")
    assert finitely.all_finite(model.state_dict())
