import functools
import math
import random

import numpy as np
import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import finitely
from finitely._report.schema import finding_to_json
from finitely.torch._watch.norms import squares_on_host
from tests.accelerators import on_each_accelerator, run_on
from tests.shell import ROOT
from tests.watching.spike_rig import batch, job, warmed_up


@pytest.mark.parametrize(
    ("fault", "cause"), [({"off": 60.0}, "loss-spike"), ({"steep": 1e4}, "gradient-spike")]
)
def test_a_spike_is_skipped_explained_saved_and_replayed(tmp_path, caplog, fault, cause):
    run = warmed_up(spikes="skip", save_to=tmp_path)
    before = run.state()
    run.step(batch(10, **fault))
    assert run.watched.skipped and run.state() == before
    run.step(batch(11))
    assert not run.watched.skipped and run.state() != before
    assert run.watched.counts == {"skipped_steps": 1, "spikes": 1}
    (finding,) = run.watched.findings
    origin = finding.origin
    assert (origin.cause, origin.step, origin.batch_samples) == (cause, 10, (5,))
    assert (origin.module, finding.harm.rule) == ("head", "spike")
    assert "Sample 5 of the batch" in caplog.text and "module head" in finding._repr_html_()
    assert finding_to_json(finding)["origin"]["batch_samples"] == [5]

    path, fresh = tmp_path / "step-000010.safetensors", job().watched
    again = fresh.replay(path).origin
    assert (again.reason, again.operands) == (origin.reason, origin.operands)
    assert fresh.replay(path, batch=batch(10)) is None
    assert fresh.replay(path, batch=batch(10, off=math.nan)).origin.cause == "bad-input"


def test_a_cross_entropy_from_3_to_108_names_the_sample_and_the_module():
    model = torch.nn.ModuleDict({"calm": torch.nn.Linear(8, 8), "out": torch.nn.Linear(8, 19)})
    optimizer = torch.optim.SGD(model.parameters())

    @finitely.watch(model, optimizer, spikes="warn")
    def fit(x, labels):
        logits = model["out"](x + model["calm"](x.tanh()))
        loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        return loss

    for step in range(12):
        x, labels = torch.randn(8, 8) / 10, torch.randint(19, (8,))
        x[6] *= 10500 if step == 11 else 1
        optimizer.zero_grad()
        loss = fit(x, labels).item()
        optimizer.step()
        assert 100 < loss < 115 if step == 11 else 2.7 < loss < 3.3
    (finding,) = fit.findings
    assert (finding.origin.batch_samples, finding.origin.module) == ((6,), "out")
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    assert f"The gradient norm is {norm:.3g} " in finding.origin.reason


def test_a_warning_leaves_the_run_as_it_is():
    def train(watched):
        random.seed(0)
        np.random.seed(0)
        run = job(spikes="warn")
        run.model.register_forward_pre_hook(
            lambda *_: (random.random(), np.random.randn(), None)[2]
        )
        for step in range(14):
            run.step(batch(step, off=60.0 * (step in (9, 12))), batch(-step), watched=watched)
        draws = torch.rand(1).item(), random.random(), np.random.randn()
        return [f.origin.step for f in run.watched.findings], (run.state(), draws)

    assert train(True) == ([9, 12], train(False)[1])


def test_spikes_are_off_by_default_and_a_wrong_value_is_refused():
    run = warmed_up(on_harm="skip")
    run.step(batch(10, off=1e3))
    assert not run.watched.findings
    with pytest.raises(ValueError, match="spikes must be 'warn', 'skip' or None, got True"):
        job(spikes=True)


def test_a_spike_in_a_later_call_drops_the_window():
    run = warmed_up(calls=3, spikes="skip")
    before = run.state()
    run.step(batch(1), batch(2, off=60.0), batch(3, off=60.0))
    assert run.state() == before and run.watched.counts == {"skipped_steps": 1, "spikes": 1}


def test_a_new_level_is_accepted_whatever_max_skips_is():
    run, skipped = warmed_up(calls=2, spikes="skip", max_skips=1), []
    for step in range(14):
        run.step(batch(step, off=60.0), batch(-step, off=60.0))
        skipped.append(run.watched.skipped)
    assert skipped == [True] * 3 + [False] * 11


def test_a_kind_of_batch_that_keeps_coming_is_accepted():
    run = warmed_up(spikes="skip")
    for step in range(40):
        run.step(batch(step, off=60.0 * (step % 2)))
    assert run.watched.counts["spikes"] == 8


