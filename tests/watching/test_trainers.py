import csv

import lightning
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

import finitely
from finitely.torch.lightning import WatchCallback
from finitely.torch.transformers import watch_trainer
from tests.watching import half_rig, spike_rig
from tests.watching.rig import ORIGINS, Net, batch, cases, state_of, where


def gpt2_trainer(folder, bad_sample, **arguments):
    """One sample has nothing but padding for labels, so its mean loss is 0/0."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2)
    tokens = torch.randint(16, (8, 6))
    data = [
        {"input_ids": row, "labels": torch.full_like(row, -100) if n == bad_sample else row}
        for n, row in enumerate(tokens)
    ]
    options = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        use_cpu=True,
        disable_tqdm=True,
        **arguments,
    )
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config), options, train_dataset=data
    )
    trainer.model_accepts_loss_kwargs = False  # as for most models: a mean for each batch
    return trainer


class States(transformers.TrainerCallback):
    def __init__(self):
        self.weights = []

    def on_step_end(self, args, state, control, model, **kwargs):
        self.weights.append(model.lm_head.weight.tolist())


@pytest.fixture(autouse=True)
def fresh_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(("accumulation", "bf16"), [(1, False), (2, True)])
def test_the_trainer_skips_saves_and_replays(tmp_path, accumulation, bf16):
    options = {"gradient_accumulation_steps": accumulation, "bf16": bf16}
    trainer, states, step = gpt2_trainer(tmp_path, 4, **options), States(), 4 // accumulation
    trainer.add_callback(states)
    watching = watch_trainer(trainer, "skip", save_to=tmp_path)
    trainer.train()
    (finding,) = watching.findings
    assert (finding.origin.op, finding.origin.step) == ("nll_loss_forward", step)
    weights = states.weights
    assert [n for n in range(1, len(weights)) if weights[n] == weights[n - 1]] == [step]
    assert trainer.lr_scheduler.last_epoch == 8 // accumulation

    fresh = watch_trainer(gpt2_trainer(tmp_path, None, **options))
    again = fresh.replay(tmp_path / f"step-{step:06d}.safetensors")
    assert (where(again), again.origin.reason) == (where(finding), finding.origin.reason)


def test_the_trainer_counts_steps_from_its_checkpoint_and_raises(tmp_path):
    gpt2_trainer(tmp_path, None, save_steps=3).train()
    trainer = gpt2_trainer(tmp_path, 5)
    watch_trainer(trainer, "skip")
    watch_trainer(trainer)
    with pytest.raises(finitely.NonFiniteError, match="NaN loss in step 5"):
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))


def test_the_trainer_is_otherwise_unchanged(tmp_path):
    def run(watch):
        trainer = gpt2_trainer(tmp_path, None)
        watch(trainer)
        trainer.train()
        return state_of(trainer.model, trainer.optimizer), list(trainer.state.log_history[-1])

    assert run(watch_trainer) == run(lambda trainer: None)


def logged(trainer, key):
    return {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}


@pytest.mark.parametrize(("accumulation", "bad_sample"), [(1, 2), (2, 5)])
def test_a_skipped_step_is_left_out_of_the_trainers_logs(tmp_path, accumulation, bad_sample):
    def run(every):
        options = {"gradient_accumulation_steps": accumulation, "logging_steps": every}
        trainer = gpt2_trainer(tmp_path, bad_sample, **options)
        watch_trainer(trainer, "skip")
        return trainer, trainer.train()

    (each, output), (pairs, _), steps = run(1), run(2), 8 // accumulation
    losses = logged(each, "loss")
    assert list(losses) == list(logged(each, "grad_norm")) == [1, 2, *range(4, steps + 1)]
    assert logged(each, "finitely/skipped_steps") == dict.fromkeys(range(3, steps + 1), 1)
    assert logged(pairs, "loss")[4] == pytest.approx(losses[4])
    assert logged(pairs, "loss")[2] == pytest.approx((losses[1] + losses[2]) / 2)
    mean = pytest.approx(sum(losses.values()) / len(losses))
    assert output.training_loss == logged(each, "train_loss")[steps] == mean


def test_the_trainers_counts_go_on_after_a_resume(tmp_path):
    for bad_sample, checkpoint in ((1, None), (5, str(tmp_path / "checkpoint-3"))):
        trainer = gpt2_trainer(tmp_path, bad_sample, save_steps=3, logging_steps=1)
        watch_trainer(trainer, "skip")
        trainer.train(resume_from_checkpoint=checkpoint)
    assert list(logged(trainer, "finitely/skipped_steps").values()) == [1, 1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("by_labels", [False, True])
def test_the_trainer_logs_a_spike_and_takes_a_short_window_for_none(tmp_path, by_labels):
    """The last window has one batch of five, so the Trainer weights it five times as much."""
    trainer = gpt2_trainer(tmp_path, None, gradient_accumulation_steps=5, logging_steps=1)
    trainer.model_accepts_loss_kwargs = by_labels
    trainer.train_dataset = data = (trainer.train_dataset * 7)[:51]
    data[47] = dict.fromkeys(["input_ids", "labels"], torch.arange(9))
    trainer.model.lm_head.register_forward_hook(lambda _, x, y: y * (1, 1e3)[y.shape[1] == 9])
    watching = watch_trainer(trainer, spikes="skip", save_to=tmp_path)
    trainer.train()
    (finding,) = watching.findings
    assert logged(trainer, "finitely/spikes") == {10: 1, 11: 1} and 10 not in logged(
        trainer, "loss"
    )
    assert watching.replay(tmp_path / "step-000009.safetensors").origin.cause == "loss-spike"
    usual = [loss for step, loss in logged(trainer, "loss").items() if step < 10]
    median = float(finding.harm.detail.split()[-1])
    assert median == pytest.approx(sorted(usual)[len(usual) // 2], rel=0.04)


def test_accelerates_optimizer_with_a_scaler():
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer

    Accelerator(cpu=True)
    model, scaler = Net(), torch.amp.GradScaler("cpu")
    optimizer = AcceleratedOptimizer(torch.optim.AdamW(model.parameters()), scaler=scaler)
    watched = finitely.watch(model, optimizer, "skip", scaler)(
        lambda batch: scaler.scale(model(**batch)).backward()
    )
    for fault in (None, "forward", None, "backward"):
        before = state_of(model, optimizer)
        watched(batch(fault=fault))
        optimizer.step()
        optimizer.zero_grad()
        assert (state_of(model, optimizer) == before) == (fault is not None)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.states = Net(), []

    def training_step(self, batch, batch_idx):
        loss = self.net(**batch)
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_):
        self.states.append(state_of(self, self.trainer.optimizers[0]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(module, faults, callbacks, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=callbacks, **quiet, **options
    )
    data = [batch(n, fault) for n, fault in enumerate(faults)]
    trainer.fit(module, torch.utils.data.DataLoader(data, batch_size=None))
    return module.states


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
class TestLightning:
    @cases(
        "accumulation, fault, scaled",
        [1, 2],
        ["backward", "input"],
        [False, True],
        default=[(1, "backward", True), (2, "input", False)],
    )
    def test_it_skips_saves_and_replays(self, tmp_path, accumulation, fault, scaled):
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        plugins = [lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)] * scaled
        callback, step = WatchCallback("skip", tmp_path), 2 // accumulation
        options = {"accumulate_grad_batches": accumulation, "gradient_clip_val": 1.0}
        faults = [None, None, fault, None, None, None]
        states = fit(Module(), faults, [callback], plugins=plugins, **options)
        assert states[1] == states[1 + accumulation] != states[-1]
        (finding,) = callback.findings
        assert (finding.origin.phase, finding.origin.step) == (fault, step)
        assert finding.origin.argument == "batch['x']" * (fault == "input")

        again = WatchCallback().replay(Module(), tmp_path / f"step-{step:06d}.safetensors")
        assert (where(again), again.origin.reason) == (where(finding), finding.origin.reason)

    def test_skips_and_spikes_reach_the_logger_and_the_checkpoint(self, tmp_path):
        def run(epochs, checkpoint=None):
            module, logger = Module(), lightning.pytorch.loggers.CSVLogger(tmp_path)
            module.net = spike_rig.Regression()
            trainer = lightning.Trainer(
                accelerator="cpu",
                max_epochs=epochs,
                callbacks=[WatchCallback("skip", tmp_path, spikes="warn")],
                logger=logger,
                accumulate_grad_batches=2,
                enable_progress_bar=False,
            )
            faults = {19: 60.0, 22: torch.nan}
            data = [spike_rig.batch(n, off=faults.get(n, 0.0)) for n in range(24)]
            trainer.fit(module, torch.utils.data.DataLoader(data, None), ckpt_path=checkpoint)
            with open(f"{logger.log_dir}/metrics.csv") as file:
                keys = "step", "finitely/skipped_steps", "finitely/spikes"
                rows = [[int(row[key]) for key in keys] for row in csv.DictReader(file)]
            return rows, trainer.checkpoint_callback.best_model_path, module

        rows, checkpoint, module = run(1)
        assert rows == [[9, 0, 1], [11, 1, 1]]
        again = WatchCallback().replay(module, tmp_path / "step-000009.safetensors")
        assert again.origin.batch_samples == (5,)
        assert run(2, checkpoint)[0] == [[21, 1, 2], [23, 2, 2]]

    def test_a_spike_that_is_only_warned_of_changes_nothing(self):
        def run(*callbacks):
            module = Module()
            module.net.register_forward_hook(
                lambda _, x, loss: loss * (1, 1e3)[len(module.states) == 18]
            )
            return fit(module, [None] * 22, list(callbacks), accumulate_grad_batches=2)

        callback = WatchCallback(spikes="warn")
        assert run(callback) == run()
        assert [finding.origin.step for finding in callback.findings] == [9]

    def test_it_raises_by_default(self):
        with pytest.raises(finitely.NonFiniteError) as caught:
            fit(Module(), [None, "forward"], [WatchCallback()])
        assert where(caught.value.finding) == ORIGINS["forward"]

    def test_it_is_otherwise_unchanged(self):
        assert fit(Module(), [None] * 3, [WatchCallback()]) == fit(Module(), [None] * 3, [])

    def test_manual_optimization_is_refused(self):
        module = Module()
        module.automatic_optimization = False
        with pytest.raises(ValueError, match="needs automatic optimization"):
            fit(module, [None], [WatchCallback()])


def test_lightning_is_warned_of_lost_updates():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = half_rig.Net()

        def training_step(self, batch, batch_idx):
            return self.net(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    options = {"accelerator": "cpu", "max_epochs": 1, "precision": "bf16-true", **quiet}
    batches = torch.randn(half_rig.STEPS * 32, 64)
    with half_rig.lost_updates() as found:
        trainer = lightning.Trainer(callbacks=[WatchCallback()], **options)
        trainer.fit(Module(), torch.utils.data.DataLoader(batches, 32))
    (warning,) = found
    assert ": net.norm.weight\n" in str(warning.message)
