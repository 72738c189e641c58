"""Origins across ranks, by way of the job's key-value store and without any collective.

A rank that sends bad values posts their trail. A rank that receives some gives them a stand-in
trail, and looks up the real one only if they do harm. A clean step never touches the store.
"""

from __future__ import annotations

import pickle
import time
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from finitely.report.finding import Place
from finitely.tracing.trails import MOST_HOPS, Delivery, Hop, Trail

MOST_ORIGINS, MOST_DELIVERIES = 16, 512
# A rank that defers its scans posts only when it next reads them.
PATIENCE_SECONDS = 3.0


class Store(Protocol):
    def set(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes: ...
    def check(self, keys: list[str]) -> bool: ...
    def add(self, key: str, amount: int) -> int: ...


class Peers(NamedTuple):
    """The ranks of a job. Every method raises `RuntimeError` once the store's host has gone."""

    store: Store
    rank: int
    size: int

    def post(self, key: str, value: object) -> None:
        self.store.set(key, pickle.dumps(value))

    def fetch(self, key: str) -> Any:
        """What was posted, or None. This never waits."""
        return pickle.loads(self.store.get(key)) if self.store.check([key]) else None


@dataclass
class _Sent:
    """What one line of one rank has sent."""

    first: Trail
    last: Trail
    kinds: int = 0
    deliveries: deque[Delivery] = field(default_factory=lambda: deque(maxlen=MOST_DELIVERIES))


class Mail:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self._sent: dict[object, _Sent] = {}

    def send(self, delivery: Delivery, trail: Trail, kinds: int, is_mask: bool) -> None:
        key = trail.birth.key
        if is_mask and key in self._sent:  # it may be sent on every clean step
            return
        sent = self._sent.pop(key, None) or _Sent(trail, trail)
        sent.last, sent.kinds = trail, sent.kinds | kinds
        sent.deliveries.append(delivery)
        self._sent = dict([*self._sent.items(), (key, sent)][-MOST_ORIGINS:])
        self.peers.post(f"sent/{self.peers.rank}", list(self._sent.values()))

    def trace_back(self, trail: Trail) -> tuple[Trail, list[int]]:
        """The whole trail of a value that was received, and the ranks that sent its like."""
        ranks = [trail.birth.details.rank]
        for _ in range(self.peers.size + MOST_HOPS):
            if trail.birth.delivery is None or not (sources := self._sources(trail)):
                break
            source = min(sources, key=_seniority)
            ranks = sorted(
                {s.birth.details.rank for s in sources if s.birth.key == source.birth.key}
            )
            here = trail.birth.details
            detail = f"from rank {source.birth.details.rank} to rank {here.rank}"
            crossing = [
                Hop("sent", here.op, Place(here.file, here.line), trail.birth.moment, detail)
            ]
            if source.birth.details.rank == here.rank:
                crossing = []
            hops = (*source.hops, *crossing, *trail.hops)
            trail = replace(source, hops=hops[: MOST_HOPS + 2], returned_by=trail.returned_by)
        return trail, ranks

    def _sources(self, trail: Trail) -> list[Trail]:
        delivery, step = trail.birth.delivery, trail.birth.moment.step
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            posted = self._posted()
            sent = [one for one in posted if delivery in one.deliveries]
            if sent or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        # A mask is posted only once, and a receive from any source has no number to go by.
        sent = sent or [
            one
            for one in posted
            if one.last.birth.delivery is None
            and (one.last.deliberate or one.last.birth.moment.step == step)
        ]
        return [one.last if one.last.birth.moment.step <= step else one.first for one in sent]

    def _posted(self) -> list[_Sent]:
        others = (rank for rank in range(self.peers.size) if rank != self.peers.rank)
        try:
            theirs = [one for rank in others for one in self.peers.fetch(f"sent/{rank}") or ()]
        except RuntimeError:
            theirs = []
        return [*self._sent.values(), *theirs]


def _seniority(trail: Trail) -> tuple[object, ...]:
    birth = trail.birth
    return (
        not birth.chosen,
        birth.delivery is not None,
        trail.deliberate,
        birth.moment.step,
        birth.details.rank,
    )
