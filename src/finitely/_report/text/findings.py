"""A finding as one screen of plain text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from finitely._report import words
from finitely._report.finding import Finding, Fix, Growth, Harm, Link, Origin, Place
from finitely._report.text.layout import table, wrap


def render(finding: Finding) -> str:
    summary = [finding.harm.summary]
    sections = (
        *([summary + _parting(finding)] if finding.sides else [summary, birth(finding)]),
        *(_parent(parent, finding.counts_steps) for parent in finding.parents),
        _divergence(finding.divergence),
        _chain(finding),
        [line for text in (*damage(finding.harm), *finding.remarks) for line in wrap(text)],
        _fix(finding.fix),
    )
    return words.printable("\n\n".join("\n".join(lines) for lines in sections if lines))


def render_shown(entry: Finding) -> str:
    return render(replace(entry, harm=replace(entry.harm, summary=shown_headline(entry))))


def shown_headline(entry: Finding) -> str:
    again = f" ({entry.count:,} times in all)" if entry.count > 1 else ""
    return f"Note: {entry.harm.summary}{again}"


def one_line(finding: Finding) -> str:
    origin = finding.origin
    born = heading(origin, finding.counts_steps, finding.ranks)
    return words.printable(f"{words.where(origin.file, origin.line)}: {born}")


def birth(finding: Finding) -> list[str]:
    origin = finding.origin
    lines = [line for text in (origin.reason, *origin.operands) for line in wrap(text)]
    return [heading(origin, finding.counts_steps, finding.ranks), *_source(origin), *lines]


def _parting(finding: Finding) -> list[str]:
    """The lines of both runs. If they are the same, they stand once."""
    by_record: dict[str, list[Place]] = {}
    for side in finding.sides:
        places = by_record.setdefault(side.record, [])
        places += [one for one in (side.place, side.inner) if one and one not in places]
    rows = {
        record: [(words.where(place.file, place.line), place.source) for place in places]
        for record, places in by_record.items()
    }
    first, *others = rows.values()
    named = [(record, *row) for record, own in rows.items() for row in own]
    return table(first if others == [first] else named) + wrap(finding.origin.reason)


def heading(origin: Origin, counts_steps: bool, ranks: Sequence[int] = ()) -> str:
    op = words.familiar(origin.op)
    once = "Not traced: seen" if origin.cause == "not-checked" else "Not reproduced: seen once"
    verb = {
        "computed": "Born",
        "written": "Written",
        "unseen": "First seen",
        "unrepeated": once,
        "rounded": "Lost",
        "differs": "Parted",
        "spiked": "Jumped",
    }
    action = {
        "forward": f"in {op}",
        "backward": f"in the backward pass of {op}",
        "optimizer": f"in the optimizer's {op}",
        "input": f"entering {op}" if origin.nature == "unseen" else f"through {op}",
    }
    parts = (
        _on_ranks(ranks or ([origin.rank] if origin.rank else [])),
        f"in step {origin.step}" if counts_steps else "",
        "" if counts_steps or origin.iteration is None else f"in iteration {origin.iteration}",
        action[origin.phase],
        f"in {origin.values}" if origin.nature == "rounded" else "",
        f"in {_module(origin)}" if origin.module and origin.nature != "spiked" else "",
    )
    return f"{verb.get(origin.nature, 'Arrived')} {', '.join(filter(None, parts))}"


def _on_ranks(ranks: Sequence[int]) -> str:
    names = words.listed([str(rank) for rank in ranks], most=8)
    return names and f"on rank{'s' * (len(ranks) > 1)} {names}"


def _module(origin: Origin) -> str:
    return f"{origin.model}.{origin.module}" if origin.model else origin.module


def _source(origin: Origin) -> list[str]:
    places: list[Origin | Place] = [origin] if origin.inner is None else [origin, origin.inner]
    return table([(words.where(place.file, place.line), place.source) for place in places])


def _parent(parent: Origin, counts_steps: bool) -> list[str]:
    born = heading(parent, counts_steps)
    lead = f"With {parent.values}, {born[0].lower()}{born[1:]}"
    return [lead, *_source(parent), *wrap("" if parent.nature == "written" else parent.reason)]


def _chain(finding: Finding) -> list[str]:
    rows = [
        (
            link.event,
            *([f"step {link.step}"] if finding.counts_steps else []),
            words.familiar(link.op),
            place_of(link),
            link.detail,
        )
        for link in finding.chain
    ]
    return table(rows)


def place_of(link: Link) -> str:
    """The user's line, and the library's line beneath it."""
    places: list[Link | Place] = [link] if link.inner is None else [link, link.inner]
    return " > ".join(words.short(one.file, one.line) for one in places)


def _divergence(history: Sequence[Growth]) -> list[str]:
    if not history:
        return []
    rows = [
        (
            str(at.step),
            *("" if v is None else f"{v:.3g}" for v in (at.loss, at.weight, at.gradient)),
        )
        for at in history
    ]
    return [
        f"This is divergence: the loss has been growing since step {history[0].step}.",
        *table([("step", "loss", "largest weight", "largest gradient"), *rows]),
    ]


def damage(harm: Harm) -> Iterator[str]:
    if harm.bad_gradients:
        share = f"{len(harm.bad_gradients)} of {harm.trainable_count or harm.parameter_count}"
        yield f"Bad gradients ({share}): {words.listed(harm.bad_gradients)}."
    if harm.spoiled:
        sentence = f"Spoiled: {words.listed(harm.spoiled)}."
    else:
        sentence = "No parameter was spoiled." if harm.parameter_count else ""
    if harm.last_clean_step is not None:
        sentence += f" The last clean step was {harm.last_clean_step}."
    yield sentence.strip()


def _fix(fix: Fix | None) -> list[str]:
    if fix is None:
        return []
    if not fix.new:
        return wrap(f"Try: {fix.advice}")
    return [f"Try: {fix.new}", *wrap(fix.advice, indent="     ")]
