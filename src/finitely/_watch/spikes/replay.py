"""Runs a call that spiked again, with hooks and without the guard."""

from __future__ import annotations

from dataclasses import dataclass

from finitely._core.patching import Function
from finitely._report.finding import Finding
from finitely._watch.adapter import Adapter, Number
from finitely._watch.replay import name_of
from finitely._watch.snapshots import Inputs
from finitely._watch.spikes.findings import RankPart, spike_finding
from finitely._watch.spikes.levels import Levels, by_module, measure
from finitely._watch.spikes.ranges import Baseline
from finitely._watch.spikes.samples import SampleMeter
from finitely._watch.symptoms import Checker, Loss, loss_in


@dataclass
class SpikeReplay:
    """The caller must restore the buffers and the random state first. All ranks take part."""

    function: Function
    adapter: Adapter
    step: int
    baseline: Baseline
    is_finite: bool = True

    def explain(self, inputs: Inputs, levels: Levels) -> Finding:
        """The finding for a call that has just had these levels."""
        meter, error = SampleMeter(self.adapter, inputs), ""
        try:
            with self.adapter.replaying():
                self._run(inputs, meter)
        except Exception as raised:  # a spike must not end the run
            error = f"{type(raised).__name__}: {raised}"
        return self._finding(levels, meter, error)

    def check(self, inputs: Inputs, share: Number) -> Finding | None:
        """The finding for a saved call, if it still exceeds its baseline and is finite."""
        adapter, meter = self.adapter, SampleMeter(self.adapter, inputs)
        with adapter.replaying():
            loss = self._run(inputs, meter)
            earlier = self.baseline.earlier_calls * float(share)
            earlier = sum(adapter.ranks.gather(earlier)) / adapter.ranks.size
            levels = measure(adapter, Checker(adapter), loss, share, earlier, with_buffers=False)
        self.is_finite = levels is not None
        if levels is None or not self.baseline.is_exceeded_by(levels):
            return None
        return self._finding(levels, meter, "")

    def _run(self, inputs: Inputs, meter: SampleMeter) -> Loss:
        inputs = inputs.copy(self.adapter)
        with meter.measuring():
            return loss_in(self.function(*inputs.args, **inputs.kwargs), self.adapter.tensors)

    def _finding(self, levels: Levels, meter: SampleMeter, error: str) -> Finding:
        ranks, baseline = self.adapter.ranks, self.baseline
        culprits = meter.culprits(
            levels.loss * levels.share if baseline.loss_jumped(levels) else None
        )
        parts = ranks.gather(
            RankPart(ranks.rank, culprits, by_module(levels), baseline.modules, error)
        )
        return spike_finding(name_of(self.function), self.step, levels, baseline, parts)
