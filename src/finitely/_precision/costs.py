"""The mean error of each module's output and gradients."""

from __future__ import annotations

from dataclasses import dataclass, field

from finitely._core.limits import LIMITS
from finitely._guard.context import Scope
from finitely._report.precision import ModuleError

MAX_MODULES = 1 << 14


@dataclass
class _Mean:
    total: float = 0.0
    count: int = 0

    def add(self, error: float) -> None:
        self.total += error
        self.count += 1

    def value(self) -> float:
        return self.total / self.count


@dataclass
class _Row:
    kind: str
    dtype: str
    output: _Mean = field(default_factory=_Mean)


class Costs:
    def __init__(self) -> None:
        self._rows: dict[str, _Row] = {}
        self._gradients: dict[str, dict[str, _Mean]] = {}  # by module, and then by parameter

    def returned(self, scope: Scope, dtype: str, error: float) -> None:
        name = scope.name
        if name in self._rows or len(self._rows) < MAX_MODULES:
            row = self._rows.setdefault(name, _Row(scope.kind, dtype))
            row.dtype = min(row.dtype, dtype, key=lambda one: LIMITS[one].bits)
            row.output.add(error)

    def applied(self, scope: Scope, parameter: str, error: float) -> None:
        self._gradients.setdefault(scope.name, {}).setdefault(parameter, _Mean()).add(error)

    def modules(self) -> list[ModuleError]:
        return [
            ModuleError(
                name,
                row.kind,
                row.dtype,
                row.output.value(),
                max(map(_Mean.value, self._gradients.get(name, {}).values()), default=None),
            )
            for name, row in self._rows.items()
        ]