def test_a_growing_loss_scale_is_no_spike():
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0, growth_factor=64.0, growth_interval=10)
    run = warmed_up(spikes="skip", scaler=scaler)
    run.step(batch(10))
    assert scaler.get_scale() == 64 and not run.watched.findings
    run.step(batch(11, off=60.0))
    assert run.watched.skipped and scaler.get_scale() == 64


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_norm_that_overflows_is_a_spike_and_no_nan(dtype):
    model = torch.nn.Linear(4, 1, dtype=dtype)
    optimizer = torch.optim.SGD(model.parameters())

    @finitely.watch(model, optimizer, spikes="skip")
    def fit(gain):
        (model.weight.sum() * gain).backward()

    for gain in [1.0] * 8 + [torch.finfo(dtype).max / 8]:
        optimizer.zero_grad()
        fit(gain)
        optimizer.step()
    assert [f.origin.cause for f in fit.findings] == ["gradient-spike"]
    assert "The samples are not known" in str(fit.findings[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["compiled", "checkpointed", "scripted"])
def test_samples_in_models_that_run_in_other_ways(kind):
    def checkpointed(model):
        model.forward = functools.partial(checkpoint, model.forward, use_reentrant=False)
        return model

    compiled = functools.partial(torch.compile, backend="eager")
    scripted = getattr(torch.jit, "script", None)
    wrap = {"compiled": compiled, "checkpointed": checkpointed, "scripted": scripted}[kind]
    if wrap is None:
        pytest.skip("this torch has no TorchScript")
    run = warmed_up(wrap=wrap, spikes="skip")
    run.step(batch(10, off=60.0))
    (finding,) = run.watched.findings
    assert finding.origin.batch_samples == (() if kind == "scripted" else (5,))
    with torch.compiler.set_stance("fail_on_recompile"):
        run.step(batch(11))
    assert not run.watched.skipped


def test_a_nan_gradient_is_still_harm():
    run = warmed_up(spikes="warn")
    run.model.head.bias.register_hook(lambda gradient: gradient / 0)
    with pytest.raises(finitely.NonFiniteError):
        run.step(batch(10))


def test_losses_of_either_sign_and_zeros():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    fit = finitely.watch(model, optimizer, spikes="warn")(lambda loss: loss)
    for loss in [0.0] * 9 + [0.5, -1.0, 0.01, -0.3] * 3 + [2.0, -2.0, 0.0, 40.0]:
        fit(loss)
        optimizer.step()
    assert [f.harm.detail.split(",")[0] for f in fit.findings] == ["loss 40"]


def test_sums_of_squares_in_every_layout():
    x = torch.randn(600, 500)
    tensors = [x, x.t(), x[::2, 1:], x[:0], x[0, 0], x[0].bfloat16(), x[1, :7].double()]
    tensors += [x[:3].to_sparse(), torch.view_as_complex(x.view(-1, 2)), torch.full([9], 3e38)]
    expected = [t.to_dense().abs().double().square().sum().item() for t in tensors]
    assert squares_on_host(tensors) == pytest.approx(expected, rel=1e-6)


def on_device(device):
    run = warmed_up(device=device, wrap=lambda model: model.to(device), spikes="skip")
    if device == "sim":
        inputs, before = batch(10, device=device), torch.sim.counts()
        run.step(inputs)
        assert torch.sim.counts().stream_waits == before.stream_waits + 1
    for fault in ({"off": 60.0}, {"steep": 1e25}):  # the second overflows a float32 norm
        run.step(batch(11, device=device, **fault))
        assert run.watched.skipped
    first, second = (finding.origin for finding in run.watched.findings)
    assert (first.batch_samples, second.cause) == ((5,), "gradient-spike")


@on_each_accelerator
def test_on_a_device_a_clean_step_still_waits_once(accelerator, tmp_path):
    run_on(accelerator, on_device, folder=tmp_path)


@pytest.mark.exhaustive
def test_distilgpt2_has_no_spike_until_a_sample_has_the_wrong_weight():
    name = "distilbert/distilgpt2"
    text = (ROOT / "examples" / "corpus.txt").read_text(encoding="utf-8")
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)
    windows, model = tokens.unfold(0, 16, 16), transformers.GPT2LMHeadModel.from_pretrained(name)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 12, 40)

    @finitely.watch(model, optimizer, spikes="skip")
    def fit(ids, weights):
        logits = model(ids).logits[:, :-1].transpose(1, 2)
        losses = torch.nn.functional.cross_entropy(logits, ids[:, 1:], reduction="none")
        loss = (losses.mean(1) * weights).mean()
        loss.backward()
        return loss

    for _ in range(40):
        ids = windows[torch.randint(len(windows), (4,))]
        optimizer.zero_grad()
        fit(ids, torch.ones(4))
        optimizer.step()
        schedule.step()
    assert not fit.findings
    optimizer.zero_grad()
    fit(ids, torch.tensor([1.0, 1.0, 140.0, 1.0]))
    assert fit.skipped and fit.findings[0].origin.batch_samples == (2,)
