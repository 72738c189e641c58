"""The keys of a JSON report, for writing and reading. docs/reports.md explains each.

Users keep these files, so never rename or remove a key. If you rename an attribute, keep its key
and write `key=in_attribute("new_name", ...)`. An attribute that you add needs a default.
"""

from __future__ import annotations

from typing import Any

from finitely._report import (
    audits,
    checked,
    comparison,
    environment,
    finding,
    headroom,
    precision,
    report,
    scan,
)
from finitely._report.json_types import (
    BOOLEAN,
    INTEGER,
    NUMBER,
    TEXT,
    JsonType,
    dict_of,
    if_set,
    in_attribute,
    list_of,
    one_of,
    optional,
    record,
)

FORMAT = 1

_TEXTS = list_of(TEXT)
_INDICES = list_of(INTEGER, tuple)

PLACE = record(finding.Place, file=TEXT, line=INTEGER, source=TEXT, function=if_set(TEXT))
FIX = record(finding.Fix, advice=TEXT, old=TEXT, new=TEXT)
_MAP = record(
    finding.Map,
    shape=_INDICES,
    dtype=TEXT,
    cell_rows=INTEGER,
    cell_columns=INTEGER,
    cells=list_of(TEXT, tuple),
)
ORIGIN = record(
    finding.Origin,
    file=TEXT,
    line=INTEGER,
    op=TEXT,
    phase=TEXT,
    module=TEXT,
    step=INTEGER,
    rank=INTEGER,
    source=TEXT,
    model=TEXT,
    inner=optional(PLACE),
    nature=TEXT,
    values=TEXT,
    cause=TEXT,
    reason=TEXT,
    map=optional(_MAP),
    argument=TEXT,
    stack=if_set(list_of(PLACE, tuple)),
    iteration=if_set(optional(INTEGER)),
    operands=if_set(list_of(TEXT, tuple)),
    samples=if_set(_INDICES),
    batch_samples=if_set(_INDICES),
)
_HARM = record(
    finding.Harm,
    rule=TEXT,
    summary=TEXT,
    op=TEXT,
    file=TEXT,
    line=INTEGER,
    step=INTEGER,
    detail=TEXT,
    spoiled=_TEXTS,
    bad_gradients=_TEXTS,
    parameter_count=INTEGER,
    last_clean_step=optional(INTEGER),
    trainable_count=if_set(optional(INTEGER)),
    inner=if_set(optional(PLACE)),
    error=if_set(optional(NUMBER)),
)
_LINK = record(
    finding.Link,
    event=TEXT,
    op=TEXT,
    file=TEXT,
    line=INTEGER,
    step=INTEGER,
    detail=TEXT,
    inner=if_set(optional(PLACE)),
)
_GROWTH = record(
    finding.Growth, step=INTEGER, loss=NUMBER, weight=optional(NUMBER), gradient=optional(NUMBER)
)
_SIDE = record(finding.Side, record=TEXT, op=TEXT, place=PLACE, inner=optional(PLACE))
_FINDING = record(
    finding.Finding,
    origin=ORIGIN,
    harm=_HARM,
    chain=list_of(_LINK),
    parents=list_of(ORIGIN),
    divergence=list_of(_GROWTH),
    fix=optional(FIX),
    remarks=_TEXTS,
    counts_steps=BOOLEAN,
    count=INTEGER,
    excerpt=optional(record(finding.Excerpt, first=INTEGER, lines=_TEXTS)),
    ranks=list_of(INTEGER),
    sides=if_set(list_of(_SIDE)),
)
_CHECKED = record(
    checked.Checked,
    ops=INTEGER,
    processes=INTEGER,
    steps=INTEGER,
    complete=BOOLEAN,
    not_seen=_TEXTS,
    faults=_TEXTS,
    unshadowed=if_set(dict_of(INTEGER)),
)
ENVIRONMENT = record(
    environment.Environment,
    command=TEXT,
    python=TEXT,
    finitely=TEXT,
    numpy=TEXT,
    torch=TEXT,
    paddle=TEXT,
    device=TEXT,
)

