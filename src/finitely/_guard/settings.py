"""The options of a guard."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from finitely._guard.context import OpContext, Scope
from finitely._report import words


@dataclass(frozen=True)
class Settings:
    on_harm: str = "raise"
    strict: bool = False
    steps: range | None = None
    ops: Sequence[str] | None = None
    modules: Sequence[str] | None = None
    ignore: Sequence[str] | None = None
    deferred: bool | None = None
    headroom: bool = False
    check_inputs: bool = False
    headroom_on_devices: bool = True  # there it costs about ten kernels for each op
    precision: bool = False
    record: Path | None = None
    pdb: bool = False
    reproduce: Path | None = None
    visit_file: Path | None = None  # with either of those: a lock that all processes share

    def __post_init__(self) -> None:
        if self.on_harm not in ("raise", "warn"):
            raise ValueError(f"guard: on_harm must be 'raise' or 'warn', got {self.on_harm!r}")
        if not isinstance(self.steps, range | None):
            raise TypeError(
                f"guard: steps must be a range, such as range(100, 200), got {self.steps!r}"
            )
        for option in ("ops", "modules", "ignore"):
            patterns = getattr(self, option)
            if patterns is not None and not (
                isinstance(patterns, list | tuple | set)
                and all(isinstance(p, str) for p in patterns)
            ):
                raise TypeError(
                    f"guard: {option} must be a list of glob patterns, got {patterns!r}"
                )

    @property
    def needs_every_op(self) -> bool:
        """Whether it is not enough to see the results of a compiled region."""
        return self.strict or self.check_inputs or (self.headroom and self.headroom_on_devices)

    @property
    def keeps_scenes(self) -> bool:
        return self.visit_file is not None

    def chooses_module(self, scope: Scope | None) -> bool:
        return self.modules is None or _matches(list(_module_names(scope)), self.modules)

    def chooses(self, at: OpContext, op_prefix: str) -> bool:
        """Whether `ops`, `modules` and `ignore` allow a report of a value born here."""
        if self.ops is None and self.modules is None and not self.ignore:
            return True
        name = words.familiar(at.op)
        ops = [at.op, name, name.removeprefix("foreach_").rstrip("_"), op_prefix + at.op]
        modules = list(_module_names(at.scope))
        place = at.site.place()
        file = os.path.basename(place.file)
        return (
            (self.ops is None or _matches(ops, self.ops))
            and self.chooses_module(at.scope)
            and not _matches([*ops, *modules, file, f"{file}:{place.line}"], self.ignore or ())
        )


def _module_names(scope: Scope | None) -> Iterator[str]:
    while scope is not None:
        yield scope.kind
        path = scope.path
        while path:  # a ModuleList is never called, but a pattern can name it
            yield from (path, f"{scope.model}.{path}")
            path = path.rpartition(".")[0]
        yield scope.model
        scope = scope.outer


def _matches(names: Sequence[str], patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)
