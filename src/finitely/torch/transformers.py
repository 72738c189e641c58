"""`finitely.watch` for the Trainer of `transformers`."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import TrainOutput

from finitely._core.patching import Function, patched
from finitely._report.finding import Finding
from finitely._watch.adapter import Number, adapter_for
from finitely._watch.options import Options
from finitely._watch.watched import Watched
from finitely.torch import _internals
from finitely.torch._watch.trainer_logs import TrainerLogs

__all__ = ["watch_trainer"]


def watch_trainer(
    trainer: Trainer,
    on_harm: str = "raise",
    save_to: str | os.PathLike[str] | None = None,
    *,
    keep: int = Options.keep,
    max_skips: int = Options.max_skips,
    on_finding: Callable[[Finding], object] | None = None,
    spikes: str | None = None,
) -> TrainerWatch:
    """Watch each training step of `trainer`. The options are those of `finitely.watch`."""
    if not isinstance(trainer, Trainer):
        raise TypeError(f"watch_trainer: expected a Trainer, got {type(trainer).__name__}")
    if trainer.is_deepspeed_enabled:
        raise ValueError("watch_trainer: DeepSpeed steps within backward, so it cannot be watched")
    options = Options(on_harm, save_to, keep, max_skips, on_finding, spikes)
    if earlier := trainer.pop_callback(TrainerWatch):
        trainer.training_step = earlier._unwatched  # type: ignore[attr-defined,method-assign]
        earlier._patches.close()  # type: ignore[attr-defined]
    callback = TrainerWatch(trainer, options)
    trainer.add_callback(callback)
    return callback


class TrainerWatch(TrainerCallback):
    """What `watch_trainer` returns."""

    def __init__(self, trainer: Trainer, options: Options) -> None:
        self._unwatched = trainer.training_step
        self._trainer, self._options = trainer, options
        self._watched: Watched[..., Any] | None = None
        self._logs, self._patches = TrainerLogs([]), ExitStack()
        self._patches.enter_context(patched(trainer, "log", self._correcting_log))
        self._patches.enter_context(patched(trainer, "train", self._correcting_train))

    @property
    def findings(self) -> list[Finding]:
        """The findings of the last call of `train`."""
        return [] if self._watched is None else self._watched.findings

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Not sooner: the Trainer wraps the model and makes the optimizer when training begins.
        self._watched = watched = self._watch(self._trainer.model_wrapped)
        watched.step = state.global_step
        self._logs = logs = TrainerLogs(state.log_history)

        def training_step(model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
            return logs.to_add(watched(inputs, num_items_in_batch), watched.skipped)

        self._trainer.training_step = training_step  # type: ignore[method-assign]

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._logs.step_ended(self._watched is not None and self._watched.skipped)

    def replay(self, path: str | os.PathLike[str], /, **arguments: Any) -> Finding | None:
        """Run a saved step through the trainer's `training_step`, before or after training."""
        trainer = self._trainer
        if self._watched is not None:
            return self._watched.replay(path, **arguments)
        trainer.create_optimizer()
        trainer.current_gradient_accumulation_steps = trainer.args.gradient_accumulation_steps
        model = trainer.accelerator.prepare_model(trainer.model)  # for its autocast
        try:
            return self._watch(model).replay(path, **arguments)
        finally:
            trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)

    def _watch(self, model: Any) -> Watched[..., Any]:
        def training_step(inputs: Any, num_items_in_batch: Any) -> Any:
            return self._unwatched(model, inputs, num_items_in_batch)

        optimizer, scaler = self._trainer.optimizer, self._trainer.accelerator.scaler
        adapter = adapter_for(model, optimizer, scaler, None)
        return Watched(training_step, adapter, self._options, self._share)

    def _share(self, inputs: Any, num_items_in_batch: Any) -> Number:
        """The Trainer weights a batch by its labels, or else by the length of its window."""
        trainer = self._trainer
        by_labels = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
        if num_items_in_batch is None or not by_labels or "labels" not in inputs:
            return 1 / trainer.current_gradient_accumulation_steps
        ranks = trainer.args.world_size if trainer.args.average_tokens_across_devices else 1
        return (
            _internals.counted_labels(trainer, inputs).ne(-100).sum() * ranks / num_items_in_batch
        )

    def _correcting_log(self, log: Function) -> Function:
        def corrected(logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            if self._watched is not None:
                self._logs.correct(logs, self._watched.counts)
            return log(logs, *args, **kwargs)

        return corrected

    def _correcting_train(self, train: Function) -> Function:
        def corrected(*args: Any, **kwargs: Any) -> Any:
            output = train(*args, **kwargs)
            if not isinstance(output, TrainOutput) or "train_loss" not in output.metrics:
                return output
            return output._replace(training_loss=output.metrics["train_loss"])

        return corrected
