"""A finding of the guard: its birth, its source, and its way to harm."""

from __future__ import annotations

from finitely._report import words
from finitely._report.finding import Finding, Fix, Link, Origin
from finitely._report.page import charts, maps
from finitely._report.page.markup import Content, Markup, card, joined, tag
from finitely._report.text import findings as text


def article(finding: Finding, magnitudes: Content = None) -> Markup:
    origin, is_shown = finding.origin, finding.harm.rule == "shown"
    birth = card(
        "Origin",
        tag("h3", text.heading(origin, finding.counts_steps, finding.ranks)),
        _sides(finding) if finding.sides else _source(finding),
        (tag("p", sentence) for sentence in (origin.reason, *origin.operands)),
        _fix(finding.fix),
    )
    picture = maps.figure(origin.map, origin.values) if origin.map else None
    where = card("Where the bad values lie", picture) if picture else None
    repeats = tag("small", f" {finding.count:,} times") if finding.count > 1 else None
    damage = " ".join([*text.damage(finding.harm), *finding.remarks]).strip()
    return tag(
        "article",
        tag("h1.warn" if is_shown else "h1.bad", finding.harm.summary, repeats),
        tag("div.beside", birth, where),
        card(
            f"From {_start(origin)} to {'where it was seen' if is_shown else 'harm'}",
            tag("ol.chain", (_link(link, finding.counts_steps) for link in finding.chain)),
            tag("p.faint", damage) if damage else None,
        ),
        _stack(origin),
        (_parent(parent, finding.counts_steps) for parent in finding.parents),
        _divergence(finding),
        magnitudes,
    )


def _start(origin: Origin) -> str:
    return {"rounded": "loss of digits", "differs": "parting", "spiked": "spike"}.get(
        origin.nature, "birth"
    )


def _sides(finding: Finding) -> Content:
    return [
        _listing(place.file, place.line, place.line, [place.source], function=side.record)
        for side in finding.sides
        for place in (side.place, side.inner)
        if place is not None
    ]


def _listing(
    file: str, line: int, first: int, lines: list[str], marked: str = "", function: str = ""
) -> Markup:
    rows = [
        tag("div.hit", tag("i", str(line)), _with_mark(source, marked))
        if number == line
        else tag("div", tag("i", str(number)), source)
        for number, source in enumerate(lines, first)
    ]
    name = tag("figcaption", words.where(file, line), function and f" in {function}", title=file)
    return tag("figure.code", name, tag("div.lines", rows) if any(lines) else None)


def _with_mark(source: str, marked: str) -> Markup:
    before, found, after = source.partition(marked) if marked else (source, "", "")
    return joined(before, tag("mark", found) if found else None, after)


def _source(finding: Finding) -> Content:
    origin, excerpt, inner = finding.origin, finding.excerpt, finding.origin.inner
    first, lines = (excerpt.first, excerpt.lines) if excerpt else (origin.line, [origin.source])
    return [
        _listing(origin.file, origin.line, first, lines, finding.fix.old if finding.fix else ""),
        _listing(inner.file, inner.line, inner.line, [inner.source]) if inner else None,
    ]


def _stack(origin: Origin) -> Content:
    if len(origin.stack) < 2:
        return None
    frames = (
        _listing(frame.file, frame.line, frame.line, [frame.source], function=frame.function)
        for frame in origin.stack
    )
    title = "forward call" if origin.phase == "backward" else _start(origin)
    return card(f"The stack of the {title}, outermost first", frames)


def _fix(fix: Fix | None) -> Content:
    if fix is None:
        return None
    code = tag("code", fix.new) if fix.new else None
    return tag("p.fix", tag("b", "Try"), code, tag("span", fix.advice))


def _link(link: Link, counts_steps: bool) -> Markup:
    return tag(
        "li",
        tag("span.event", link.event, f" · step {link.step}" if counts_steps else None),
        tag("b", words.familiar(link.op)),
        tag("code", text.place_of(link), title=(link.inner or link).file),
        tag("span", link.detail),
    )


def _parent(parent: Origin, counts_steps: bool) -> Markup:
    return card(
        f"It met {parent.values}",
        tag("h3", text.heading(parent, counts_steps)),
        _listing(parent.file, parent.line, parent.line, [parent.source]),
        tag("p", parent.reason) if parent.nature != "written" else None,
    )


def _divergence(finding: Finding) -> Content:
    history = finding.divergence
    if not history:
        return None
    steps = history[0].step, max(history[-1].step, finding.origin.step)
    panels = []
    for title, name in (
        ("loss", "loss"),
        ("largest weight", "weight"),
        ("largest gradient", "gradient"),
    ):
        points = [(at.step, abs(value)) for at in history if (value := getattr(at, name))]
        if points:
            line = charts.Line(title, points, "first")
            panels.append(charts.panel(title, [line], steps, birth=finding.origin.step))
    lead = f"The loss has been growing since step {history[0].step}."
    return card("Divergence", tag("p", lead), tag("div.panels", panels))
