"""Follows values through torch.distributed."""

from __future__ import annotations

import collections
import functools
import itertools
import os
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from finitely.guarding import active_guard
from finitely.patching import Function, patched
from finitely.torch import private
from finitely.torch.guard.framework import parts
from finitely.torch.guard.plans import Plan
from finitely.tracing import exchanges
from finitely.tracing.peers import Mail, Peers
from finitely.tracing.session import Session
from finitely.tracing.trails import Delivery

# Ranks number their exchanges alike by counting them, whether or not the guard is switched on.
_counts: collections.Counter[str] = collections.Counter()
_jobs = itertools.count()


def install(stack: ExitStack) -> None:
    if dist.is_available():
        stack.enter_context(patched(*private.default_group_setter(), _joining))


def _joining(set_default: Function) -> Function:
    def set_and_join(group: Any) -> None:
        set_default(group)
        _peers.cache_clear()
        if group is not None and (guard := active_guard()) and (peers := current_peers()):
            for session in guard.sessions():
                session.inquest.mail = Mail(peers)
            guard.joined(peers)

    return set_and_join


def current_peers() -> Peers | None:
    if not dist.is_initialized() or dist.get_world_size() < 2 or dist.get_backend() == "fake":
        return None
    return _peers(id(dist.group.WORLD), os.getpid())


@functools.lru_cache(maxsize=1)
def _peers(group: int, process: int) -> Peers:
    store = private.default_store()
    prefix = f"finitely/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_jobs)}"
    # A connection of its own, since torch may be waiting on the first. That one may be the host.
    own = dist.PrefixStore(prefix, store.clone())  # type: ignore[attr-defined]
    _hosts.append(store)
    return Peers(own, dist.get_rank(), dist.get_world_size())  # type: ignore[arg-type]


_hosts: collections.deque[object] = collections.deque(maxlen=1)


def starting(
    session: Session, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Delivery:
    bound = plan.bind(args, kwargs)
    group = private.process_group(bound.get("process_group", bound.get("group_name")))
    channel, me = group.group_name, group.rank()
    if "send" in plan.name:
        channel += f":{me}>{bound['dst']}"
    elif "recv" in plan.name:
        channel += f":{bound.get('src')}>{me}"
    elif "p2p" in plan.name:
        channel += f":{me}"
    _counts[channel] += 1
    delivery = Delivery(channel, _counts[channel])
    if session.inquest.mail is None and (peers := current_peers()):
        session.inquest.mail = Mail(peers)
    is_source = "broadcast" not in plan.name or bound.get("root_rank", bound.get("src")) == me
    if session.live and is_source and "recv" not in plan.name:
        sent = parts([value for name, value in bound.items() if not name.startswith("out")])
        exchanges.sending(session, _name(plan), delivery, sent)
    return delivery


def started(
    session: Session,
    plan: Plan,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    result: Any,
    delivery: Delivery,
) -> None:
    if "send" in plan.name:
        return
    bound = plan.bind(args, kwargs)
    filled = [value for name, value in bound.items() if name.startswith("out")]
    if not filled:
        filled = [bound.get("tensors", result)]
    exchanges.receiving(session, _name(plan), delivery, parts(filled))


def _name(plan: Plan) -> str:
    name = plan.name.strip("_").removesuffix("_base")
    return name.replace("allreduce", "all_reduce").replace("allgather", "all_gather")