_EXTREMES = record(
    headroom.Extremes,
    largest=NUMBER,
    smallest=NUMBER,
    op=TEXT,
    step=INTEGER,
    largest_by_step=list_of(optional(NUMBER)),
    smallest_by_step=list_of(optional(NUMBER)),
)
_MODULE_RANGE = record(
    headroom.ModuleRange,
    model=TEXT,
    module=TEXT,
    kind=TEXT,
    dtype=TEXT,
    is_leaf=BOOLEAN,
    activations=optional(_EXTREMES),
    gradients=optional(_EXTREMES),
    weights=optional(_EXTREMES),
    large_input=optional(NUMBER),
    flushed=optional(NUMBER),
    flushed_when_scaled=optional(NUMBER),
    keep=TEXT,
)
_HEADROOM = record(
    headroom.Headroom,
    first_step=INTEGER,
    last_step=INTEGER,
    steps_per_point=INTEGER,
    modules=list_of(_MODULE_RANGE),
    loss_scale=optional(NUMBER),
    keep_in_float32=_TEXTS,
    flushed=optional(NUMBER),
    flushed_when_scaled=optional(NUMBER),
    notes=_TEXTS,
)
_MODULE_ERROR = record(
    precision.ModuleError,
    name=TEXT,
    kind=TEXT,
    dtype=TEXT,
    output=optional(NUMBER),
    gradient=optional(NUMBER),
)
_PRECISION = record(precision.Precision, modules=list_of(_MODULE_ERROR))
_RECORDED = record(
    comparison.Recorded, name=TEXT, results=INTEGER, unpaired=INTEGER, environment=ENVIRONMENT
)
_COMPARISON = record(
    comparison.Comparison,
    verdict=one_of("identical", "rounding", "differs", "incomplete"),
    a=_RECORDED,
    b=_RECORDED,
    summary=_TEXTS,
    error=optional(NUMBER),
    errors=list_of(NUMBER),
    results_per_point=INTEGER,
    parted_at=optional(INTEGER),
)

_TENSOR_FINDING = record(
    scan.TensorFinding,
    kind=one_of("damage", "mask", "marker", "overflow", "flush"),
    checkpoint=TEXT,
    file=TEXT,
    key=TEXT,
    dtype=TEXT,
    shape=_INDICES,
    values=TEXT,
    nan=INTEGER,
    pos_inf=INTEGER,
    neg_inf=INTEGER,
    lost=INTEGER,
    share=NUMBER,
    first=optional(_INDICES),
    map=optional(_MAP),
)
_FILE = record(
    scan.File,
    path=TEXT,
    state=one_of("read", "skipped", "unreadable"),
    tensors=INTEGER,
    size=INTEGER,
    problem=TEXT,
)
_CHECKPOINT = record(
    scan.Checkpoint,
    path=TEXT,
    state=one_of("clean", "damaged", "unreadable", "skipped"),
    files=list_of(_FILE),
    series=TEXT,
)
_SCAN = record(
    scan.Scan,
    checkpoints=list_of(_CHECKPOINT),
    remarks=in_attribute("harmless", list_of(_TENSOR_FINDING)),
    last_clean=_TEXTS,
    cast=TEXT,
)

_AUDIT_FINDING = record(
    audits.AuditFinding,
    kind=TEXT,
    summary=TEXT,
    case=TEXT,
    dtype=TEXT,
    shape=list_of(INTEGER),
    device=TEXT,
    threshold=optional(NUMBER),
    count=INTEGER,
    dtypes=_TEXTS,
    reproduction=TEXT,
)
_AUDIT = record(
    report.Audit,
    function=TEXT,
    like=TEXT,
    cases=INTEGER,
    not_covered=list_of(record(audits.Gap, what=TEXT, count=INTEGER, reason=TEXT)),
)


def _report(scan: object, audit: object) -> JsonType:
    kind = _TENSOR_FINDING if scan else _AUDIT_FINDING if audit else _FINDING
    return record(
        report.Report,
        subject=TEXT,
        notes=_TEXTS,
        findings=list_of(kind),
        shown=optional(list_of(_FINDING)),
        headroom=optional(_HEADROOM),
        precision=optional(_PRECISION),
        comparison=optional(_COMPARISON),
        scan=optional(_SCAN),
        audit=optional(_AUDIT),
        checked=optional(_CHECKED),
        environment=optional(ENVIRONMENT),
    )


def report_to_json(value: report.Report) -> dict[str, Any]:
    sections = _report(value.scan, value.audit).write(value)
    return {"format": FORMAT, **{key: item for key, item in sections.items() if item is not None}}


def report_from_json(value: dict[str, Any]) -> report.Report:
    """Raises `Mismatch`."""
    result: report.Report = _report(value.get("scan"), value.get("audit")).read(value, "")
    return result


def finding_to_json(value: finding.Finding) -> dict[str, Any]:
    result: dict[str, Any] = _FINDING.write(value)
    return result


def finding_from_json(value: object) -> finding.Finding:
    """Raises `Mismatch`."""
    result: finding.Finding = _FINDING.read(value, "finding")
    return result
