"""The run behind `finitely.record`."""

from __future__ import annotations

import warnings

from finitely._diff.files import files_of
from finitely._guard.run import GuardedRun


class RecordedRun(GuardedRun):
    def finish(self, error: BaseException | None) -> None:
        super().finish(error)
        if error is None and (path := self.settings.record) and not files_of(path):
            warnings.warn(f"No op was recorded, so there is no {path.name}.", stacklevel=4)
