"""Other checks that follow the guard's events, as `--precision` and `--record` do."""

from __future__ import annotations

from collections.abc import Callable

from finitely._guard.context import Batch, Scope
from finitely._guard.framework import Tensor
from finitely._guard.phases import Update


class Listener:
    """Its front end shows it each op. It gets the other events here, with all hooks off."""

    def read(self, nest: object, way: str) -> None:
        """The script reads tensors by `tolist`, `numpy` or `print`, or is about to `save` them."""

    def module_returned(self, scope: Scope, outputs: object) -> None: ...

    def arrived(self, op: str, nest: object, batch: Batch | None = None) -> None:
        """Values have come from outside the framework, or from a data loader."""

    def sending(self, op: str, nest: object) -> None:
        """A collective is about to send these."""

    def received(self, op: str, nest: object) -> None:
        """A collective has started to fill these."""

    def kernel_ran(self, name: str, given: object, written: object) -> None:
        """A kernel has run that is no op of the framework's."""

    def region_ran(self, given: object, written: object) -> None:
        """Compiled code has run, or a graph has been replayed. `written` is None if not known."""

    def backward_ended(self, leaves: Callable[[], list[Tensor]]) -> None:
        """A pass has accumulated gradients into `leaves()`."""

    def update_begins(self, update: Update) -> None: ...

    def update_ended(self, update: Update) -> None: ...

    def paused(self) -> None:
        """Ops will go unseen for a while."""

    def release_memory(self) -> bool:
        """The script has run out of memory. Returns whether this freed any."""
        return False

    def finish(self, error: BaseException | None) -> None:
        """The guarded code has ended. `error` is None if it did so normally."""

    def stopped(self) -> None:
        """Checking is over. `finish` has not been called if harm or Ctrl-C stopped the code."""

    def forked(self) -> None:
        """This is now a forked child. It must not call the device."""

    def abandon(self) -> object:
        """In a forked child: drop all references to device tensors, and return the tensors."""
