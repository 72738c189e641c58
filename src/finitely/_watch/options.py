"""The options of `watch` that are the same in every framework."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

from finitely._report.finding import Finding


@dataclass(frozen=True)
class Options:
    on_harm: str = "raise"
    save_to: str | os.PathLike[str] | None = None
    keep: int = 3
    max_skips: int = 50
    on_finding: Callable[[Finding], object] | None = None
    spikes: str | None = None

    def __post_init__(self) -> None:
        if self.on_harm not in ("raise", "warn", "skip"):
            raise ValueError(
                f"watch: on_harm must be 'raise', 'warn' or 'skip', got {self.on_harm!r}"
            )
        if self.spikes not in (None, "warn", "skip"):
            raise ValueError(f"watch: spikes must be 'warn', 'skip' or None, got {self.spikes!r}")
        for name, count in (("keep", self.keep), ("max_skips", self.max_skips)):
            if type(count) is not int or count < 1:
                raise ValueError(f"watch: {name} must be an integer of at least 1, got {count!r}")
        if not isinstance(self.save_to, str | os.PathLike | None):
            raise TypeError(f"watch: save_to must be the path of a folder, got {self.save_to!r}")
        if self.save_to is not None and os.path.isfile(self.save_to):
            raise ValueError(
                f"watch: save_to must be a folder, and {str(self.save_to)!r} is a file"
            )
        if not (self.on_finding is None or callable(self.on_finding)):
            raise TypeError(f"watch: on_finding must be callable, got {self.on_finding!r}")
