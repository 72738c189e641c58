"""A watched function: the cheap path of a clean call, and what is done about a bad one."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

from finitely._core.errors import CannotCheck, NonFiniteError
from finitely._core.formats import NEG_INF
from finitely._report import words
from finitely._report.finding import Finding
from finitely._watch import saved, weights
from finitely._watch.accumulation import AccumulationWindow
from finitely._watch.adapter import Adapter, Number
from finitely._watch.findings import RankStatus, best, not_reproduced
from finitely._watch.log import FindingLog, logger
from finitely._watch.options import Options
from finitely._watch.replay import Replay
from finitely._watch.snapshots import Inputs, Snapshot, preserving_state
from finitely._watch.spikes.levels import Levels, measure
from finitely._watch.spikes.ranges import Baseline, Detector
from finitely._watch.spikes.replay import SpikeReplay
from finitely._watch.symptoms import Checker, Loss, loss_in

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Only an error that may be about a bad value is worth a second run of the function.
_ABOUT_A_VALUE = re.compile(r"\b(nans?|infs?|infinity|finite|between 0 and 1)\b", re.IGNORECASE)
_OUTCOMES = {
    "raise": "Nothing of this step was kept.",
    "skip": "The step was skipped: weights, optimizer state and buffers are as they were.",
    "warn": "The step was not skipped.",
}


class Watched(Generic[Arguments, Result]):
    """A function that `finitely.watch` has decorated. `skipped` tells if its last call was."""

    def __init__(
        self,
        function: Callable[Arguments, Result],
        adapter: Adapter,
        options: Options,
        share: Callable[..., Number] | None = None,
    ) -> None:
        """`share` gives, from a call's arguments, the weight of its loss in its step's loss."""
        if not callable(function):
            raise TypeError(
                f"watch: expected a function to decorate, got {type(function).__name__}"
            )
        functools.update_wrapper(self, function, updated=())
        self.skipped = False
        self._function, self._adapter, self._options = function, adapter, options
        self._window, self._checker = AccumulationWindow(adapter), Checker(adapter)
        self._log = FindingLog(options, adapter.ranks.is_first)
        self._initially_bad: set[str] | None = None  # the bad weights of the first call
        self._warned_of: Finding | None = None  # the last finding, with on_harm="warn"
        self._share, self._spikes = share, 0
        self._detector = Detector() if options.spikes else None
        for name in ("_begin", "_returned", "_raised"):  # the caller may be compiled
            setattr(self, name, adapter.uncompiled(getattr(self, name)))

    @property
    def findings(self) -> list[Finding]:
        """One for each origin. Its `count` says how often it was found."""
        return self._log.findings

    @property
    def counts(self) -> dict[str, int]:
        """How many steps were skipped so far, and how many had a spike."""
        return {"skipped_steps": self._window.skipped_steps, "spikes": self._spikes}

    @property
    def step(self) -> int:
        """The number of the step that the next call belongs to. Set it when a run is resumed."""
        self._window.advance()
        return self._window.step

    @step.setter
    def step(self, number: int) -> None:
        self._window.advance()
        self._window.step = number

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        start = self._begin(args, kwargs)
        try:
            result = self._function(*args, **kwargs)
        except BaseException as error:
            self._raised(error, *start)
            raise
        self._returned(result, *start)
        return result

    def replay(self, path: str | os.PathLike[str], /, **arguments: Any) -> Finding | None:
        """Run a saved step under the guard, and return its finding, or None if it is now clean.

        The model keeps its own weights. `arguments` take the place of saved ones, by name.
        """
        adapter = self._adapter
        step = saved.load(Path(path), adapter, arguments)
        if step.baseline is not None:
            spike = SpikeReplay(self._function, adapter, step.step, step.baseline)
            with step.loaded_into(adapter):
                finding = spike.check(step.inputs, self._share_of(step.inputs))
            if spike.is_finite:
                return finding and self._log.count(finding)
        replay = Replay(self._function, adapter, step.step, step.last_clean_step, step.blames)
        with step.loaded_into(adapter):
            replay.run(step.inputs)
        if replay.error is not None and replay.finding is None:
            raise replay.error
        outcomes = adapter.ranks.gather((replay.finding, replay.fault))
        finding = best([finding for finding, _ in outcomes])
        if finding is None and (faults := [fault for _, fault in outcomes if fault]):
            raise CannotCheck(f"watch: the replay could not be checked. {faults[0]}")
        return finding and self._log.count(finding)

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Inputs, Snapshot]:
        self.skipped = False
        self._window.advance()
        start = Inputs(args, kwargs).copy(self._adapter), Snapshot.now(self._adapter)
        self._window.call_begins()
        return start

    def _returned(self, result: object, inputs: Inputs, before: Snapshot) -> None:
        self._ended(before)
        loss = loss_in(result, self._adapter.tensors)
        levels = self._measure(loss, inputs)
        is_bad = levels is None if self._detector else self._checker.any_bad(loss)
        if is_bad and (finding := self._diagnose(loss, inputs, before)):
            self._react(finding)
        elif self._detector and levels:
            self._judge(self._detector, levels, inputs, before)
        if self._window.is_skipped:
            self._window.skip()
            self.skipped = True

    def _share_of(self, inputs: Inputs) -> Number:
        return 1.0 if self._share is None else self._share(*inputs.args, **inputs.kwargs)

    def _measure(self, loss: Loss, inputs: Inputs) -> Levels | None:
        if self._detector is None:
            return None
        if self._window.calls == 1:
            self._detector.step_begins()
        share, earlier = self._share_of(inputs), self._detector.earlier
        return measure(self._adapter, self._checker, loss, share, earlier)

    def _judge(self, detector: Detector, levels: Levels, inputs: Inputs, before: Snapshot) -> None:
        """Report a spike, if the call is one. It never raises, whatever `on_harm` is."""
        adapter, window = self._adapter, self._window
        if window.is_bad or window.has_overflowed:  # the gradients are not this window's sum
            return
        if (baseline := detector.judge(levels, window.calls - 1)) is None:
            return
        self._spikes += 1
        with preserving_state(adapter):
            before.restore(adapter)
            spike = SpikeReplay(self._function, adapter, window.step, baseline)
            finding = spike.explain(inputs, levels)
        skips = self._options.spikes == "skip"
        finding.remarks.append(_OUTCOMES["skip" if skips else "warn"])
        call = Replay(self._function, adapter, window.step, window.last_clean_step, {})
        self._save(call, inputs, before, finding, baseline)
        if skips:
            window.is_bad = True
            window.skip()
        self._log.report(finding)

    def _raised(self, error: BaseException, inputs: Inputs, before: Snapshot) -> None:
        """The error is raised as it is. If a bad value caused it, the report becomes its note."""
        self._ended(before)
        if self._adapter.ranks.size > 1 or not _ABOUT_A_VALUE.search(str(error)):
            return
        replay = self._replay(inputs, before, self._bad_weights())
        if replay.finding is not None and replay.error is not None:
            self._save(replay, inputs, before, replay.finding)
            self._window.is_bad = True
            self._window.abandon()
            error.add_note(f"\n{self._log.report(replay.finding, raises=True)}")

    def _ended(self, before: Snapshot) -> None:
        self._window.call_ended(before.buffers)
        if self._initially_bad is None:  # not sooner: a lazy model has no weights yet
            parameters = self._adapter.parameters()
            self._initially_bad = set(self._checker.kinds_by_name(parameters))
            for hook in self._window.hooks:
                hook.track_versions(list(parameters.values()))

    def _bad_weights(self) -> dict[str, int]:
        """A weight that has held only -Inf from the start is a mask, and is left out."""
        found = self._checker.kinds_by_name(self._adapter.parameters())
        return {
            name: kinds for name, kinds in found.items() if kinds != NEG_INF or self._went_bad(name)
        }

    def _went_bad(self, name: str) -> bool:
        return self._initially_bad is not None and name not in self._initially_bad

    def _diagnose(self, loss: Loss, inputs: Inputs, before: Snapshot) -> Finding | None:
        """The finding, or None for a false alarm. All ranks call this, and get the same."""
        ranks, window = self._adapter.ranks, self._window
        own, bad_weights = self._checker.bad_values(loss, before.buffers), self._bad_weights()
        is_known = self._warned_of and (
            self._warned_of.harm.spoiled or any(map(self._went_bad, bad_weights))
        )
        statuses = ranks.gather(RankStatus(ranks.rank, own, bool(is_known and bad_weights)))
        seen = [status.bad for status in statuses]
        if not any(seen):
            return None
        if self._warned_of and any(status.is_spoiled for status in statuses):
            return self._warned_of  # every step will be bad now, so a replay would tell nothing
        scale = self._adapter.loss_scale() or 1
        only_gradients = not any(one.loss or one.buffers for one in seen)
        may_be_overflow = scale > 1 and only_gradients
        if may_be_overflow and window.has_overflowed:
            return None

        replay = self._replay(inputs, before, bad_weights)
        outcomes = ranks.gather(
            (replay.finding, replay.wrote_buffers or not own.buffers, replay.fault)
        )
        finding = best([finding for finding, _, _ in outcomes])
        fault = next((fault for _, _, fault in outcomes if fault), "")
        if finding is None and may_be_overflow:  # the replay had no loss scale, and was clean
            window.overflowed(scale)
            return None
        if finding is None and only_gradients and window.is_bad:  # an earlier call spoiled them
            return None
        if finding is None:
            only_buffers = not any(one.loss or one.gradients for one in seen)
            if only_buffers and all(repeated for _, repeated, _ in outcomes):  # written on purpose
                self._checker.accept(own.buffers)
                return None
            finding = not_reproduced(replay, statuses, fault)
        finding.remarks.append(_OUTCOMES[self._options.on_harm])
        self._save(replay, inputs, before, finding)
        return finding

    def _replay(self, inputs: Inputs, before: Snapshot, bad_weights: dict[str, int]) -> Replay:
        adapter, window = self._adapter, self._window
        applied = window.step - 1 if window.last_clean_step is None else window.last_clean_step
        with preserving_state(adapter):
            blames = {
                name: weights.blame(adapter, name, kinds, applied, not self._went_bad(name))
                for name, kinds in bad_weights.items()
            }
            last_clean = None if blames else window.last_clean_step
            replay = Replay(self._function, adapter, window.step, last_clean, blames)
            before.restore(adapter)
            replay.run(inputs)
        if replay.fault:
            logger.error("The replay of step %d is incomplete. %s", replay.step, replay.fault)
        if blames and replay.finding:
            replay.finding.harm = replace(replay.finding.harm, spoiled=list(blames))
        return replay

    def _save(
        self,
        replay: Replay,
        inputs: Inputs,
        before: Snapshot,
        finding: Finding,
        baseline: Baseline | None = None,
    ) -> None:
        if self._options.save_to is None:
            return
        folder = Path(self._options.save_to)
        try:
            path = saved.save(folder, self._options.keep, replay, inputs, before, finding, baseline)
        except Exception as error:  # a failed save must not end the training run
            cause = words.printable(str(error))
            logger.warning("Step %d could not be saved in %s: %s", replay.step, folder, cause)
        else:
            finding.remarks.append(f"Saved for replay: {path}")

    def _react(self, finding: Finding) -> None:
        options, window = self._options, self._window
        window.is_bad = True
        if options.on_harm == "warn":
            self._warned_of = finding
            if scale := self._adapter.loss_scale():
                window.overflowed(scale)
            self._log.report(finding)
            return
        window.skips_in_a_row += 1
        if options.on_harm == "skip" and window.skips_in_a_row <= options.max_skips:
            window.skip()
            self._log.report(finding)
            return
        if options.on_harm == "skip":
            summary = f"Training has stalled on {window.skips_in_a_row} bad batches in a row"
            finding.harm = replace(finding.harm, rule="stall", summary=summary)
        window.abandon()
        finding = self._log.report(finding, raises=True)
        raise NonFiniteError(str(finding), finding)
