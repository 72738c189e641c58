import linecache
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import finitely

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "error:finitely failed")


class Job:
    def __init__(self, scaler=None, accumulate=1, **options):
        paddle.seed(3)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1D(8), nn.Linear(8, 1))
        self.optimizer = paddle.optimizer.AdamW(0.01, parameters=self.model.parameters())
        self.scaler, self.accumulate = scaler, accumulate
        self.watched = finitely.watch(self.model, self.optimizer, scaler=scaler, **options)(
            self.run
        )

    def run(self, x, gain):
        loss = (self.model(x).square() * gain).sqrt().mean()  # origin
        (self.scaler.scale(loss) if self.scaler else loss).backward()
        return loss

    def train(self, batches):
        for count, batch in enumerate(batches, 1):
            self.watched(*batch)
            if count % self.accumulate == 0:
                if self.scaler:
                    self.scaler.step(self.optimizer)
                    self.scaler.update()
                else:
                    self.optimizer.step()
                self.optimizer.clear_grad()
        return np.concatenate([t.numpy().ravel() for t in self.model.state_dict().values()])


def batches(count, bad=()):
    rows = np.random.default_rng(0).normal(size=(count, 6, 4)).astype("float32")
    return [(paddle.to_tensor(x), float(n not in bad)) for n, x in enumerate(rows)]


def assert_blames_sqrt(finding, step):
    origin = finding.origin
    assert linecache.getline(origin.file, origin.line).endswith("# origin\n"), finding
    assert (origin.op, origin.phase, origin.step) == ("sqrt", "backward", step)


def test_a_bad_step_raises_with_its_origin_before_the_update():
    job = Job()
    with pytest.raises(finitely.NonFiniteError) as caught:
        job.train(batches(5, bad=[3]))
    assert_blames_sqrt(caught.value.finding, 3)
    assert finitely.all_finite(job.model.state_dict())


@pytest.mark.parametrize(("accumulate", "dropped"), [(1, [3]), (3, [3, 4, 5])])
def test_a_skipped_window_leaves_no_trace(accumulate, dropped):
    job, data = (
        Job(accumulate=accumulate, on_harm="skip"),
        batches(9, bad=[dropped[len(dropped) // 2]]),
    )
    good = [batch for n, batch in enumerate(data) if n not in dropped]
    np.testing.assert_array_equal(job.train(data), Job(accumulate=accumulate).train(good))
    assert_blames_sqrt(*job.watched.findings, 3 // accumulate)


@pytest.mark.parametrize("by_product", [False, True])
def test_a_script_that_clears_and_does_not_step_loses_only_that_batch(by_product):
    job, data = Job(on_harm="skip"), batches(4, bad=[1])
    for batch in data:
        loss = job.watched(*batch)
        if not job.watched.skipped:
            job.optimizer.minimize(loss)
        if by_product:
            for gradient in (p.grad for p in job.model.parameters() if p.grad is not None):
                gradient.detach().multiply_(paddle.zeros([]))
        else:
            job.optimizer.clear_grad()
    np.testing.assert_array_equal(job.train([]), Job().train([data[0], *data[2:]]))


def test_a_scalers_overflow_is_no_finding_and_a_real_fault_is(make_scaler):
    job = Job(make_scaler(2.0**127))
    job.train([(x, 1e4) for x, _ in batches(12)])
    assert job.scaler.state_dict()["scale"] < 2.0**126
    assert not job.watched.findings
    with pytest.raises(finitely.NonFiniteError) as caught:
        job.train(batches(1, bad=[0]))
    assert_blames_sqrt(caught.value.finding, 12)


def test_a_replay_draws_the_same_random_numbers():
    model, draws = nn.Linear(4, 1), []
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())

    @finitely.watch(model, optimizer, on_harm="skip")
    def run():
        kept = F.dropout(paddle.ones([16, 4]))
        draws.append(kept.tolist())
        loss = model(kept.log() * 2).mean()
        loss.backward()
        return loss

    run()
    assert draws[0] == draws[1]
    assert run.findings[0].origin.op == "log"


def test_a_saved_step_is_replayed_by_another_job(tmp_path):
    Job(on_harm="skip", save_to=tmp_path).train(batches(3, bad=[2]))
    assert_blames_sqrt(Job().watched.replay(tmp_path / "step-000002.safetensors"), 2)


def test_a_step_that_an_earlier_version_saved_is_replayed():
    """Commit 5a5f101 saved it in the test above. Only its script's path was changed."""
    path = Path(__file__).with_name("stored") / "1-step.safetensors"
    assert_blames_sqrt(Job().watched.replay(path), 2)


def test_a_wrong_optimizer_is_refused():
    with pytest.raises(TypeError, match="expected an optimizer"):
        finitely.watch(nn.Linear(1, 1), "adam")


@pytest.mark.parametrize("multi_precision", [False, True])
def test_lost_updates_are_warned_of_unless_there_are_master_weights(multi_precision, recwarn):
    model, one = nn.Layer(), nn.initializer.Constant(1)
    model.gain = paddle.create_parameter([20, 30], "bfloat16", default_initializer=one)
    optimizer = paddle.optimizer.SGD(1e-3, model.parameters(), multi_precision=multi_precision)
    watched = finitely.watch(model, optimizer)(
        lambda: model.gain.astype("float32").sum().backward()
    )
    for _ in range(40):
        watched()
        optimizer.step()
        optimizer.clear_grad()
    found = [str(w.message) for w in recwarn if "round to nothing" in str(w.message)]
    assert len(found) == (not multi_precision)
    assert all("bfloat16: gain\n" in text and "auto_cast" in text for text in found)


@pytest.mark.parametrize("spikes", ["skip", "warn"])
def test_a_spike_names_its_sample_and_is_replayed(tmp_path, make_scaler, spikes):
    def job(**options):
        return Job(make_scaler(64.0), **options)

    data, gains = batches(12), np.ones((6, 1), "float32")
    gains[4] = 1e6
    data[10] = data[10][0], paddle.to_tensor(gains)
    watched = job(spikes=spikes, save_to=tmp_path)
    expected = job().train(data if spikes == "warn" else data[:10] + data[11:])
    assert (watched.train(data) == expected).all()
    (finding,) = watched.watched.findings
    origin = finding.origin
    assert (origin.cause, origin.step, origin.batch_samples) == ("loss-spike", 10, (4,))
    again = job().watched.replay(tmp_path / "step-000010.safetensors").origin
    assert (again.reason, again.operands) == (origin.reason, origin.operands)
