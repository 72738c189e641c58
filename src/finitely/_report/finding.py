"""A finding: where a harmful value was born, how it travelled, and what it did."""

from dataclasses import dataclass, field
from typing import Any

from finitely._report.renderers import renderer


@dataclass(frozen=True)
class Place:
    file: str = ""
    line: int = 0
    source: str = ""
    function: str = ""


@dataclass(frozen=True)
class Map:
    """A tensor as a small grid, last axis across. A cell is `n` (NaN), `i` (Inf) or `.`."""

    shape: tuple[int, ...]
    dtype: str
    cell_rows: int
    cell_columns: int
    cells: tuple[str, ...]


@dataclass(frozen=True)
class Excerpt:
    """Lines of source, from line `first` on."""

    first: int
    lines: list[str]


@dataclass(frozen=True)
class Origin:
    """The op that made a non-finite value, or lost digits. For a backward op, its forward call."""

    file: str
    line: int
    op: str
    phase: str
    module: str
    step: int
    rank: int
    source: str = ""
    model: str = ""  # the user's name for the outermost module
    inner: Place | None = None  # the library line, or a line of a hand-written backward
    # Or "written", "input", "uninitialised", "unseen", "received", "unrepeated", "rounded",
    # "differs" or "spiked".
    nature: str = "computed"
    values: str = ""
    cause: str = ""
    reason: str = ""
    map: Map | None = field(default=None, repr=False)
    argument: str = ""  # the watched function's argument that brought the value, if one did
    stack: tuple[Place, ...] = field(default=(), repr=False)  # the outermost frame first
    iteration: int | None = None  # of the loop around it, from 0
    operands: tuple[str, ...] = ()  # sentences on where the operands at fault came from
    samples: tuple[int, ...] = ()  # indices in the dataset
    batch_samples: tuple[int, ...] = ()  # of a spike: indices in the batch, the largest first


@dataclass(frozen=True)
class Link:
    """One event on the way from birth to harm."""

    event: str
    op: str
    file: str
    line: int
    step: int
    detail: str
    inner: Place | None = None  # the library line beneath


@dataclass(frozen=True)
class Harm:
    rule: str  # docs/reports.md lists them
    summary: str
    op: str
    file: str
    line: int
    step: int
    detail: str = ""
    spoiled: list[str] = field(default_factory=list)
    bad_gradients: list[str] = field(default_factory=list)
    parameter_count: int = 0
    last_clean_step: int | None = None
    trainable_count: int | None = None  # of the parameters
    inner: Place | None = None
    error: float | None = None  # relative, in a finding of `precision` or `diff`


@dataclass(frozen=True)
class Fix:
    """A sentence of advice. If there is a fix in code, `new` replaces `old`."""

    advice: str
    old: str = ""
    new: str = ""


@dataclass(frozen=True)
class Growth:
    """Magnitudes at one step of a run that diverged."""

    step: int
    loss: float
    weight: float | None = None
    gradient: float | None = None


@dataclass(frozen=True)
class Side:
    """A line of one of two runs, where they part."""

    record: str
    op: str
    place: Place
    inner: Place | None = None


@dataclass
class Finding:
    """A value that did harm. `str()` gives the report; docs/reports.md explains each field."""

    origin: Origin
    harm: Harm
    chain: list[Link] = field(default_factory=list)
    parents: list[Origin] = field(default_factory=list)  # other bad values that had a part
    divergence: list[Growth] = field(default_factory=list)
    fix: Fix | None = None
    remarks: list[str] = field(default_factory=list)
    counts_steps: bool = True  # false in a program without an optimizer
    count: int = 1
    excerpt: Excerpt | None = field(default=None, repr=False)
    ranks: list[int] = field(default_factory=list)  # the ranks of birth, in a distributed job
    sides: list[Side] = field(default_factory=list)  # in a finding of `diff`

    def __str__(self) -> str:
        return str(renderer("text.findings").render(self))

    def _repr_html_(self) -> str:
        return str(renderer("page").fragment(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
