"""`finitely.watch` for Lightning."""

from __future__ import annotations

import functools
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from finitely._core.patching import Function, patched
from finitely._report.finding import Finding
from finitely._watch import watch
from finitely._watch.adapter import adapter_for
from finitely._watch.options import Options
from finitely._watch.watched import Watched
from finitely.torch import _internals
from finitely.torch._watch.trainer_logs import counts_to_log

__all__ = ["WatchCallback"]


class WatchCallback(Callback):
    """Watches each training step. The options are those of `finitely.watch`."""

    def __init__(
        self,
        on_harm: str = "raise",
        save_to: str | os.PathLike[str] | None = None,
        *,
        keep: int = Options.keep,
        max_skips: int = Options.max_skips,
        on_finding: Callable[[Finding], object] | None = None,
        spikes: str | None = None,
    ) -> None:
        self.findings: list[Finding] = []  # of the last call of `fit`
        self._options = Options(on_harm, save_to, keep, max_skips, on_finding, spikes)
        self._counts: dict[str, int] = {}  # as last logged
        self._patches = ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not pl_module.automatic_optimization:
            raise ValueError(
                "WatchCallback needs automatic optimization; within a manual training_step, "
                "use finitely.watch on the part that runs forward and backward"
            )
        if trainer.strategy.handles_gradient_accumulation:
            raise ValueError("WatchCallback: this strategy, like DeepSpeed, steps within backward")
        if not trainer.global_step:  # another run, and not a resumed one
            self._counts = {}
        watching = functools.partial(self._watching, trainer)
        self._patches.enter_context(patched(*_internals.lightning_closures(trainer), watching))

    def state_dict(self) -> dict[str, Any]:
        return dict(self._counts)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._counts = dict(state_dict)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._patches.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._patches.close()

    def replay(
        self, module: LightningModule, path: str | os.PathLike[str], /, **arguments: Any
    ) -> Finding | None:
        """Run a saved step through the module's `training_step`, without a trainer."""

        def training_step(**inputs: Any) -> Any:
            inputs.pop("position")
            output = module.training_step(*inputs.values())
            loss: Any = output["loss"] if isinstance(output, Mapping) else output
            loss.backward()
            return loss

        never_stepped = torch.optim.SGD(module.parameters())
        # A module that has been fitted refuses to log outside its trainer's loop.
        with patched(module, "log", lambda log: lambda *args, **kwargs: None):
            return watch(module, never_stepped)(training_step).replay(path, **arguments)

    def _watching(self, trainer: Trainer, make_closure: Function) -> Function:
        def training_step(position: int, **inputs: Any) -> Any:
            return make_closure(OrderedDict(inputs), trainer.optimizers[0], position).closure()

        scaler = getattr(trainer.precision_plugin, "scaler", None)
        adapter = adapter_for(trainer.strategy.model, trainer.optimizers, scaler, None)
        watched: Watched[..., Any] = Watched(
            training_step, adapter, self._options, lambda **_: 1 / trainer.accumulate_grad_batches
        )
        before = self._counts
        watched.step, self.findings = trainer.global_step, watched.findings

        def logged(**inputs: Any) -> Any:
            result = watched(**inputs)
            # At once, since `self.log` passes on only every 50th step.
            if (counts := counts_to_log(before, watched.counts)) != self._counts:
                self._counts = counts
                for logger in trainer.loggers:
                    logger.log_metrics(dict(counts), step=trainer.global_step)
            return result

        def make_watched_closure(inputs: Any, optimizer: Any, batch_idx: int) -> Any:
            closure = make_closure(inputs, optimizer, batch_idx)
            closure.closure = functools.partial(logged, position=batch_idx, **inputs)
            return closure

        return make_watched_closure
