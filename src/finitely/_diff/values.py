"""What a record says of a run: a list of values, each made from earlier ones."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from finitely._diff.sketches import Sketches
from finitely._report.environment import Environment
from finitely._report.finding import Place

# How a value came about. These words are part of the stored format.
OP = "op"
RANDOM = "random"  # an op that draws random numbers
COPY = "copy"  # the same values in the same order: a cast, a clone or a reshape
VIEW = "view"  # some of the values, or all in another order
RECEIVED = "received"  # from other ranks
INPUT = "input"  # from a data loader, a file, NumPy or Python, or from before the recording
OUTSIDE = "outside"  # from ops that were not recorded
WEIGHT = "weight"  # a parameter or a buffer, as it is first used since it was written
STATE = "state"  # of an optimizer, from the old state and the gradient
UPDATE = "update"  # a parameter, from its old value, its gradient and the new state
# A mark says what became of its first source. No value is made from a mark.
RETURNED = "returned"  # by a module
READ = "read"  # by Python, or saved
GRADIENT = "gradient"  # of the second source, when a backward pass has ended
KEPT = "kept"  # it was never used, and is still there when the recording ends
MARKS = RETURNED, READ, GRADIENT, KEPT
KINDS = OP, RANDOM, COPY, VIEW, RECEIVED, INPUT, OUTSIDE, WEIGHT, STATE, UPDATE, *MARKS

NO_SKETCH = -1


@dataclass(frozen=True)
class Call:
    kind: str
    op: str
    family: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)  # those that are no tensors
    name: str = ""  # of a parameter, or of an optimizer's state
    position: int = 0  # among the op's results
    computes_in: str = ""  # "tf32", if the op may round its operands to that


@dataclass(frozen=True)
class Context:
    """In a backward pass, all but `phase` is of the forward call."""

    phase: str
    forward_op: str = ""
    model: str = ""
    module: str = ""
    place: Place = field(default_factory=Place)
    inner: Place | None = None
    stack: tuple[Place, ...] = ()


class Value(NamedTuple):
    call: Call
    context: Context
    step: int
    dtype: str
    shape: tuple[int, ...]
    sources: tuple[int, ...]
    sketch: int  # an index into `Process.sketches`


@dataclass
class Status:
    """What is known of a process. Each chunk of its file brings this up to date."""

    framework: str = ""
    environment: Environment = field(default_factory=Environment)
    rank: int = 0
    counts_steps: bool = False
    is_finished: bool = False
    is_complete: bool = True
    not_seen: list[str] = field(default_factory=list)


class Process(NamedTuple):
    status: Status
    values: list[Value]
    sketches: Sketches
