"""Gradient accumulation: finds which calls belong to one optimizer step, and skips them all."""

from __future__ import annotations

import weakref

from finitely._watch.adapter import Adapter, SavedBuffers
from finitely._watch.marker import Marker
from finitely._watch.step_hooks import step_hook_of

# A skipped window with more calls than this, and than twice the longest so far, is an error.
_MAX_SKIPPED_CALLS = 256


class AccumulationWindow:
    """The calls whose gradients go into one optimizer step.

    A window ends with a step, or when the script clears the gradients without taking one. A skip
    zeroes the gradients, which would hide such a clearing, so it leaves a `Marker` in them.
    """

    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.tensors = adapter, adapter.tensors
        self.hooks = [step_hook_of(optimizer, adapter) for optimizer in adapter.optimizers]
        self.step = 0
        self.last_clean_step: int | None = None
        self.skips_in_a_row = 0
        self.skipped_steps = 0
        self.calls = 0  # that have ended, in this window
        self.is_skipped = False
        self.is_bad = False
        self._steps_seen = [hook.steps for hook in self.hooks]
        self._buffers: SavedBuffers | None = None  # from before the window's first call
        self._longest = 0
        self._marker: Marker | None = None
        self._overflowed_at: float | None = None
        self._is_abandoned = False

    def advance(self) -> None:
        """Begin a new window if the last one has ended."""
        counts = [hook.steps for hook in self.hooks]
        steps = max(now - seen for now, seen in zip(counts, self._steps_seen, strict=True))
        self._steps_seen = counts
        if steps:
            self._longest = max(self._longest, self.calls)
            if not self.is_bad and not self.has_overflowed:
                self.skips_in_a_row, self.last_clean_step = 0, self.step + steps - 1
            self._end(steps)
        elif self._is_abandoned or self._has_ended_without_a_step():
            self._end(int(self.is_bad or self.has_overflowed))
        elif self.is_skipped and self.calls > max(_MAX_SKIPPED_CALLS, 2 * self._longest):
            raise RuntimeError(
                f"watch: {self.calls} calls were dropped as one accumulation window; after a "
                "skip, call optimizer.step() or optimizer.zero_grad() as usual"
            )

    def call_begins(self) -> None:
        if self._marker is not None:
            self._marker.call_begins()
        for hook in self.hooks:
            hook.call_begins()

    def call_ended(self, buffers_before: SavedBuffers) -> None:
        for hook in self.hooks:
            hook.in_watched_call = False
        if self._marker is not None and not self._marker.survived_call():
            self._end(1)  # the function itself cleared the gradients
        self._buffers = self._buffers or buffers_before
        self.calls += 1

    def skip(self) -> None:
        """Undo the window so far. Gradients become zero, since a scaler fails if all are None."""
        self.skipped_steps += not self.is_skipped
        self.is_skipped = True
        for hook in self.hooks:
            hook.skips_next, hook.after_skip = True, weakref.WeakMethod(self._remove_marker)
        if self._buffers is not None:
            self._buffers.restore()
        for gradient in self.adapter.gradients().values():
            self.tensors.zero(gradient)
        self._marker = Marker.place(self.adapter)

    def abandon(self) -> None:
        """An error leaves the script's loop, so the next call begins a window."""
        self.skip()
        self._remove_marker()
        self._is_abandoned = True

    def overflowed(self, scale: float) -> None:
        """The scaler will skip this step by itself, and then lower its scale."""
        self._overflowed_at = scale

    @property
    def has_overflowed(self) -> bool:
        return self._overflowed_at is not None

    def _has_ended_without_a_step(self) -> bool:
        if self.has_overflowed and self._overflowed_at != self.adapter.loss_scale():
            return True
        return self._marker.is_gone() if self._marker else not self.adapter.gradients()

    def _remove_marker(self) -> None:
        if self._marker is not None:
            self._marker.remove()
            self._marker = None

    def _end(self, steps: int) -> None:
        if self.is_skipped:
            for hook in self.hooks:
                hook.skips_next = False
        self.step += steps
        self.is_skipped = self.is_bad = self._is_abandoned = False
        self._buffers = self._marker = self._overflowed_at = None
        self.calls = 0
